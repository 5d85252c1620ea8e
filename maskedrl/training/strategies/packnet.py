"""PackNet (Mallya and Lazebnik, 2018)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from maskedrl.errors import UserError
from maskedrl.nn.ownership import inherit, own_all, own_free, own_nothing, read_earlier
from maskedrl.training.core.config import NonNegative
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.strategies.masks import Masks, ReleaseSettings

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class PackNetSettings(ReleaseSettings):
    retrain_ratio: NonNegative = 0.25


class PackNet(Masks):
    """A task trains all free weights and reads the frozen ones, releases its smallest, and retrains."""

    Settings = PackNetSettings
    dependence = "each task reads the weights of those before it"

    def build(self, learner: "Continual") -> None:
        super().build(learner)
        self.capacity = len(learner.tasks)
        with seeded(derive_seed(learner.config.seed, "dense weights")):
            own_all(learner.core, 0)
        read_earlier(learner.core)

    def admit(self, learner: "Continual", task: int) -> None:
        if task >= self.capacity and not any(super().amount(task)):
            raise UserError(
                f"packnet shares its weights out among {self.capacity} task(s), which leaves none for "
                f"{learner.tasks[task].name!r}. Start a new run, with a capacity for all the tasks to come "
                "or with a release_fraction."
            )
        if task:  # it takes what is free when its turn comes
            own_nothing(learner.core, task)

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        # Released weights start again from zero, so a task begins as the function of the one before.
        if examples.task:
            own_free(learner.core, examples.task)
            inherit(learner.core, examples.task)
        yield from super().learn(learner, examples, steps)

    def amount(self, task: int) -> tuple[float | None, float | None]:
        """Unless the settings say otherwise, what leaves an equal share for each task."""
        given = super().amount(task)
        return given if any(given) else (1 - 1 / (self.capacity - task), None)
