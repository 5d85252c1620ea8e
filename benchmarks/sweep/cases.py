"""What a case is, and how sizes are drawn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]

# These keep a case to a few tens of milliseconds.
MOST_FLOP, MOST_FLOATS = 4e9, 4_000_000


def same_values(ours: Any, theirs: Any) -> None:
    """Tensors, or sequences of them, agree to within the rounding of long sums, or of TF32 on a GPU."""
    if isinstance(ours, Tensor):
        ours, theirs = [ours], [theirs]
    for a, b in zip(ours, theirs, strict=True):
        gap, limit = (a - b).norm(), 5e-3 if a.is_cuda else 1e-3
        assert gap <= limit * b.norm(), f"the sides differ by {gap / b.norm():.1e}"


@dataclass
class Case:
    """One job, done by maskedrl and by its peers.

    `plain(wrap)` is the job in plain PyTorch, with `wrap` applied to the part that can be compiled.
    """

    label: str
    ours: Call
    plain: Callable[[Callable[[Any], Any]], Call]
    others: dict[str, Call] = field(default_factory=dict)
    agree: Callable[[Any, Any], None] = same_values
    # Given each peer's seconds, the most that maskedrl may take. None where nothing is promised.
    allowance: Callable[[dict[str, float]], float] | None = None

    def peers(self, compiled: bool) -> dict[str, Call]:
        peers = {"eager": self.plain(lambda function: function), **self.others}
        if compiled:
            torch.compiler.reset()  # or the cases, which share their code, would reach the recompile limit
            peers["compiled"] = self.plain(lambda function: torch.compile(function, dynamic=False))
        return peers


def size(rng: Random, least: int, most: int) -> int:
    """Each octave is equally likely."""
    return int(math.exp(rng.uniform(math.log(least), math.log(most + 1))))
