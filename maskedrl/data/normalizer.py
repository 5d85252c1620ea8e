"""Per-column standardisation that is saved with the model."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from maskedrl.errors import UserError

# A column whose spread is below this, relative to max(1, |mean|), holds a constant and rounding noise.
CONSTANT_BELOW = 1e-5


class Normalizer(nn.Module):
    """y = (x - mean) / std over the last dimension; the identity until fitted.

    A constant column gets std 1, not a small epsilon, so a new value there at test time is not magnified.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("std", torch.ones(dim))

    @torch.no_grad()
    def fit(self, data: Tensor | np.ndarray) -> Self:
        """Take the statistics of (N, dim) data, summed in float64 a block at a time."""
        data = torch.as_tensor(data)
        if data.shape[1:] != self.mean.shape or not len(data):
            raise UserError(f"Normalizer.fit needs (N, {len(self.mean)}) data, not {tuple(data.shape)}.")
        blocks = data.split(1 << 12)
        zero = data.new_zeros(len(self.mean), dtype=torch.float64)
        mean = sum((block.double().sum(0) for block in blocks), zero) / len(data)
        std = (sum(((block - mean).square().sum(0) for block in blocks), zero) / len(data)).sqrt()
        if not std.isfinite().all():
            raise UserError("Normalizer.fit was given NaN or infinite values.")
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > CONSTANT_BELOW * mean.abs().clamp(min=1), std, 1))
        return self

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, y: Tensor) -> Tensor:
        return y * self.std + self.mean

    def extra_repr(self) -> str:
        return str(len(self.mean))
