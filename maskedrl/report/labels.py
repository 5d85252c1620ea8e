"""How runs differ in their settings, and short names that say so."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from maskedrl.report.records import Record

# These leave a run's scores as they would have been.
IGNORED = {"seed", "checkpoint_seconds", "eval_every", "tensorboard", "tasks"}
# These bring many other settings with them, which a label leaves out.
FAMILY = ("method", "strategy", "preset")
# These are no family's own, so a label gives them wherever they are unusual among all runs.
COMMON = ("order", "episodes", "device")
SEPARATOR = " · "

Settings = dict[str, str]


def settings_of(record: Record) -> Settings:
    """As text. What is not set, or has no effect, is left out."""
    given = {key: value for key, value in record.settings.items() if key not in IGNORED}
    given["order"] = " → ".join(task.name for task in record.tasks)
    for task in record.settings["tasks"]:
        given |= {f"{task['name']}.{key}": task.get(key) for key in ("steps", "time_limit")}
    return {key: _text(value) for key, value in given.items() if value not in (None, {})}


def varying(runs: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({run.get(key) for run in runs}) > 1]


def distance(first: Record, second: Record) -> int:
    return len(varying([settings_of(first), settings_of(second)]))


def labels(records: Sequence[Record]) -> list[str]:
    """A distinct name for each: its family, and where it departs from what is usual in that family."""
    runs = [settings_of(record) for record in records]
    shown = [key for key in FAMILY if key != "preset" or key in varying(runs)]
    families = [SEPARATOR.join(run[key] for key in shown if key in run) for run in runs]
    names = []
    for record, run, family in zip(records, runs, families, strict=True):
        kin = [other for other, name in zip(runs, families, strict=True) if name == family]
        unusual = [key for key in run if _departs(run, key, runs if key in COMMON else kin)]
        parts = [family, *(f"{key} = {run[key]}" for key in unusual)]
        if not record.finished:
            parts.append(f"{len(record.stages)} of {len(record.tasks)} tasks")
        names.append(SEPARATOR.join(parts))

    def distinct(record: Record, run: Settings, name: str) -> str:
        namesakes = [other for other, its in zip(runs, names, strict=True) if its == name]
        if namesakes.count(run) > 1:
            return f"{name}{SEPARATOR}{record.folder}"
        return SEPARATOR.join([name, *(f"{key} = {run.get(key, 'not set')}" for key in varying(namesakes))])

    return list(map(distinct, records, runs, names))


def _departs(run: Settings, key: str, kin: Sequence[Settings]) -> bool:
    counts = Counter(other[key] for other in kin if key in other)
    own = counts.pop(run[key])
    return own <= max(counts.values(), default=0)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
