"""VQ-CD's selective weights activation (Section 4.2), and its release of weights (Appendix B.4)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from maskedrl.nn import release
from maskedrl.training.core.config import NonNegative, Positive, Section
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class ReleaseSettings(Section):
    release_fraction: Positive | None = Field(None, lt=1)
    release_threshold: Positive | None = None
    retrain_ratio: NonNegative = 0.0

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.release_fraction and self.release_threshold:
            raise ValueError("give release_fraction or release_threshold, not both")
        return self


class MasksSettings(ReleaseSettings):
    @model_validator(mode="after")
    def _retrains_after_release(self) -> Self:
        if self.retrain_ratio and not (self.release_fraction or self.release_threshold):
            raise ValueError("retrain_ratio has no effect without release_fraction or release_threshold")
        return self


class Masks(Strategy):
    """Each task trains its own share of every weight, and may then give up the smallest of them."""

    Settings: ClassVar[type[Section]] = MasksSettings
    shared = False
    forgets = False
    dependence: ClassVar[str | None] = None

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        yield learner.phase(steps, [examples])
        fraction, threshold = self.amount(examples.task)
        if not (fraction or threshold):
            return
        release(learner.core, examples.task, fraction, threshold)
        if updates := math.ceil(steps * self.settings.retrain_ratio):
            yield replace(learner.phase(updates, [examples]), name="retraining")

    def amount(self, task: int) -> tuple[float | None, float | None]:
        """The fraction that `task` releases, or the threshold."""
        return self.settings.release_fraction, self.settings.release_threshold
