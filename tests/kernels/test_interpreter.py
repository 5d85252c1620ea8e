"""Triton decides at import whether to interpret, so these tests start a process that does."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton
from packaging.version import Version

from maskedrl.kernels import tiles
from maskedrl.kernels.device import INTERPRETED

pytestmark = [
    pytest.mark.skipif(bool(INTERPRETED), reason="this is the interpreter's process"),
    pytest.mark.skipif(
        Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"),
        reason="Triton 3.6's interpreter needs NumPy 2.3 or older",
    ),
]


def interpret(*arguments):
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_match_float64():
    report = interpret("-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "-mnot gpu", "tests/kernels")
    assert int(re.search(r"(\d+) passed", report)[1]) > 50


def test_the_tuning_script_writes_a_table(tmp_path):
    interpret("scripts/tune_tiles.py", "--toy", "--only", "tf32 narrow", "--out", tmp_path / "tiles.json")
    written = json.loads((tmp_path / "tiles.json").read_text())["default"]
    assert len(written["measured"]) == 3
    assert written["tiles"].keys() == tiles.TABLE["default"].keys()
