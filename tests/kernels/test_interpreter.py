import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from maskedrl.kernels.device import INTERPRETED


@pytest.mark.skipif(bool(INTERPRETED), reason="this is the interpreter's process")
def test_kernels_match_float64_in_the_interpreter(pytestconfig):
    """Triton decides at import whether to interpret, so this folder runs again in a process that does."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50
