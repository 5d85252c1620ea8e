"""The ways to put a number on a task's episodes."""

from collections.abc import Callable
from dataclasses import dataclass

from maskedrl.report.records import Played, Task


@dataclass(frozen=True)
class Unit:
    title: str
    definition: str
    digits: int
    full: float | None  # the score that counts as 1 in forward transfer; None if there is no common scale
    score: Callable[[Played, Task], float | None]


def percent_of_data(mean_return: float, data_return: float | None) -> float | None:
    """None unless the data's return is positive, since a share of any other would mislead."""
    return 100 * mean_return / data_return if data_return is not None and data_return > 0 else None


# In order of preference.
UNITS = {
    "success": Unit(
        "success rate",
        "the share of episodes that succeed at any step",
        digits=2,
        full=1,
        score=lambda played, task: played.success,
    ),
    "normalized": Unit(
        "normalised score",
        "the return on D4RL's scale, on which a random policy scores 0 and an expert 100",
        digits=1,
        full=100,
        score=lambda played, task: played.normalized_score,
    ),
    "data": Unit(
        "% of data",
        "the mean return, as a percentage of that of the task's training data",
        digits=1,
        full=100,
        score=lambda played, task: percent_of_data(played.mean_return, task.data_return),
    ),
    "return": Unit(
        "return",
        "the mean sum of an episode's rewards",
        digits=1,
        full=None,
        score=lambda played, task: played.mean_return,
    ),
}
