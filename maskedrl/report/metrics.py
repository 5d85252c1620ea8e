"""Continual World's metrics (Wołczyk et al., 2021), on plain numbers.

`scores[i][j]` is task i's score after stage j, in which task j was learned, and NaN if it was not played.
A metric is None where a score that it needs is missing.
"""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


def average_performance(scores: ArrayLike) -> float | None:
    """The mean over tasks of the score after the last stage."""
    return _mean(np.asarray(scores, float)[:, -1])


def forgetting(scores: ArrayLike) -> float | None:
    """The mean over tasks of (score after the task's own stage - final score). The last task adds a 0."""
    matrix = np.asarray(scores, float)
    return _mean(matrix.diagonal() - matrix[:, -1])


def area_under_curve(updates: ArrayLike, scores: ArrayLike) -> float:
    """The mean score over a task's training. Each score stands for the updates since the one before."""
    return float(np.average(np.asarray(scores, float), weights=np.diff(np.asarray(updates), prepend=0)))


def forward_transfer(area: float, reference_area: float) -> float | None:
    """(AUC - AUC_ref) / (1 - AUC_ref) for one task, with scores in [0, 1]. None if AUC_ref is 1."""
    return (area - reference_area) / (1 - reference_area) if reference_area < 1 else None


@dataclass(frozen=True)
class Spread:
    """One figure over seeds."""

    values: tuple[float, ...]

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        """None unless every seed has the figure, so that a mean is never of fewer seeds than it claims."""
        given = list(values)
        known = tuple(float(value) for value in given if value is not None and np.isfinite(value))
        return cls(known) if known and len(known) == len(given) else None

    @property
    def mean(self) -> float:
        return statistics.mean(self.values)

    @property
    def std(self) -> float | None:
        """The sample standard deviation; None for one seed."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.std is None else f" ± {self.std:{spec}}")


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size and np.isfinite(values).all() else None
