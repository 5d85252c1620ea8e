"""Builds the extensions, runs the GPU tests and benchmarks within 8 minutes, and writes the results as JSON.

    python scripts/gpu_check.py --out gpu.json

It needs no installation, network or simulator. Each stage is a process of its own, so that a crash or a hang
costs only that stage, and the file is written after each. The exit status is 1 if any stage failed.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
FORMAT = 1
SECONDS, GRACE = 460, 5
# The most seconds for each stage. torch.compile comes last, since it is the slowest to start.
STAGES = {"build": 150, "check": 90, "update": 90, "action": 60, "tests": 180, "compiled_update": 240}

Result = dict[str, Any]


class Stages:
    def __init__(self, device: str, toy: bool, folder: Path) -> None:
        self.device, self.toy, self.folder = device, toy, folder
        self.deadline, self.report = 0.0, folder / "tests.xml"
        # A shell's background job ignores interrupts, and so would its children.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(self, name: str, seconds: float) -> Result:
        if seconds < 5:
            return {"status": "failed", "why": "earlier stages used up the time"}
        self.deadline = time.monotonic() + seconds
        try:
            return self.build() if name == "build" else self.tests() if name == "tests" else self.job(name)
        except subprocess.TimeoutExpired:
            so_far = read_tests(self.report) if name == "tests" and self.report.exists() else {}
            return {"status": "failed", "why": f"stopped after {seconds:.0f} s", **so_far, "log": self.log()}

    def python(self, *arguments: str | Path) -> bool:
        with (self.folder / "log").open("w") as log:
            child = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log, process_group=0
            )
        try:
            return child.wait(self.deadline - time.monotonic()) == 0
        finally:
            # An interrupt first: pytest then writes its report, and a job shows where it hung.
            for stop in (signal.SIGINT, signal.SIGKILL):
                if child.poll() is None:  # with its compilers and workers
                    os.killpg(child.pid, stop)
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(GRACE)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")[-6000:]

    def build(self) -> Result:
        names = ["_cpu", "_cuda"] if self.device == "cuda" else ["_cpu"]
        load = "import torch, " + ", ".join(f"maskedrl.{name}" for name in names)
        if self.python("-c", load):
            return {"status": "passed", "why": "built already"}
        if wanting := lacks("setuptools", "pybind11", "ninja"):
            return wanting
        self.python("setup.py", "build_ext", "--inplace")
        log = self.log()
        if self.python("-c", load):
            return {"status": "passed"}
        why = f"{' or '.join(names)} did not build: are a C++ compiler and nvcc on PATH?"
        return {"status": "failed", "why": why, "log": log + self.log()}

    def tests(self) -> Result:
        if wanting := lacks("pytest", "hypothesis"):
            return wanting
        workers = min(8, (os.cpu_count() or 1) // 2) if find_spec("xdist") and self.device == "cuda" else 0
        options = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
        options.append(f"--junitxml={self.report}")
        self.python("-m", "pytest", *options, *([f"-n{workers}"] if workers > 1 else []))
        if not self.report.exists():
            return {"status": "failed", "why": "pytest did not start", "log": self.log()}
        result = read_tests(self.report)
        if result["failed"] or (self.device == "cuda" and not result["passed"]):
            return {"status": "failed", **result, "log": self.log()}
        return {"status": "passed" if result["passed"] else "skipped", **result}

    def job(self, name: str) -> Result:
        out = self.folder / f"{name}.json"
        passed = self.python("-m", "benchmarks.gpu", name, self.device, "toy" if self.toy else "paper", out)
        result = json.loads(out.read_text()) if out.exists() else {}
        return {"status": "passed", **result} if passed else {"status": "failed", **result, "log": self.log()}


def lacks(*packages: str) -> Result | None:
    absent = [name for name in packages if not find_spec(name)]
    return {"status": "skipped", "why": f"needs {', '.join(absent)}"} if absent else None


def read_tests(report: Path) -> Result:
    """A test, or a file of them, that lacks another project's package counts as skipped."""
    result: Result = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):  # an interrupted one has none
        name = f"{case.get('classname')}::{case.get('name')}".lstrip(":")
        verdict = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if verdict is None:
            result["passed"] += 1
            continue
        absent = re.search(r"No module named '(?!maskedrl|tests|benchmarks)(\w+)", verdict.text or "")
        if absent or verdict.tag == "skipped":
            why = f"needs {absent[1]}" if absent else verdict.get("message")
            result["skipped"][why] = result["skipped"].get(why, 0) + 1
        else:
            result["failed"][name] = verdict.get("message", "")[:300]
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--toy", action="store_true", help="a tiny U-Net, to try the script itself")
    parser.add_argument("--only", nargs="+", choices=list(STAGES), default=list(STAGES), metavar="STAGE")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; to try the script without one, pass --device cpu --toy")
    if options.out.exists():
        parser.error(f"{options.out} exists; remove it, or name another file with --out")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    sys.path.insert(0, str(ROOT))
    from benchmarks.timing import machine

    began = time.monotonic()
    results: Result = {"format": FORMAT, "device": machine(options.device), "toy": options.toy, "stages": {}}
    print(results["device"], flush=True)
    with tempfile.TemporaryDirectory() as folder:
        stages = Stages(options.device, options.toy, Path(folder))
        for name in (name for name in STAGES if name in options.only):
            start = time.monotonic()
            result = stages.run(name, min(STAGES[name], began + SECONDS - start))
            results["stages"][name] = result | {"seconds": round(time.monotonic() - start, 1)}
            options.out.write_text(json.dumps(results, indent=2) + "\n")
            print(f"{name}: {result['status']} in {time.monotonic() - start:.0f} s")
            for key, value in result.items():
                if key != "status" and value != {}:
                    print(textwrap.indent(f"{key}: {value}", "    "), flush=True)
    statuses = {name: result["status"] for name, result in results["stages"].items()}
    print(", ".join(f"{name} {status}" for name, status in statuses.items()), f"\nwrote {options.out}")
    return int("failed" in statuses.values())


if __name__ == "__main__":
    sys.exit(main())
