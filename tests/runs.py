"""Helpers for tests and benchmarks that interrupt runs, or spread them over processes."""

import json
import os
import socket
import subprocess
import sys

import numpy as np

import maskedrl
from maskedrl.nn.archive import read_archive
from maskedrl.training.core.tensors import fingerprint

TRANSFORMER = {"steps": 4, "episodes": 2, "width": 16, "hidden": 16, "context": 2, "batch_size": 4}
TRANSFORMER |= {"max_timestep": 8, "dropout": 0.1, "warmup": 2}
COSTS = ("time", "seconds", "cpu_seconds", "updates_per_second", "peak_resident_bytes", "peak_gpu_bytes")


def outcome(run):
    """All of a run that must not depend on how it was interrupted or spread: all but time and memory."""

    def parse(text):
        return json.loads(text, object_hook=lambda d: {key: d[key] for key in d if key not in COSTS})

    lines = [parse(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {
        "weights": fingerprint(read_archive(run / "weights.safetensors")[0]),
        "results": parse((run / "results.json").read_text()),
        "metrics": sorted(lines, key=lambda line: line["task"]),  # ranks take turns to write
        "files": sorted(path.name for path in run.iterdir()),
    }


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def actions(run, task):
    policy = maskedrl.load_policy(run, task=task)
    policy.reset(seed=5)
    return policy.act(np.random.default_rng(0).normal(size=(7, policy.task.obs_dim))).tobytes()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, cwd=None, threads=1, **environment):
    """A Python process whose ranks, if it has any, talk over the loopback interface alone."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": loopback, **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def torchrun(port, *options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options]


def finish(process, timeout=300):
    """Its exit status, output and errors."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    return process.returncode, out, err
