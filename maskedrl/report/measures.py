"""The figures of one run, in one unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskedrl.report import metrics
from maskedrl.report.labels import distance
from maskedrl.report.records import Played, Record
from maskedrl.report.units import Unit


class Curve(NamedTuple):
    updates: list[int]
    scores: list[float]
    length: int  # the updates at the task's end


@dataclass(frozen=True)
class Measures:
    record: Record
    unit: Unit
    references: Sequence[Record] = ()

    @property
    def matrix(self) -> np.ndarray:
        """(task, stage), with NaN where a task was not played or a stage is still to come."""
        tasks = self.record.tasks
        scores = np.full((len(tasks), len(tasks)), np.nan)
        for column, stage in enumerate(self.record.stages):
            scores[:, column] = [self._score(stage.scores.get(task.name), i) for i, task in enumerate(tasks)]
        return scores

    @property
    def average_performance(self) -> float | None:
        return metrics.average_performance(self.matrix[self._playable]) if self.comparable else None

    @property
    def forgetting(self) -> float | None:
        if not self.comparable:
            return None
        # The last column is the last stage's, even if that stage's task cannot be played.
        return metrics.forgetting(self.matrix[np.ix_(self._playable, [*self._playable, -1])])

    @property
    def forward_transfer(self) -> float | None:
        transfers = list(self.transfers.values())
        return float(np.mean(transfers)) if transfers else None

    @property
    def transfers(self) -> dict[str, float]:
        """Forward transfer, for each task that has one."""
        found = {
            self.record.tasks[task].name: metrics.forward_transfer(self._area(task), reference)
            for task, reference in self.reference_areas.items()
        }
        return {name: value for name, value in found.items() if value is not None}

    @property
    def reference_areas(self) -> dict[int, float]:
        """AUC_ref, for each task that has references."""
        if self.record.joint or not (self.record.finished and self.unit.full):
            return {}
        found = {task: [alone._area(0) for alone in self._alone(task)] for task in self._playable}
        return {task: float(np.mean(areas)) for task, areas in found.items() if areas}

    def curve(self, task: int, phases: int | None = None) -> Curve:
        """A task's scores while it was learned, by updates of the phases evaluated, or of the first few."""
        updates, scores, length = [], [], 0
        evaluated = self.record.evaluations.get(self.record.tasks[task].name, {})
        for phase, evaluations in list(evaluated.items())[:phases]:
            updates += [length + step for step in evaluations]
            scores += [self._score(played, task) for played in evaluations.values()]
            length += self.record.phase_steps(task, phase)
        length = max(length, 1)
        if np.isfinite(last := self.matrix[task, task]):
            updates, scores = [*updates, length], [*scores, last]
        return Curve(updates, scores, length)

    def _alone(self, task: int) -> list["Measures"]:
        """The task's references. Areas are comparable only if they are sampled at the same updates."""
        record, updates = self.record, self.curve(task, phases=1).updates
        fitting = {
            other: distance(other, record)
            for other in self.references
            if other.tasks[0].matches(record.tasks[task])
            and other.settings["method"] == record.settings["method"]
            and Measures(other, self.unit).curve(0, phases=1).updates == updates
        }
        return [Measures(other, self.unit) for other, far in fitting.items() if far == min(fitting.values())]

    def _area(self, task: int) -> float:
        assert self.unit.full
        curve = self.curve(task, phases=1)  # a later phase, such as PackNet's retraining, has no counterpart
        return metrics.area_under_curve(curve.updates, np.clip(np.array(curve.scores) / self.unit.full, 0, 1))

    def _score(self, played: Played | None, task: int) -> float:
        score = None if played is None else self.unit.score(played, self.record.tasks[task])
        return np.nan if score is None else score

    @property
    def _playable(self) -> list[int]:
        return [index for index, task in enumerate(self.record.tasks) if task.env]

    @property
    def comparable(self) -> bool:
        """Raw returns of different environments are unlike units."""
        return self.unit.full is not None or len({task.env for task in self.record.tasks if task.env}) == 1


def costs(record: Record) -> dict[str, float | None]:
    """Sums and peaks over the finished stages. None where the run did not record one."""
    phases = [phase for stage in record.stages for phase in stage.phases.values()]

    def over_phases(combine: Callable[[list[float]], float], key: str) -> float | None:
        values = [getattr(phase, key) for phase in phases]
        return combine(values) if values and None not in values else None

    return {
        "updates": over_phases(sum, "steps"),
        **{key: over_phases(sum, key) for key in ("seconds", "cpu_seconds")},
        **{key: over_phases(max, key) for key in ("threads", "peak_resident_bytes", "peak_gpu_bytes")},
        "parameters": record.parameters,
    }
