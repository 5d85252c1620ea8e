"""Continual-learning metrics of finished or running runs, and reports that set them side by side."""

# ruff: noqa: E402
from maskedrl.data.optional import require

require("pydantic", "maskedrl.report")

from maskedrl.report.comparison import Group, Suite, compare
from maskedrl.report.files import write_report
from maskedrl.report.metrics import (
    Spread,
    area_under_curve,
    average_performance,
    forgetting,
    forward_transfer,
)
from maskedrl.report.units import UNITS

__all__ = [
    "UNITS",
    "Group",
    "Spread",
    "Suite",
    "area_under_curve",
    "average_performance",
    "compare",
    "forgetting",
    "forward_transfer",
    "write_report",
]
