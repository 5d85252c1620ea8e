import json
import subprocess
import sys
from pathlib import Path

import pytest

import maskedrl
from maskedrl.cli import demo, main, tables
from maskedrl.envs import BUILTIN_POLICIES

CONFIG = """
steps = 4
base = 16
mults = [1]
sampling_steps = 1

[[tasks]]
name = "hopper"
data = "my data; 100%"
env = "Hopper-v5"
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(arguments) == status
        out, err = capsys.readouterr()
        if status == 0:
            assert err == ""
        else:
            assert err.startswith("maskedrl: error: ")
            assert err.count("\n") == 1
        return out + err

    return run


def test_collect_train_eval(run, tmp_path):
    assert "200 steps" in run("collect", "hopper-medium", "--out", "my data; 100%", "--steps", "200")
    (tmp_path / "a.toml").write_text(CONFIG)
    trained = run("train", "a.toml", "--out", "run", "--episodes", "2", "--seed", "3")
    score = json.loads((tmp_path / "run" / "results.json").read_text())["stages"][0]["scores"]["hopper"]
    assert len(score["returns"]) == 2
    table = run("eval", "run")
    assert table.splitlines()[1].split()[:2] == ["hopper", f"{score['mean_return']:.1f}"]
    assert table in trained
    assert json.loads(run("eval", "run", "--json")) == {"hopper": score}
    reported = run("report", "run", "--out", "a.csv", "--out", "a.html")
    assert reported.splitlines()[2].split()[-4:] == ["1", f"{score['normalized_score']:.1f}", "0.0", "-"]
    assert "peak_resident_bytes" in (tmp_path / "a.csv").read_text(encoding="utf-8")
    assert "seed was 3 and is 0" in run("train", "a.toml", "--out", "run", status=2)
    assert "nothing to do" in run("train", "a.toml", "--out", "run", "--episodes", "2", "--seed", "3")
    assert "no unfinished task" in run("discard", "run")
    assert "hopper gave up" in run("release", "run", "--task", "hopper", "--fraction", "0.5")
    assert "Did you mean 'hopper'" in run("release", "run", "--task", "hoper", "--fraction", "1", status=2)


def test_the_demo_twice(run, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SETTINGS", demo.SETTINGS | {"base": 16, "mults": [1], "sampling_steps": 1})
    printed = run("demo", "--steps", "3", "--episodes", "1")
    header, hopper, _, cheetah = printed.split("Mean return\n")[1].splitlines()[:4]
    assert header.split()[2::2] == ["hopper", "walker2d", "halfcheetah"]
    assert len(set(hopper.split()[1:4])) == 1
    assert cheetah.split()[:3] == ["halfcheetah", "-", "-"]

    first = tmp_path / "runs" / "demo"
    assert printed.endswith(f"{Path('runs/demo/report.html')}\n")
    assert (first / "report.html").read_text(encoding="utf-8").count("<svg") == 2
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert "demo-2" in run("demo", "--steps", "1", "--episodes", "0")
    assert before == {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert maskedrl.load_policy("runs/demo-2", task="walker2d").act([0.0] * 17).shape == (6,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.toml", "--out", "run"], "Cannot read missing.toml"),
        (["eval", "."], "is not a run"),
        (["report", "."], "is not a run"),
        (["demo", "--steps", "0"], "steps"),
        (["demo", "--device", "cuda:99"], "not available"),
        (["demo", "--out", "."], "never overwritten"),
        (["collect", "hopper", "--out", "data"], "Unknown policy"),
        (["collect", "hopper-medium", "--out", "data", "--env-kwargs", "[1]"], "JSON object"),
    ],
)
def test_a_mistake_prints_one_line_and_writes_nothing(run, tmp_path, arguments, message):
    (tmp_path / "notes.txt").touch()
    assert message in run(*arguments, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_success_is_shown_where_there_is_one(capsys):
    score = {"mean_return": 3.0, "std_return": 1.0, "normalized_score": None, "success": 0.75}
    tables.print_scores({"push": score}, {"push": None})
    stages = [{"task": name, "scores": {"push": score}} for name in ("push", "pull")]
    tables.print_summary({"stages": stages, "data_returns": {"push": None}})
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert (lines[0][-1], lines[1][-1], lines[-1]) == ("success", "0.75", ["push", "0.75", "0.75"])


def test_info(run):
    assert maskedrl.ops.backend.describe() in run("info")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "maskedrl", "collect", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "numpy", "pydantic"} & set(done.stderr.split())
    assert all(name in "".join(done.stdout.split()) for name in BUILTIN_POLICIES)


def test_a_command_without_the_extra_says_what_to_install(tmp_path):
    script = """
import sys
sys.modules["pydantic"] = None
from maskedrl.cli import main
print([main(words.split()) for words in ("demo", "train a.toml --out a", "report a --out a.csv")])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[2, 2, 2]\n", done.stderr
    assert done.stderr.count("needs pydantic: pip install") == 3
