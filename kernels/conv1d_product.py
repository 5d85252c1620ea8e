"""The forward pass and the input gradient of a packed convolution: one product, by W or by its transpose."""

import triton.language as tl
from torch import Tensor

from maskedrl.kernels import tiles
from maskedrl.kernels.columns import Reach, address, dot, follow, live_taps, split_column
from maskedrl.kernels.device import ceil_div, index_type, jit, start, strides
from maskedrl.kernels.packed import halves_and_offsets, locate_tile
from maskedrl.kernels.splits import add_parts, new_parts


@jit("source", "source_strides", "target", "target_strides", "pitch", "batch")
def product_kernel(
    source: tl.tensor,
    source_strides: tl.tuple,
    depth: tl.tensor,
    source_length: tl.tensor,
    target: tl.tensor,
    target_strides: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    batch: tl.tensor,
    values: tl.tensor,
    size: tl.tensor,
    halves: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    bias_size: tl.tensor,
    scale: tl.tensor,
    step: tl.tensor,
    shift: tl.tensor,
    divisor: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    BATCH_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sums a tile of (target channels, columns) over its share of (tap, source channels)."""
    tile, split, splits = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX), tl.num_programs(1)
    first_row = tile % tl.cdiv(rows, ROWS) * ROWS
    row = first_row + tl.arange(0, ROWS)
    column = tile // tl.cdiv(rows, ROWS) * COLUMNS + tl.arange(0, COLUMNS)
    sample, position = split_column(column, batch, length, BATCH_LAST)
    inside = (sample < batch) & (position < length)
    scaled = position * scale + shift
    first_tap, end_tap = live_taps(tl.min(scaled), tl.max(scaled), step, divisor, source_length, taps)

    # One flat loop, so that the compiler can fetch bits and values some turns ahead.
    chunks = tl.cdiv(depth, DEPTH)
    turns = (end_tap - first_tap) * chunks
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(turns * split // splits, turns * (split + 1) // splits):
        tap = first_tap + turn // chunks
        first_channel = turn % chunks * DEPTH
        channel = first_channel + tl.arange(0, DEPTH).to(INDEX)
        if BACKWARD:
            index, owned = locate_tile(halves, offsets, size, tap, channel, first_row, depth, rows, ROWS)
            weight = tl.trans(tl.load(values + index, owned, 0.0))
        else:
            index, owned = locate_tile(halves, offsets, size, tap, row, first_channel, rows, depth, DEPTH)
            weight = tl.load(values + index, owned, 0.0)
        origin, exists = follow(scaled + tap * step, divisor, source_length)
        signal = tl.load(
            source + address(source_strides, sample[None, :], channel[:, None], origin[None, :]),
            (channel[:, None] < depth) & (inside & exists)[None, :],
            0.0,
        )
        sums = dot(weight.to(signal.dtype), signal, sums, PRECISION)

    sums += tl.load(bias + row, row < tl.where(split == 0, bias_size, 0), 0.0).to(tl.float32)[:, None]
    target += split * pitch + address(target_strides, sample[None, :], row[:, None], position[None, :])
    tl.store(target, sums, (row[:, None] < rows) & inside[None, :])


def product(
    source: Tensor,
    values: Tensor,
    bits: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reach: Reach,
    precision: str,
    backward: bool,
) -> None:
    """Fill `target`, which has no gaps, with W source + bias, or with W' source if `backward`."""
    (batch, rows, length), taps = target.shape, bits.shape[0]
    tile = tiles.choose(source.device, "input_grad" if backward else "forward", precision, batch * length)
    programs = ceil_div(rows, tile.rows) * ceil_div(batch * length, tile.columns)
    splits = tile.splits(source.device, programs, taps * ceil_div(source.shape[1], tile.depth))
    parts = new_parts(target, splits, target.numel()) if splits > 1 else target
    start(
        product_kernel,
        (programs, splits),
        *(source, strides(source), *source.shape[1:]),
        *(parts, strides(target), rows, length, parts.stride(0) if splits > 1 else 0, batch),
        *(values, values.numel(), *halves_and_offsets(bits), taps),
        *((values, 0) if bias is None else (bias, rows)),
        *reach,
        **tile.constants(),
        BACKWARD=backward,
        BATCH_LAST=source.stride(0) == 1,
        PRECISION=precision,
        INDEX=index_type(source, parts, bits),
    )
    if splits > 1:
        add_parts(parts, target)
