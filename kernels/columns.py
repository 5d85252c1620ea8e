"""A convolution as matrix products: a column is one position of one sample, and a tap shifts the columns."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from maskedrl.kernels.device import INTERPRETED


class Reach(NamedTuple):
    """Through tap t, position p reads position (p * scale + t * step + shift) / divisor, if that is whole."""

    scale: int
    step: int
    shift: int
    divisor: int

    @classmethod
    def of(cls, stride: int, padding: int, dilation: int, transposed: bool) -> "Reach":
        """From a convolution's outputs to its inputs. The other way is the same with `transposed` flipped."""
        return cls(1, -dilation, padding, stride) if transposed else cls(stride, dilation, -padding, 1)


def precision(x: Tensor, linear: bool) -> str:
    """How to multiply: `half`, or `tf32` or `ieee` by the flag that torch's own operator would follow."""
    if x.dtype != torch.float32:
        return "half"
    # The older allow_tf32 flags show through these, while reading those raises once both kinds have been set.
    flags = torch.backends.cuda.matmul if linear else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return "tf32" if flags.fp32_precision == "tf32" else "ieee"


@triton.jit
def split_column(
    column: tl.tensor, batch: tl.tensor, length: tl.tensor, BATCH_LAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sample and position, numbered so that neighbouring columns are neighbours in memory."""
    if BATCH_LAST:
        sample, position = column % batch, column // batch
    else:
        sample, position = column // length, column % length
    return sample, position


@triton.jit
def follow(scaled: tl.tensor, divisor: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The position that a `Reach` with numerator `scaled` arrives at, and whether it exists."""
    position = scaled // divisor
    return position, (scaled >= 0) & (position * divisor == scaled) & (position < length)


@triton.jit
def live_taps(
    lowest: tl.tensor,
    highest: tl.tensor,
    step: tl.tensor,
    divisor: tl.tensor,
    length: tl.tensor,
    taps: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The range of taps outside which numerators from `lowest` to `highest` (at tap 0) meet only padding."""
    # Tap t is live if  low <= t * |step| <= high.
    low, high = -highest, (length - 1) * divisor - lowest
    low, high = tl.where(step > 0, low, -high), tl.where(step > 0, high, -low)
    step = tl.abs(step)
    first = tl.cdiv(tl.maximum(low, 0), step)
    return first, tl.maximum(tl.minimum(tl.maximum(high + step, 0) // step, taps), first)


@triton.jit
def address(strides: tl.tuple, sample: tl.tensor, channel: tl.tensor, position: tl.tensor) -> tl.tensor:
    return sample * strides[0] + position * strides[2] + channel * strides[1]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # its bf16 product is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="tf32" if PRECISION == "tf32" else "ieee")
