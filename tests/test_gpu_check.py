import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_check.py"
TESTS = """
import pathlib, pytest, time
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_hangs(): pathlib.Path("hanging").touch(); time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for CUDA machines")
def test_finished_tests_are_reported_when_a_later_one_hangs(tmp_path, monkeypatch):
    stages = runpy.run_path(str(SCRIPT))["Stages"]("cpu", True, tmp_path)
    monkeypatch.setitem(stages.python.__globals__, "ROOT", tmp_path)
    monkeypatch.setitem(stages.python.__globals__, "GRACE", 120)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text(TESTS)

    class TimesOutOnceHanging(subprocess.Popen):
        def wait(self, timeout=None):
            while not (tmp_path / "hanging").exists() and self.poll() is None:
                time.sleep(0.05)
            self.wait = super().wait
            raise subprocess.TimeoutExpired(self.args, timeout)

    monkeypatch.setattr(subprocess, "Popen", TimesOutOnceHanging)
    result = stages.run("tests", 180)
    assert (result["status"], result["passed"]) == ("failed", 1)
    assert list(result["failed"]) == ["test_some::test_fails"]
