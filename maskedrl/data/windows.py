"""Indices of training windows, computed on demand."""

import numpy as np
import torch
from torch import Tensor, nn

from maskedrl.errors import UserError

# The steps that count as an episode's opening.
OPENING = 32


class Windows(nn.Module):
    """Maps a window's first row to the rows of its `horizon` steps; any of the N steps may start one.

    Stores two numbers an episode and never synchronises with the host.

        windows = Windows(episodes.lengths, horizon=8, device=device)
        index, valid = windows.sample(32, generator)
        batch = observations[index]  # (32, 8, obs_dim)
    """

    starts: Tensor
    ends: Tensor
    offsets: Tensor

    def __init__(
        self,
        lengths: np.ndarray | Tensor,
        horizon: int,
        device: torch.device | str | None = None,
        openings: float = 0.0,
    ) -> None:
        super().__init__()
        lengths = torch.as_tensor(lengths, dtype=torch.int64)
        if horizon < 1:
            raise UserError(f"horizon must be at least 1, not {horizon}.")
        if lengths.ndim != 1 or not len(lengths) or lengths.min() < 1:
            raise UserError("Windows needs a list of episode lengths, each at least 1.")
        self.horizon, self.openings = horizon, openings
        self.steps = int(lengths.sum())
        ends = lengths.cumsum(0)
        for name, value in (("starts", ends - lengths), ("ends", ends), ("offsets", torch.arange(horizon))):
            self.register_buffer(name, value.to(device), persistent=False)

    def __len__(self) -> int:
        return self.steps

    def forward(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """(B,) rows in [0, N) -> (B, horizon) int64 rows and (B, horizon) bool `valid`.

        Past the end of its episode a window repeats the last row, with `valid` false.
        """
        last = self.ends[self.episode(start)].unsqueeze(-1) - 1
        index = start.unsqueeze(-1) + self.offsets
        return torch.minimum(index, last), index <= last

    def sample(self, batch_size: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """`forward` of uniformly drawn rows. The generator must be on this module's device.

        The share `openings` of them are moved into their episode's first `OPENING` steps. Every episode
        must get through those, yet they are a tiny part of long ones.
        """
        rows = torch.randint(self.steps, (batch_size,), generator=generator, device=self.ends.device)
        if count := round(self.openings * batch_size):
            rows[:count] -= self.timestep(rows[:count]) // OPENING * OPENING
        return self(rows)

    def episode(self, index: Tensor) -> Tensor:
        """The episode that each row belongs to."""
        return torch.searchsorted(self.ends, index.contiguous(), right=True)

    def timestep(self, index: Tensor) -> Tensor:
        """Each row's position in its episode, from 0."""
        return index - self.starts[self.episode(index)]
