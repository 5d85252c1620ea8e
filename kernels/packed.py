"""Finding a weight among the packed values.

Kernels read each 64-bit word as two 32-bit halves, the GPU's own width. `offsets` holds the number of set
bits before each half, and then their total. A weight lies at its half's offset plus the set bits below it.
"""

import weakref

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from maskedrl.kernels.device import INTERPRETED, ceil_div, jit, queue, start

_SCAN_BLOCK = 4096
_SCAN_PROGRAMS = 64

_cache: dict[int, tuple[weakref.ref[Tensor], tuple[int, ...], Tensor, Tensor]] = {}


@triton.jit
def popcount(word: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no intrinsics
        word = word.to(tl.uint32, bitcast=True)
        word -= (word >> 1) & 0x55555555
        word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
        count = ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    else:
        count = libdevice.popc(word.to(tl.int32, bitcast=True))
    return count


@triton.jit
def locate(
    halves: tl.tensor, offsets: tl.tensor, half: tl.tensor, inside: tl.tensor, bit: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The index of a bit's value, and whether there is one among the `size` values."""
    word = tl.load(halves + half, inside, 0).to(tl.uint32, bitcast=True)
    flag = 1 << bit.to(tl.uint32)
    index = tl.load(offsets + half, inside, 0) + popcount(word & (flag - 1))
    return index, ((word & flag) != 0) & (index < size)


@triton.jit
def locate_tile(
    halves: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    tap: tl.tensor,
    output: tl.tensor,
    first_input: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`locate` for INPUTS channels from `first_input`, all in one word, of each `output`."""
    word = (tap * tl.cdiv(inputs, 64) + first_input // 64) * outputs + output[:, None, None]
    half = 2 * word + first_input % 64 // 32 + tl.arange(0, INPUTS // 32)[None, :, None]
    bit = tl.arange(0, 32)[None, None, :]
    index, owned = locate(halves, offsets, half, output[:, None, None] < outputs, bit, size)
    return tl.reshape(index, (output.shape[0], INPUTS)), tl.reshape(owned, (output.shape[0], INPUTS))


@jit("halves", "offsets")
def scan_kernel(
    halves: tl.tensor, offsets: tl.tensor, count: tl.tensor, share: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Each program counts all that precedes its share by itself, which spares a second launch.
    lane = tl.arange(0, BLOCK)
    begin = tl.program_id(0).to(offsets.dtype.element_ty) * share * BLOCK
    before = tl.zeros((BLOCK,), offsets.dtype.element_ty)
    for first in tl.range(0, begin, BLOCK, loop_unroll_factor=4):
        before += popcount(tl.load(halves + first + lane))
    total = tl.sum(before)
    for first in range(begin, tl.minimum(begin + share * BLOCK, count + 1), BLOCK):
        ones = popcount(tl.load(halves + first + lane, first + lane < count, 0))
        tl.store(offsets + first + lane, total + tl.cumsum(ones, 0) - ones, first + lane <= count)
        total += tl.sum(ones)


def _scan(bits: Tensor) -> tuple[Tensor, Tensor]:
    # Detached, so that the cache does not keep `bits` alive as the base of a view.
    halves = bits.detach().contiguous().view(-1).view(torch.int32)
    count = halves.numel()
    offsets = halves.new_empty(count + 1, dtype=torch.int32 if 32 * count < 2**31 else torch.int64)
    blocks = ceil_div(count + 1, _SCAN_BLOCK)
    share = ceil_div(blocks, _SCAN_PROGRAMS)
    grid = (ceil_div(blocks, share),)
    start(scan_kernel, grid, halves, offsets, count, share, BLOCK=_SCAN_BLOCK, num_warps=16)
    return halves, offsets


def halves_and_offsets(bits: Tensor) -> tuple[Tensor, Tensor]:
    """Cached until `bits` is changed or freed, or the work moves to another stream or graph capture.

    Each CUDA graph therefore holds its own scan, and a replay follows whatever `bits` holds by then.
    """
    if bits.is_inference():  # it can change, and has no version to show it
        return _scan(bits)
    key, state = id(bits), (bits._version, bits.data_ptr(), *queue(bits.device))
    entry = _cache.get(key)
    if entry is None or entry[1] != state:
        forget = _cache.pop  # the module's globals may be gone by the time `bits` is
        entry = _cache[key] = weakref.ref(bits, lambda _: forget(key, None)), state, *_scan(bits)
    return entry[2:]
