"""The usual upper bound, which is not continual learning."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from maskedrl.data import Episodes
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class Multitask(Strategy):
    """The first stage learns all tasks, a batch of each in turn, for the sum of their `steps`.

    The later stages learn nothing, and only bring their tasks into the evaluation.
    """

    forgets = False
    dependence = "one network learns all tasks at once"
    closure = "it learns all its tasks at once"

    def phases(self, learner: "Continual", task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        if task:
            return
        config = learner.config
        turns = [(yield from learner.prepare(task, episodes, steps))]
        for other, settings in enumerate(config.tasks[1:], 1):
            own_steps = settings.steps or config.steps
            preparation = learner.prepare(other, learner.upcoming[other], own_steps)
            turns.append((yield from _labelled(preparation, settings.name)))
            steps += own_steps
        yield learner.phase(steps, turns)


def _labelled(phases: Generator[Phase, None, Examples], name: str) -> Generator[Phase, None, Examples]:
    """A stage knows its phases by their names."""
    while True:
        try:
            phase = next(phases)
        except StopIteration as end:
            return end.value
        yield replace(phase, name=f"{phase.name} ({name})")
