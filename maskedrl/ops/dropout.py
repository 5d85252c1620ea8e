"""Dropout whose mask is a hash of each entry's index: never stored, and the same on every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from maskedrl.errors import UserError

LEVELS = 1 << 24
_WORD = (1 << 32) - 1


class Dropout(NamedTuple):
    """One mask: entry i is dropped where the top 24 bits of hash(i, seed) fall below `threshold`."""

    seed: Tensor | None = None  # two 32-bit words in int64, on the activations' device
    threshold: int = 0

    @staticmethod
    def draw(rate: float, count: int, generator: torch.Generator | None) -> list["Dropout"]:
        """`count` independent masks from one draw on the generator's device, which the host never reads."""
        if not 0 <= rate < 1:
            raise UserError(f"dropout must be in [0, 1), not {rate}")
        if not rate:
            return [Dropout()] * count
        if generator is None:
            raise UserError("dropout needs a torch.Generator: pass generator=, or call eval() first")
        seeds = torch.randint(_WORD + 1, (count, 2), generator=generator, device=generator.device)
        return [Dropout(seed, int(rate * LEVELS)) for seed in seeds.unbind()]

    def __call__(self, x: Tensor) -> Tensor:
        """The reference. Entries count as in `x.flatten()`; those kept are scaled to keep the mean."""
        if self.seed is None or not self.threshold:
            return x
        # Three rounds of multiply and xor-shift. The factors are below 2^31, so int64 never overflows.
        bits = ((torch.arange(x.numel(), device=x.device) ^ self.seed[0]) & _WORD) * 0x7FEB352D & _WORD
        bits = ((bits ^ bits >> 16) + self.seed[1] & _WORD) * 0x21F0AAAD & _WORD
        bits = (bits ^ bits >> 15) * 0x735A2D97 & _WORD
        return x * (bits >= self.threshold << 8).view(x.shape) * (LEVELS / (LEVELS - self.threshold))


NO_DROPOUT = Dropout()
