"""The report as CSV: one number of one run a row, unrounded."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from maskedrl.report.comparison import Suite
from maskedrl.report.measures import Measures, costs
from maskedrl.report.units import UNITS

COLUMNS = ("suite", "group", "run", "seed", "metric", "unit", "task", "stage", "update", "value")
SIGNATURE = ",".join(COLUMNS).encode() + b"\r\n"

Row = dict[str, object]


def render(suites: Sequence[Suite]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS)
    writer.writeheader()
    for number, suite in enumerate(suites, 1):
        for group in suite.groups:
            for run in group.runs:
                who = {
                    "suite": number,
                    "group": group.label,
                    "run": run.record.folder,
                    "seed": run.record.seed,
                }
                for row in _rows(run, suite.units):
                    if isinstance(value := row["value"], int | float) and math.isfinite(value):
                        writer.writerow({key: _inert(cell) for key, cell in (who | row).items()})
    # Without the byte-order mark, Excel takes the file for a legacy encoding.
    return text.getvalue().encode("utf-8-sig", "replace")


def _rows(run: Measures, units: Sequence[str]) -> Iterator[Row]:
    for unit in units:
        yield from ({**row, "unit": unit} for row in _scores(replace(run, unit=UNITS[unit])))
    for metric, value in costs(run.record).items():
        yield {"metric": metric, "value": value}


def _scores(run: Measures) -> Iterator[Row]:
    for metric in ("average_performance", "forgetting", "forward_transfer"):
        yield {"metric": metric, "value": getattr(run, metric)}
    for name, value in run.transfers.items():
        yield {"metric": "task_transfer", "task": name, "value": value}
    for index, (task, scores) in enumerate(zip(run.record.tasks, run.matrix.tolist(), strict=True)):
        for stage, score in enumerate(scores, 1):
            yield {"metric": "score", "task": task.name, "stage": stage, "value": score}
        if task.name in run.record.evaluations:
            curve = run.curve(index)
            for update, score in zip(curve.updates, curve.scores, strict=True):
                yield {
                    "metric": "curve",
                    "task": task.name,
                    "stage": index + 1,
                    "update": update,
                    "value": score,
                }


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, int | float):
        return cell
    return f"'{cell}" if str(cell).lstrip().startswith(("=", "+", "-", "@")) else cell
