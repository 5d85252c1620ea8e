"""Runs sorted into suites, which are never compared, and a suite's runs into groups of seeds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Self

from maskedrl.errors import UserError
from maskedrl.report.labels import labels, settings_of
from maskedrl.report.measures import Measures, costs
from maskedrl.report.metrics import Spread
from maskedrl.report.records import Record, Task, read_run
from maskedrl.report.units import UNITS, Unit
from maskedrl.training.core.config import nearest
from maskedrl.training.storage.folder import Folder

Folders = Folder | Iterable[Folder]


@dataclass(frozen=True)
class Group:
    """Runs that differ only by seed, and have come equally far. A figure is None where it is undefined."""

    label: str
    runs: list[Measures]  # by seed

    @property
    def first(self) -> Record:
        return self.runs[0].record

    @property
    def seeds(self) -> list[int]:
        return [run.record.seed for run in self.runs]

    @property
    def average_performance(self) -> Spread | None:
        return Spread.of(run.average_performance for run in self.runs)

    @property
    def forgetting(self) -> Spread | None:
        return Spread.of(run.forgetting for run in self.runs)

    @property
    def forward_transfer(self) -> Spread | None:
        return Spread.of(run.forward_transfer for run in self.runs)

    @property
    def matrix(self) -> list[list[Spread | None]]:
        """[task][stage]"""
        rows = zip(*(run.matrix for run in self.runs), strict=True)
        return [[Spread.of(cell) for cell in zip(*row, strict=True)] for row in rows]

    @property
    def final(self) -> dict[str, Spread | None]:
        """Each task's score after the last stage."""
        return {task.name: row[-1] for task, row in zip(self.first.tasks, self.matrix, strict=True)}

    @property
    def costs(self) -> dict[str, Spread | None]:
        each = [costs(run.record) for run in self.runs]
        return {key: Spread.of(cost[key] for cost in each) for key in each[0]}

    def in_unit(self, unit: str) -> Self:
        return replace(self, runs=[replace(run, unit=UNITS[unit]) for run in self.runs])


@dataclass(frozen=True)
class Suite:
    """Runs of the same tasks, environments and data, in any order."""

    tasks: list[Task]
    groups: list[Group]
    units: list[str]  # those that all its scores have, beginning with the one in use; none without scores

    @property
    def title(self) -> str:
        return ", ".join(task.name for task in self.tasks)

    @property
    def unit(self) -> Unit:
        return self.runs[0].unit

    @property
    def runs(self) -> list[Measures]:
        return [run for group in self.groups for run in group.runs]


def compare(runs: Folders, references: Folders = (), *, unit: str | None = None) -> list[Suite]:
    """Read run folders. `references` are runs of one task each, for forward transfer.

    `unit` is a key of `UNITS`; by default each suite takes the first that all its tasks have.
    """
    if unit is not None and unit not in UNITS:
        raise UserError(f"There is no unit {unit!r}.{nearest(unit, UNITS)}")
    records, alone = _read(runs), _read(references)
    if not records:
        raise UserError("A report needs at least one run.")
    for reference in alone:
        _check_reference(reference, records)
    suites = defaultdict(list)
    for record in records:
        suites[frozenset(record.tasks)].append(record)
    return [_suite(members, alone, unit) for members in suites.values()]


def _read(folders: Folders) -> list[Record]:
    records = map(read_run, [folders] if isinstance(folders, str | PathLike) else folders)
    return list({record.folder.resolve(): record for record in records}.values())


def _check_reference(reference: Record, records: Sequence[Record]) -> None:
    if len(reference.tasks) > 1:
        problem = f"it has {len(reference.tasks)} tasks, and a reference learns one task alone"
    elif not reference.finished:
        problem = "its training has not finished"
    elif not reference.evaluations:
        problem = "it has no learning curve. Train it with an env, and with eval_every below steps"
    elif not any(reference.tasks[0].matches(task) for record in records for task in record.tasks):
        problem = "no run has a task with its environment and data"
    else:
        return
    raise UserError(f"{reference.folder} cannot be a reference: {problem}.")


def _suite(records: Sequence[Record], references: Sequence[Record], wanted: str | None) -> Suite:
    tasks = records[0].tasks
    played = [
        (stage.scores[task.name], task)
        for record in records
        for stage in record.stages
        for task in tasks
        if task.name in stage.scores
    ]
    units = [key for key, unit in UNITS.items() if played and all(unit.score(*p) is not None for p in played)]
    if wanted and units:
        if wanted not in units:
            raise UserError(
                f"Not every task of {records[0].folder} has a {UNITS[wanted].title}. "
                f"Choose the unit from {', '.join(units)}."
            )
        units.sort(key=lambda key: key != wanted)
    unit, sets = UNITS[units[0] if units else "return"], _sets_of_seeds(records)
    groups = [
        Group(label, [Measures(record, unit, references) for record in seeds])
        for label, seeds in zip(labels([seeds[0] for seeds in sets]), sets, strict=True)
    ]
    return Suite(tasks, groups, units)


def _sets_of_seeds(records: Sequence[Record]) -> list[list[Record]]:
    """A seed that comes twice starts another set, as a repeat would understate the spread."""

    def joins(record: Record, seeds: list[Record]) -> bool:
        alike = settings_of(record) == settings_of(seeds[0]) and len(record.stages) == len(seeds[0].stages)
        return alike and all(record.seed != other.seed for other in seeds)

    sets: list[list[Record]] = []
    for record in records:
        if (seeds := next((seeds for seeds in sets if joins(record, seeds)), None)) is None:
            sets.append(seeds := [])
        seeds.append(record)
    return [sorted(seeds, key=lambda record: record.seed) for seeds in sets]
