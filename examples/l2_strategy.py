"""A strategy of one's own. In this folder, a config can say strategy = "l2_strategy:L2"."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from pydantic import Field

from maskedrl.nn.elastic import Elastic
from maskedrl.training import Config, Continual, Examples, Phase, Section, Strategy


class L2Settings(Section):
    pull: float = Field(0.1, ge=0)  # becomes a setting of the run


class L2(Strategy):
    """Pulls every shared weight, equally hard, towards the value that the last task left."""

    Settings = L2Settings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.anchors = Elastic()  # a dictionary of tensors that is saved with the run

    def learn(self, learner: Continual, examples: Examples, steps: int) -> Iterator[Phase]:
        phase = learner.phase(steps, [examples])
        shared = dict(enumerate(learner.shared_parameters()))
        if examples.task:
            penalty = {
                weight: (torch.full_like(weight, self.settings.pull), self.anchors[f"weight{number}"])
                for number, weight in shared.items()
                if weight.requires_grad
            }
            phase = replace(phase, penalty=penalty)
        yield phase  # the loop trains, saves, resumes and evaluates it
        for number, weight in shared.items():
            self.anchors[f"weight{number}"] = weight.detach().clone()
