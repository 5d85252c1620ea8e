import runpy
from pathlib import Path

import pytest


def test_digits_are_forgotten_by_the_stock_model_and_kept_by_the_converted_one(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(Path(__file__).parents[2] / "examples" / "digits.py", run_name="__main__")
    last = [line.split()[3:] for line in capsys.readouterr().out.splitlines() if "task 4" in line]
    stock, converted = (min(int(score.rstrip("%")) for score in scores) for scores in last)
    assert stock < 80 < 95 < converted
