"""The fair rival of disjoint masks."""

from functools import cache
from typing import TYPE_CHECKING

from maskedrl.nn.ownership import count_masked, count_weights, own_all
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class Separate(Strategy):
    """A dense network for each task, narrowed until together they have as many weights as `Masks` uses."""

    shared = False
    forgets = False
    dependence = None

    def build(self, learner: "Continual") -> None:
        super().build(learner)
        budget, tasks, widths = count_weights(learner.core), len(learner.tasks), learner.widths

        @cache
        def misfit(*sizes: int) -> int:
            learner.build(sizes)
            return abs(count_weights(learner.core) + (tasks - 1) * count_masked(learner.core) - budget)

        # Most weights grow with the square of the width. Then each size in turn takes up what is left.
        sizes = [unit * max(1, round(size / tasks**0.5 / unit)) for size, unit in widths]
        for index, (_, unit) in enumerate(widths):
            for step in (unit, -unit):
                while True:
                    trial = [*sizes[:index], sizes[index] + step, *sizes[index + 1 :]]
                    if not trial[index] or misfit(*trial) >= misfit(*sizes):
                        break
                    sizes = trial
        learner.build(sizes)

    def admit(self, learner: "Continual", task: int) -> None:
        with seeded(derive_seed(learner.config.seed, learner.tasks[task].name, "dense weights")):
            own_all(learner.core, task)
