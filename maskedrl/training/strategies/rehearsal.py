"""Experience rehearsal. With the diffuser this is the Continual Diffuser, CoD (Hu et al., 2024)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from pydantic import Field

from maskedrl.nn.elastic import Elastic
from maskedrl.training.core.config import Config, Count, Positive, Section
from maskedrl.training.core.examples import Batch, Examples, Source
from maskedrl.training.core.method import Phase
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.strategies.base import Strategy

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class RehearsalSettings(Section):
    rehearsal_every: Count = Field(14, gt=1)
    rehearsal_fraction: Positive = Field(0.01, le=1)


@dataclass(frozen=True, eq=False)
class Memory:
    """The windows that were kept of a task."""

    task: int
    windows: Batch

    def sample(self, size: int, generator: torch.Generator) -> Batch:
        valid = self.windows["valid"]
        chosen = torch.randint(len(valid), (size,), generator=generator, device=valid.device)
        return {name: column[chosen] for name, column in self.windows.items()}


class Rehearsal(Strategy):
    """Every `rehearsal_every`-th batch comes from the windows kept of an earlier task, each in its turn."""

    Settings = RehearsalSettings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kept = Elastic()

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        turns: list[Source] = []
        for earlier in range(examples.task):
            turns += [examples] * (self.settings.rehearsal_every - 1) + [self.memory(earlier)]
        yield learner.phase(steps, turns or [examples])

        seed = derive_seed(learner.config.seed, learner.tasks[examples.task].name, "rehearsal")
        starts = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
        count = math.ceil(len(examples) * self.settings.rehearsal_fraction)
        for name, column in examples[starts[:count].to(learner.device)].items():
            self.kept[f"task{examples.task}_{name}"] = column

    def memory(self, task: int) -> Memory:
        prefix = f"task{task}_"
        names = [name for name in self.kept.names() if name.startswith(prefix)]
        return Memory(task, {name.removeprefix(prefix): self.kept[name] for name in names})
