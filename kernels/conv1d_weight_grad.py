"""The gradients of a packed convolution's owned weights and of its bias, in one launch."""

import triton.language as tl
from torch import Tensor

from maskedrl.kernels import tiles
from maskedrl.kernels.columns import Reach, address, dot, follow, live_taps, split_column
from maskedrl.kernels.device import ceil_div, index_type, jit, start, strides
from maskedrl.kernels.packed import halves_and_offsets, locate_tile
from maskedrl.kernels.splits import add_parts, new_parts


@jit("x", "x_strides", "dy", "dy_strides", "batch")
def weight_grad_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    inputs: tl.tensor,
    x_length: tl.tensor,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    outputs: tl.tensor,
    length: tl.tensor,
    batch: tl.tensor,
    dvalues: tl.tensor,
    size: tl.tensor,
    dbias: tl.tensor,
    bias_size: tl.tensor,
    pitch: tl.tensor,
    halves: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    scale: tl.tensor,
    step: tl.tensor,
    shift: tl.tensor,
    divisor: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BATCH_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sums one tap's tile of (outputs, inputs) over its split's share of the columns.

    After those of the last tap come the programs that sum the bias's gradient.
    """
    tile, split, splits = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX), tl.num_programs(1)
    row_tiles, chunks = tl.cdiv(outputs, ROWS), tl.cdiv(inputs, 64) * (64 // COLUMNS)
    output = tile % row_tiles * ROWS + tl.arange(0, ROWS)
    tap, first_input = tile // row_tiles // chunks, tile // row_tiles % chunks * COLUMNS
    turns = tl.cdiv(tl.cast(length, INDEX) * batch, DEPTH)
    begin, end = turns * split // splits, turns * (split + 1) // splits
    dvalues += split * pitch

    if tap < taps:
        first_tap, end_tap = live_taps(shift, (length - 1) * scale + shift, step, divisor, x_length, taps)
        channel = first_input + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for turn in range(begin, tl.where((tap >= first_tap) & (tap < end_tap), end, begin)):
            sample, position = split_column(
                turn * DEPTH + tl.arange(0, DEPTH).to(INDEX), batch, length, BATCH_LAST
            )
            origin, exists = follow(position * scale + shift + tap * step, divisor, x_length)
            exists &= (sample < batch) & (position < length)
            grad = tl.load(
                dy + address(dy_strides, sample[None, :], output[:, None], position[None, :]),
                (output[:, None] < outputs) & exists[None, :],
                0.0,
            )
            signal = tl.load(
                x + address(x_strides, sample[:, None], channel[None, :], origin[:, None]),
                (channel[None, :] < inputs) & exists[:, None],
                0.0,
            )
            sums = dot(grad, signal, sums, PRECISION)
        index, owned = locate_tile(halves, offsets, size, tap, output, first_input, outputs, inputs, COLUMNS)
        tl.store(dvalues + index, sums, owned)
    else:
        grads = tl.zeros((ROWS, DEPTH), tl.float32)
        for turn in range(begin, end):
            sample, position = split_column(
                turn * DEPTH + tl.arange(0, DEPTH).to(INDEX), batch, length, BATCH_LAST
            )
            grads += tl.load(
                dy + address(dy_strides, sample[None, :], output[:, None], position[None, :]),
                (output[:, None] < bias_size) & ((sample < batch) & (position < length))[None, :],
                0.0,
            )
        tl.store(dbias + split * pitch + output, tl.sum(grads, 1), output < bias_size)

    # Values past the last set bit take no part.
    total = tl.load(offsets + 2 * tl.cast(taps, INDEX) * tl.cdiv(inputs, 64) * outputs)
    for first in range(total + tile * 512, size, tl.num_programs(0).to(INDEX) * 512):
        spare = first + tl.arange(0, 512).to(total.dtype)
        tl.store(dvalues + spare, 0.0, spare < size)


def weight_grad(
    x: Tensor, bits: Tensor, dy: Tensor, dvalues: Tensor, dbias: Tensor, reach: Reach, precision: str
) -> None:
    """Fill `dvalues`, and `dbias` unless it is empty."""
    (batch, outputs, length), (taps, blocks, _) = dy.shape, bits.shape
    size, bias_size = dvalues.numel(), dbias.numel()
    tile = tiles.choose(x.device, "weight_grad", precision, batch * length)
    programs = ceil_div(outputs, tile.rows) * (taps * blocks * 64 // tile.columns + bool(bias_size))
    splits = tile.splits(x.device, programs, ceil_div(batch * length, tile.depth))
    targets, pitch = (dvalues, dbias), 0
    if splits > 1:
        parts = new_parts(x, splits, size + bias_size)
        targets, pitch = (parts, parts[0, size:]), parts.stride(0)
    start(
        weight_grad_kernel,
        (programs, splits),
        *(x, strides(x), *x.shape[1:]),
        *(dy, strides(dy), outputs, length, batch),
        *(targets[0], size, targets[bool(bias_size)], bias_size, pitch),
        *(*halves_and_offsets(bits), taps),
        *reach,
        **tile.constants(),
        BATCH_LAST=x.stride(0) == 1,
        PRECISION=precision,
        INDEX=index_type(x, dy, targets[0], bits),
    )
    if splits > 1:
        add_parts(parts, dvalues, dbias)
