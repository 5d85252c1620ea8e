"""Behaviour cloning: an MLP from the present state to the recorded action."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Normalizer, Windows
from maskedrl.nn import MaskedLinear, add_task, task_parameters
from maskedrl.training.core.config import Config, Count, Fraction, Positive
from maskedrl.training.core.examples import Batch, Examples
from maskedrl.training.core.method import Actor, Loss, Phase
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.learners.continual import Continual, Width


class BCConfig(Config):
    """The fields' own values are the preset `paper`, a size for a GPU; neither paper gives its MLP's."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {"steps": 10_000, "hidden": 256, "layers": 2, "lr": 3e-3, "openings": 0.2}
    }

    method: Literal["bc"] = "bc"
    strategy: str = "finetune"
    steps: Count = 200_000
    hidden: Count = 512
    layers: Count = 3
    loss: Literal["squared", "absolute"] = "absolute"
    batch_size: Count = 256
    openings: Fraction = 0.0
    lr: Positive = 1e-3
    lr_decay: Fraction = 0.01


class Ends(nn.Module):
    """A task's normalisers, and its first and last layer."""

    def __init__(self, task: TaskInfo, hidden: int, seed: int) -> None:
        super().__init__()
        self.states, self.actions = Normalizer(task.obs_dim), Normalizer(task.act_dim)
        with seeded(derive_seed(seed, task.name, "weights")):
            self.first, self.last = nn.Linear(task.obs_dim, hidden), nn.Linear(hidden, task.act_dim)

    def forward(self, trunk: nn.Module, states: Tensor) -> Tensor:
        """Standardised states (B, S) -> standardised actions (B, A)."""
        return self.last(trunk(self.first(states).relu()))


class Reactive(Actor):
    def __init__(self, own: Ends, trunk: nn.Module) -> None:
        self.own, self.trunk = own, trunk

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        return self.own.actions.inverse(self.own(self.trunk, self.own.states(observation)))


class BC(Continual):
    """`trunk` is the hidden layers that serve all tasks, and `own[task]` the layers at either end."""

    config_class = BCConfig
    config: BCConfig

    def __init__(self, config: BCConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.start()

    @property
    def widths(self) -> list[Width]:
        return [Width(self.config.hidden, 1)]

    def build(self, sizes: Sequence[int]) -> None:
        (self.hidden,), seed = sizes, derive_seed(self.config.seed, "trunk")
        self.own = nn.ModuleList(Ends(task, self.hidden, self.config.seed) for task in self.tasks)
        self.trunk, shares = nn.Sequential(), self.slot(len(self.tasks) - 1) + 1
        with seeded(seed):
            for layer in range(self.config.layers):
                self.trunk.append(
                    MaskedLinear(self.hidden, self.hidden, num_tasks=shares, seed=(seed, layer))
                )
                self.trunk.append(nn.ReLU())

    @property
    def core(self) -> nn.Module:
        return self.trunk

    def extend(self, task: TaskInfo) -> None:
        self.own.append(Ends(task, self.hidden, self.config.seed))
        if not self.strategy.shared:
            add_task(self.trunk, seed=derive_seed(self.config.seed, "trunk"))

    def keep_tasks(self, count: int) -> None:
        super().keep_tasks(count)
        del self.own[count:]

    def prepare(self, task: int, episodes: Episodes, steps: int) -> Generator[Phase, None, Examples]:
        yield from ()
        own, info = self._own(task), self.tasks[task]
        states = torch.as_tensor(episodes.observations, device=self.device)
        actions = torch.as_tensor(episodes.actions, device=self.device)
        actions = actions.clamp(*actions.new_tensor([info.action_low, info.action_high]))
        columns = {"states": own.states.fit(states)(states), "actions": own.actions.fit(actions)(actions)}
        return Examples(task, columns, Windows(episodes.lengths, 1, self.device, self.config.openings))

    def predict(self, task: int, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return self._own(task)(self.trunk, batch["states"][:, 0])[:, None], batch["valid"]

    def loss(self, task: int, batch: Batch, generator: torch.Generator) -> Tensor:
        errors = self.predict(task, batch, generator)[0] - batch["actions"]
        return (errors.square() if self.config.loss == "squared" else errors.abs()).mean()

    def schedule(self, tasks: Sequence[int], steps: int, losses: Sequence[Loss]) -> Phase:
        parameters = task_parameters(self.trunk, self.slot(tasks[0]))
        parameters += [parameter for task in tasks for parameter in self.own[task].parameters()]
        return Phase("cloning", steps, parameters, losses, self.config.lr, self.config.lr_decay)

    def actor(self, task: int) -> Reactive:
        self.select(task)
        return Reactive(self._own(task), self.trunk)

    def _own(self, task: int) -> Ends:
        own = self.own[task]
        assert isinstance(own, Ends)
        return own
