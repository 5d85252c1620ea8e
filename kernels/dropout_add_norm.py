"""Dropout, a residual and LayerNorm, both ways. A program owns all channels of a few (token, sample) rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from maskedrl.kernels.columns import address
from maskedrl.kernels.device import ceil_div, index_type, jit, start, strides
from maskedrl.kernels.splits import add_parts, new_parts

_ENTRIES = 1024  # a tile, or more if one row has more: eight for each thread of four warps


@triton.jit
def _own(
    rows: tl.tensor,
    channels: tl.tensor,
    batch: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The token, channel and sample of each entry of this program's tile, and whether it exists."""
    row = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, CHANNELS).to(INDEX)[None, :]
    return row // batch, channel, row % batch, (row < rows) & (channel < channels)


@triton.jit
def _factors(index: tl.tensor, seed: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The generator of maskedrl/ops/dropout.py: 0 where dropped, else the factor that keeps the mean."""
    first, second = tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)
    bits = (index.to(tl.uint32) ^ first) * 0x7FEB352D
    bits = ((bits ^ bits >> 16) + second) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return tl.where((bits >> 8).to(tl.int32) < threshold, 0.0, 16777216.0 / (16777216 - threshold))


@triton.jit
def _normalise(
    tile: tl.tensor, inside: tl.tensor, channels: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised rows, and 1 / deviation."""
    centred = tl.where(inside, tile - tl.sum(tile, 1, keep_dims=True) / channels, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / channels + eps)
    return tl.where(inside, centred * scale, 0.0), scale


@jit("x", "x_strides", "residual", "residual_strides", "stream", "y", "y_strides", "channels")
def add_norm_forward_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    residual: tl.tensor,
    residual_strides: tl.tuple,
    stream: tl.tensor,
    y: tl.tensor,
    y_strides: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    batch: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    token, channel, sample, inside = _own(rows, channels, batch, ROWS, CHANNELS, INDEX)
    tile = tl.load(x + address(x_strides, token, channel, sample), inside, 0.0).to(tl.float32)
    if seed is not None:
        tile *= _factors((token * channels + channel) * batch + sample, seed, threshold)
    if residual is not None:
        tile += tl.load(residual + address(residual_strides, token, channel, sample), inside, 0.0).to(
            tl.float32
        )
    at = address(y_strides, token, channel, sample)
    tl.store(stream + at, tile, inside)
    normal, _scale = _normalise(tile, inside, channels, eps)
    gamma = tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    tl.store(y + at, normal * gamma + tl.load(bias + channel, channel < channels, 0.0).to(tl.float32), inside)


@jit(
    "stream",
    "dx",
    "dresidual",
    "stream_strides",
    "dstream",
    "dstream_strides",
    "dy",
    "dy_strides",
    "channels",
)
def add_norm_backward_kernel(
    stream: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    stream_strides: tl.tuple,
    dstream: tl.tensor,
    dstream_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    parts: tl.tensor,
    pitch: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    batch: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """For n normalised and g = dy weight:  dresidual = dstream + (g - mean(g) - n mean(g n)) / deviation."""
    token, channel, sample, inside = _own(rows, channels, batch, ROWS, CHANNELS, INDEX)
    at = address(stream_strides, token, channel, sample)
    normal, scale = _normalise(tl.load(stream + at, inside, 0.0).to(tl.float32), inside, channels, eps)
    grad = tl.load(dy + address(dy_strides, token, channel, sample), inside, 0.0).to(tl.float32)
    parts += tl.program_id(0).to(INDEX) * pitch
    tl.store(parts + channel, tl.sum(grad * normal, 0, keep_dims=True), channel < channels)
    tl.store(parts + channels + channel, tl.sum(grad, 0, keep_dims=True), channel < channels)
    grad *= tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    level, tilt = tl.sum(grad, 1, keep_dims=True), tl.sum(grad * normal, 1, keep_dims=True)
    grad = (grad - (level + normal * tilt) / channels) * scale
    if dstream is not None:
        grad += tl.load(dstream + address(dstream_strides, token, channel, sample), inside, 0.0).to(
            tl.float32
        )
    tl.store(dresidual + at, grad, inside)
    if seed is not None:
        tl.store(
            dx + at, grad * _factors((token * channels + channel) * batch + sample, seed, threshold), inside
        )


def _plan(x: Tensor, *others: Tensor | None) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The number of programs, and the sizes and constants that end both kernels' arguments."""
    length, channels, batch = x.shape
    padded = 1 << (channels - 1).bit_length()
    rows = max(1, _ENTRIES // padded)
    index = index_type(x, *(other for other in others if other is not None))
    constants = {"ROWS": rows, "CHANNELS": padded, "INDEX": index, "num_warps": min(16, rows * padded // 256)}
    return ceil_div(length * batch, rows), (length * batch, channels, batch), constants


def _with_strides(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    return x, None if x is None else strides(x)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    seed: Tensor | None,
    threshold: int,
    stream: Tensor,
    y: Tensor,
) -> None:
    programs, sizes, constants = _plan(x, residual)
    tensors = *_with_strides(x), *_with_strides(residual), stream, *_with_strides(y), weight, bias
    start(
        add_norm_forward_kernel,
        (programs,),
        *tensors,
        eps,
        seed if threshold else None,
        threshold,
        *sizes,
        **constants,
    )


def backward(
    stream: Tensor,
    weight: Tensor,
    dstream: Tensor | None,
    dy: Tensor,
    eps: float,
    seed: Tensor | None,
    threshold: int,
    *outputs: Tensor,
) -> None:
    dx, dresidual, dweight, dbias = outputs
    programs, sizes, constants = _plan(stream, dstream, dy)
    parts = new_parts(stream, programs, 2 * stream.shape[1])
    alike = stream, dx if threshold else None, dresidual, strides(stream)
    tensors = *alike, *_with_strides(dstream), *_with_strides(dy), parts, parts.stride(0), weight
    start(
        add_norm_backward_kernel,
        (programs,),
        *tensors,
        eps,
        seed if threshold else None,
        threshold,
        *sizes,
        **constants,
    )
    add_parts(parts, dweight, dbias)
