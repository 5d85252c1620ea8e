"""A task's data in the form that its network trains on."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from maskedrl.data import Windows

# Tensors (B, K, ...) for B windows of K steps. The bool "valid" (B, K) is false past an episode's end.
Batch = dict[str, Tensor]


class Source(Protocol):
    """Where one task's batches come from. `sample` is replayed as a CUDA graph."""

    @property
    def task(self) -> int: ...
    def sample(self, size: int, generator: torch.Generator) -> Batch: ...


@dataclass(frozen=True, eq=False)
class Examples:
    """Every window of a task's data. Each of `columns` has a row for each of its N steps."""

    task: int
    columns: dict[str, Tensor]
    windows: Windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, starts: Tensor) -> Batch:
        """The windows that begin at the rows `starts` (B,)."""
        return self._gather(*self.windows(starts))

    def sample(self, size: int, generator: torch.Generator) -> Batch:
        return self._gather(*self.windows.sample(size, generator))

    def _gather(self, rows: Tensor, valid: Tensor) -> Batch:
        return {name: column[rows] for name, column in self.columns.items()} | {"valid": valid}
