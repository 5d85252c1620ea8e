"""Between packed values and a dense weight, for the plain route."""

import triton.language as tl
from torch import Tensor

from maskedrl.kernels.device import ceil_div, index_type, jit, start
from maskedrl.kernels.packed import halves_and_offsets, locate

_BLOCK = 512


@jit()
def move_kernel(
    dense: tl.tensor,
    base: tl.tensor,
    base_size: tl.tensor,
    values: tl.tensor,
    size: tl.tensor,
    halves: tl.tensor,
    offsets: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    taps: tl.tensor,
    TRANSPOSED: tl.constexpr,
    GATHER: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Runs along `dense` (outer, inner, taps), the larger side, so that its traffic is coalesced."""
    entry = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    output, channel, tap = entry // taps // inner, entry // taps % inner, entry % taps
    inside = output < outer
    outputs, inputs = outer, inner
    if TRANSPOSED:
        output, channel, outputs, inputs = channel, output, inner, outer
    half = 2 * ((tap * tl.cdiv(inputs, 64) + channel // 64) * outputs + output) + channel % 64 // 32
    index, owned = locate(halves, offsets, half, inside, channel % 32, size)
    if GATHER:
        tl.store(values + index, tl.load(dense + entry, owned), owned)
    else:
        weight = tl.load(values + index, owned, 0)
        if base_size:
            wide: tl.constexpr = tl.float64 if weight.dtype == tl.float64 else tl.float32
            weight = (weight.to(wide) + tl.load(base + entry, inside).to(wide)).to(weight.dtype)
        tl.store(dense + entry, weight, inside)


def move(
    dense: Tensor, base: Tensor | None, values: Tensor, bits: Tensor, transposed: bool, gather: bool
) -> None:
    """Fill `dense` from `values` and `base`; or if `gather`, copy its owned entries to `values`."""
    start(
        move_kernel,
        (ceil_div(dense.numel(), _BLOCK),),
        dense,
        *((dense, 0) if base is None else (base, base.numel())),
        *(values, values.numel(), *halves_and_offsets(bits)),
        *(*dense.shape[:2], bits.shape[0]),
        TRANSPOSED=transposed,
        GATHER=gather,
        BLOCK=_BLOCK,
        INDEX=index_type(dense, bits),
    )
