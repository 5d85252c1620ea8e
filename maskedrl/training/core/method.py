"""What a method gives the continual loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes
from maskedrl.nn.archive import read_archive, write_archive
from maskedrl.nn.capacity import Released, keep_tasks, release
from maskedrl.nn.tasks import count_tasks, has_tasks
from maskedrl.training.core.config import Config
from maskedrl.training.core.tasks import TaskInfo

Loss = Callable[[torch.Generator], Tensor]


@dataclass(frozen=True)
class Phase:
    """`steps` updates of `parameters` by Adam, at a rate that falls along a cosine to `lr * lr_decay`.

    `loss` draws a batch with the generator that it is given. It and `after_update` are replayed as a CUDA
    graph, so they keep their state in device tensors and never read a value back. A list of losses
    is taken in rotation, one for each update. With `ema_decay`, the weights that the phase leaves are the
    moving average.

    The rate is ramped up over the first `warmup` updates. `own_lr` gives some parameters another peak rate
    on the same schedule, and `penalty` is MaskedAdam's: {parameter: (importance, anchor)}. `playable` says
    that the task can already act, so that the phase may be evaluated as it goes.
    """

    name: str
    steps: int
    parameters: Sequence[Tensor]
    loss: Loss | Sequence[Loss]
    lr: float
    lr_decay: float = 1.0
    max_grad_norm: float | None = None
    ema_decay: float | None = None
    ema_every: int = 1
    after_update: Callable[[], object] | None = None
    warmup: int = 0
    weight_decay: float = 0.0
    own_lr: Mapping[Tensor, float] = field(default_factory=dict)
    penalty: Mapping[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)
    playable: bool = True

    def loss_at(self, step: int) -> Loss:
        return self.loss[step % len(self.loss)] if isinstance(self.loss, Sequence) else self.loss

    def schedule(self, step: int) -> float:
        """The share of its peak rate that update number `step` takes."""
        remaining = (1 + math.cos(math.pi * step / self.steps)) / 2
        return (self.lr_decay + (1 - self.lr_decay) * remaining) * min(1, (step + 1) / max(1, self.warmup))


class Actor(ABC):
    """One task's controller, on device tensors in the environment's own units."""

    # Whether an action depends on the episode so far, so that each row must stay with its episode.
    remembers: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        """(B, obs_dim) and the previous step's rewards (B,) -> (B, act_dim). Replayed as a CUDA graph."""

    def reset(self) -> None:  # noqa: B027
        """Clear, in place, whatever is remembered of the episode."""


class Method(nn.Module, ABC):
    """A learner for a sequence of tasks. Its `state_dict` holds all that acting needs."""

    config_class: ClassVar[type[Config]]
    learned: Tensor
    task_count: Tensor

    def __init__(self, config: Config, tasks: Sequence[TaskInfo]) -> None:
        """Build the networks on the CPU, raising `UserError` if the settings do not suit the tasks."""
        super().__init__()
        self.tasks = list(tasks)
        # The number of finished tasks. It is saved with the weights so that the two cannot disagree.
        self.register_buffer("learned", torch.tensor(0))
        self.register_buffer("task_count", torch.tensor(len(tasks)))

    @property
    def device(self) -> torch.device:
        return self.learned.device

    def save(self, path: Path) -> None:
        """A method with masked layers uses `maskedrl.save` and `load` instead, which check the masks."""
        write_archive(path, self.state_dict(), {})

    def load(self, path: Path) -> None:
        self.load_state_dict(read_archive(path)[0])

    @classmethod
    def check(cls, episodes: Episodes) -> None:
        """Raise `UserError` if this data cannot be learned from. Called for all tasks before training."""

    @classmethod
    def dependence(cls, config: Config) -> str | None:
        """Why a task needs the earlier ones; None if it reads and changes only tensors of its own."""
        return "a task may build on the ones before it"

    @classmethod
    def closure(cls, config: Config) -> str | None:
        """Why a run cannot be given more tasks; None if it can."""
        return None

    def foresee(self, datasets: Mapping[int, Episodes]) -> None:
        """Before training: the data of the tasks that this process has yet to begin."""

    def count_weights(self) -> int:
        """The weights in use in the network that learns task after task."""
        return sum(parameter.numel() for parameter in self.parameters())

    def release(self, task: int, fraction: float | None, threshold: float | None) -> Released:
        return release(self, task, fraction, threshold)

    def add_task(self, task: TaskInfo) -> None:
        """Make room for one more task. A method extends this to add the task's modules and weights."""
        self.tasks.append(task)
        self.task_count += 1

    def keep_tasks(self, count: int) -> None:
        """Drop the unlearned tasks after the first `count`, leaving their masks' positions to `add_task`."""
        del self.tasks[count:]
        self.task_count.fill_(count)
        if has_tasks(self):
            keep_tasks(self, min(count, count_tasks(self)))  # a shared network holds only one

    @abstractmethod
    def phases(self, task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        """Learn one task. The loop runs each phase to its end before it asks for the next.

        To resume, this runs again from the task's start, with each finished phase's result loaded in its
        place. So it must be deterministic, and whatever a phase changes must be in the `state_dict`.
        """

    @abstractmethod
    def actor(self, task: int) -> Actor:
        """A controller for a learned task, valid until the next call of `actor` or `phases`."""
