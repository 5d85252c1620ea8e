"""Sums shared among programs: each writes its part, and a second launch adds the parts in a fixed order."""

import torch
import triton.language as tl
from torch import Tensor

from maskedrl.kernels.device import ceil_div, index_type, jit, start

_SPLITS = 8
_BLOCK = 256


@jit("parts", "pitch")
def add_parts_kernel(
    parts: tl.tensor,
    splits: tl.tensor,
    pitch: tl.tensor,
    first: tl.tensor,
    first_size: tl.tensor,
    second: tl.tensor,
    second_size: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((SPLITS, BLOCK), tl.float32)
    for begin in range(0, splits, SPLITS):
        split = begin + tl.arange(0, SPLITS).to(INDEX)[:, None]
        sums += tl.load(
            parts + split * pitch + entry[None, :], (split < splits) & (entry[None, :] < pitch), 0.0
        )
    total = tl.sum(sums, 0)
    tl.store(first + entry, total, entry < first_size)
    entry -= first_size
    tl.store(second + entry, total, (entry >= 0) & (entry < second_size))


def new_parts(like: Tensor, splits: int, size: int) -> Tensor:
    """(splits, at least `size`) in fp32, with aligned rows."""
    return like.new_empty((splits, ceil_div(size, 16) * 16), dtype=torch.float32)


def add_parts(parts: Tensor, first: Tensor, second: Tensor | None = None) -> None:
    """Write the sum of the rows of `parts` over the memory of `first`, then `second`. Neither has gaps."""
    rest = (first, 0) if second is None or not second.numel() else (second, second.numel())
    start(
        add_parts_kernel,
        (ceil_div(parts.shape[1], _BLOCK),),
        parts,
        *parts.shape,
        first,
        first.numel(),
        *rest,
        SPLITS=_SPLITS,
        BLOCK=_BLOCK,
        INDEX=index_type(parts),
    )
