"""The VQ-CD paper's own way to train under masks (Section 4.2 and Algorithm 1)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from maskedrl.nn.elastic import Elastic
from maskedrl.nn.ownership import unpacked
from maskedrl.training.core.config import Config
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class DenseAssemble(Strategy):
    """Dense operators compute with M_i * W, and Adam updates all of W. Then M_i * W joins the assembly.

    It learns what `Masks` does, up to rounding, and pays for every task's weights at each update.
    """

    shared = False
    forgets = False
    dependence = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.dense = Elastic()  # W, while a task trains

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        phase = learner.phase(steps, [examples])
        with unpacked(learner.core, examples.task) as dense:
            for number, weight in enumerate(dense.values()):
                self.dense[f"weight{number}"] = weight
            yield replace(
                phase,
                parameters=[dense.get(parameter, parameter) for parameter in phase.parameters],
                own_lr={dense.get(parameter, parameter): rate for parameter, rate in phase.own_lr.items()},
            )
        self.dense.clear()
