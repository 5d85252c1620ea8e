"""What a user waits for before any work is done. Each figure is the median of fresh processes."""

import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import pytest

REPEATS = 3
UNET = """
from benchmarks.stock_unet import StockUNet
from benchmarks.workloads import FEATURES, PAPER
import maskedrl
model = StockUNet(FEATURES, **PAPER)
"""
# What comes before, what is timed, and the seconds that it may take.
STATEMENTS = {
    "import-of-the-layers-after-torch": ("import torch", "import maskedrl.nn, maskedrl.optim", 0.2),
    "convert-of-the-paper-sized-unet": (UNET, "maskedrl.convert(model, num_tasks=4)", 3),
}


def python(*arguments):
    root = Path(__file__).parents[1]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, check=True).stdout


def check(report, measure, target):
    seconds = median(measure() for _ in range(REPEATS))
    report(f"{seconds:.2f} s")
    assert seconds <= target


@pytest.mark.parametrize("name", STATEMENTS)
def test_statement(report, name):
    setup, statement, target = STATEMENTS[name]
    program = f"import timeit; print(timeit.timeit({statement!r}, {setup!r}, number=1))"
    check(report, lambda: float(python("-c", program)), target)


def test_help(report):
    def measure():
        start = perf_counter()
        python("-m", "maskedrl", "--help")
        return perf_counter() - start

    check(report, measure, 0.5)
