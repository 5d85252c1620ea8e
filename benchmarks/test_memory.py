"""Peak memory of training the paper-sized U-Net, each side in a fresh process."""

import subprocess
import sys
from pathlib import Path

import pytest


def peak_mb(side):
    command = [sys.executable, "-m", "benchmarks.peak_memory", side]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory(report):
    ours, baseline = peak_mb("maskedrl"), peak_mb("baseline")
    report(f"{'maskedrl':<52}{ours:>10.0f} MB")
    report(f"{'mask * weight, Adam':<52}{baseline:>10.0f} MB{baseline / ours:>8.2f}x")
    assert baseline >= 2 * ours
