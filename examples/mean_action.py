"""A method of one's own. After importing this module, a config can say method = "mean"."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes
from maskedrl.training import METHODS, Actor, Config, Method, Phase, TaskInfo


class Constant(Actor):
    def __init__(self, action: Tensor) -> None:
        self.action = action

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        return self.action.expand(len(observation), -1)


class MeanAction(Method):
    """Each task learns its data's mean action."""

    config_class = Config

    def __init__(self, config: Config, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.means = nn.ParameterList(torch.zeros(task.act_dim) for task in tasks)

    def phases(self, task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        mean, actions = self.means[task], torch.as_tensor(episodes.actions, device=self.device)
        yield Phase("mean", steps, [mean], lambda _: (mean - actions).square().mean(), lr=0.1, lr_decay=0.0)

    def actor(self, task: int) -> Actor:
        return Constant(self.means[task])


METHODS["mean"] = MeanAction
