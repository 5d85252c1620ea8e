"""A method in two parts: a learner, which has the network and the loss, and a strategy."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes
from maskedrl.errors import UserError
from maskedrl.nn import active_task, load, save, set_task
from maskedrl.nn.capacity import Released
from maskedrl.nn.ownership import count_weights
from maskedrl.training.core.config import Config
from maskedrl.training.core.examples import Batch, Examples, Source
from maskedrl.training.core.method import Loss, Method, Phase
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.strategies import find_strategy


class Width(NamedTuple):
    """One of a network's sizes, and the number that it must be a multiple of."""

    size: int
    unit: int


class Continual(Method):
    """A learner. Its `strategy` decides who owns the weights of `core`, and what trains on which data.

    A subclass makes its per-task modules and then calls `start`. Strategies use the public members.
    """

    config: Any

    def __init__(self, config: Config, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.config = config
        self.strategy = find_strategy(config.strategy)(config)
        self.upcoming: Mapping[int, Episodes] = {}

    # What a learner supplies

    @property
    @abstractmethod
    def widths(self) -> list[Width]:
        """The sizes that the settings give the network, the one with the finest effect last."""

    @abstractmethod
    def build(self, sizes: Sequence[int]) -> None:
        """Make the network anew: dense if `strategy.shared`, and otherwise masked among the tasks."""

    @property
    @abstractmethod
    def core(self) -> nn.Module:
        """The part of the network that serves all tasks."""

    @abstractmethod
    def extend(self, task: TaskInfo) -> None:
        """Make the modules of an appended task, and its share of a masked network."""

    @abstractmethod
    def prepare(self, task: int, episodes: Episodes, steps: int) -> Generator[Phase, None, Examples]:
        """Learn what comes before the network, such as normalisers, and return the encoded data."""

    @abstractmethod
    def loss(self, task: int, batch: Batch, generator: torch.Generator) -> Tensor:
        """The loss of a batch of `task`, which is selected."""

    @abstractmethod
    def predict(self, task: int, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The outputs (B, K, A) that `loss` judges, and the bool (B, K) of those that count."""

    @abstractmethod
    def schedule(self, tasks: Sequence[int], steps: int, losses: Sequence[Loss]) -> Phase:
        """The phase that trains the network for `tasks[0]`, and with it the others' own parameters."""

    def shared_parameters(self) -> list[nn.Parameter]:
        """The parameters that every task trains."""
        return list(self.core.parameters()) if self.strategy.shared else []

    def slot(self, task: int) -> int:
        """The task of the masked layers that serves `task`. A dense network is a masked one of one task."""
        return 0 if self.strategy.shared else task

    # What a strategy calls

    def phase(self, steps: int, turns: Sequence[Source]) -> Phase:
        """`steps` updates of the network, whose batches come from each of `turns` in rotation."""
        tasks = list(dict.fromkeys(source.task for source in turns))

        def loss(source: Source, generator: torch.Generator) -> Tensor:
            if len(tasks) > 1:
                self.select(source.task)
            return self.loss(source.task, source.sample(self.config.batch_size, generator), generator)

        self.select(tasks[0])
        losses = {id(source): partial(loss, source) for source in turns}
        return self.schedule(tasks, steps, [losses[id(source)] for source in turns])

    def select(self, task: int) -> None:
        # Switching costs time, and replaces tensors that a captured update reads.
        if active_task(self) != self.slot(task):
            set_task(self, self.slot(task))

    # What the loop calls

    def start(self) -> None:
        self.strategy.build(self)
        for task in range(len(self.tasks)):
            self.strategy.admit(self, task)

    def add_task(self, task: TaskInfo) -> None:
        super().add_task(task)
        self.extend(task)
        self.strategy.admit(self, len(self.tasks) - 1)

    def foresee(self, datasets: Mapping[int, Episodes]) -> None:
        self.upcoming = datasets

    def phases(self, task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        return self.strategy.phases(self, task, episodes, steps)

    def count_weights(self) -> int:
        return count_weights(self.core)

    def release(self, task: int, fraction: float | None, threshold: float | None) -> Released:
        if self.strategy.shared:
            raise UserError(
                f"With strategy = {self.config.strategy!r} all tasks share the network, so none has weights "
                "of its own to release."
            )
        return super().release(task, fraction, threshold)

    def save(self, path: Path) -> None:
        save(self, path)

    def load(self, path: Path) -> None:
        load(self, path)

    @classmethod
    def dependence(cls, config: Config) -> str | None:
        return find_strategy(config.strategy).dependence

    @classmethod
    def closure(cls, config: Config) -> str | None:
        return find_strategy(config.strategy).closure
