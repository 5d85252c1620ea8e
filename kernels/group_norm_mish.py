"""GroupNorm, Mish and an addend, both ways. A program owns one group of a few samples.

It walks the group in tiles of (samples, channels, positions); in the paper's U-Net a group is one tile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from maskedrl.kernels.columns import address
from maskedrl.kernels.device import ceil_div, index_type, jit, start, strides
from maskedrl.kernels.splits import add_parts, new_parts


@triton.jit
def _mish(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """z tanh(softplus(z)) and its derivative, from one exponential."""
    capped = tl.where(z > 20.0, 20.0, z)  # beyond which tanh(softplus(z)) is 1 in fp32
    e = tl.exp(capped)
    n = e * (e + 2.0)
    scale = 1.0 / (n + 2.0)
    return z * (n * scale), n * scale + 4.0 * capped * (e * scale) * ((e + 1.0) * scale)


@triton.jit
def _own(
    groups: tl.tensor, width: tl.tensor, SAMPLES: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's samples, and its range of channels."""
    program = tl.program_id(0).to(INDEX)
    first = program % groups * width
    return program // groups * SAMPLES + tl.arange(0, SAMPLES)[:, None, None], first, first + width


@triton.jit
def _load(
    x: tl.tensor,
    strides: tl.tuple,
    sample: tl.tensor,
    channel: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    return tl.load(x + address(strides, sample, channel, position), inside, 0.0).to(tl.float32)


@triton.jit
def _per_channel(vector: tl.tensor, channel: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(vector + channel, channel < end, 0.0).to(tl.float32)


@triton.jit
def _per_sample(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _moments(
    x: tl.tensor,
    strides: tl.tuple,
    sample: tl.tensor,
    batch: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Mean and 1 / deviation. Tiles are centred before merging, so a large mean cancels nothing."""
    mean, squares = tl.zeros(sample.shape, tl.float32), tl.zeros(sample.shape, tl.float32)
    count = 0.0
    for first in range(begin, end, CHANNELS):
        channel = first + tl.arange(0, CHANNELS).to(sample.dtype)[None, :, None]
        for left in range(0, length, POSITIONS):
            position = left + tl.arange(0, POSITIONS).to(sample.dtype)[None, None, :]
            inside = (sample < batch) & (channel < end) & (position < length)
            tile = _load(x, strides, sample, channel, position, inside)
            added = (tl.minimum(end - first, CHANNELS) * tl.minimum(length - left, POSITIONS)).to(tl.float32)
            centre = _per_sample(tile) / added
            centred = tl.where(inside, tile - centre, 0.0)
            gap, share = centre - mean, added / (count + added)
            squares += _per_sample(centred * centred) + gap * (gap * (count * share))
            mean += gap * share
            count += added
    return mean, tl.rsqrt(squares / count + eps)


@jit("x", "x_strides", "addend", "addend_strides", "y", "y_strides", "batch")
def forward_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    addend: tl.tensor,
    addend_strides: tl.tuple,
    addend_channels: tl.tensor,
    y: tl.tensor,
    y_strides: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    sample, begin, end = _own(groups, width, SAMPLES, INDEX)
    mean, scale = _moments(x, x_strides, sample, batch, begin, end, length, eps, CHANNELS, POSITIONS)
    for first in range(begin, end, CHANNELS):
        channel = first + tl.arange(0, CHANNELS).to(INDEX)[None, :, None]
        gamma, beta = _per_channel(weight, channel, end), _per_channel(bias, channel, end)
        for left in range(0, length, POSITIONS):
            position = left + tl.arange(0, POSITIONS).to(INDEX)[None, None, :]
            inside = (sample < batch) & (channel < end) & (position < length)
            normal = (_load(x, x_strides, sample, channel, position, inside) - mean) * scale
            result, _slope = _mish(normal * gamma + beta)
            result += _load(
                addend, addend_strides, sample, channel, position, inside & (channel < addend_channels)
            )
            tl.store(y + address(y_strides, sample, channel, position), result, inside)


@jit("x", "x_strides", "dy", "dy_strides", "dx", "dx_strides", "dshift", "dshift_strides", "batch")
def backward_kernel(
    x: tl.tensor,
    x_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    dx: tl.tensor,
    dx_strides: tl.tuple,
    dshift: tl.tensor,
    dshift_strides: tl.tuple,
    dshift_channels: tl.tensor,
    parts: tl.tensor,
    pitch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """With n the normalised x and g = dy mish' weight:  dx = (g - mean(g) - n mean(g n)) / deviation."""
    sample, begin, end = _own(groups, width, SAMPLES, INDEX)
    mean, scale = _moments(x, x_strides, sample, batch, begin, end, length, eps, CHANNELS, POSITIONS)
    parts += tl.program_id(0).to(INDEX) // groups * pitch
    level, tilt = tl.zeros(sample.shape, tl.float32), tl.zeros(sample.shape, tl.float32)
    for first in range(begin, end, CHANNELS):
        channel = first + tl.arange(0, CHANNELS).to(INDEX)[None, :, None]
        gamma, beta = _per_channel(weight, channel, end), _per_channel(bias, channel, end)
        dgamma = tl.zeros((SAMPLES, CHANNELS, 1), tl.float32)
        dbeta, shifted = tl.zeros_like(dgamma), tl.zeros_like(dgamma)
        for left in range(0, length, POSITIONS):
            position = left + tl.arange(0, POSITIONS).to(INDEX)[None, None, :]
            inside = (sample < batch) & (channel < end) & (position < length)
            normal = tl.where(
                inside, (_load(x, x_strides, sample, channel, position, inside) - mean) * scale, 0.0
            )
            grad = _load(dy, dy_strides, sample, channel, position, inside)
            _value, slope = _mish(normal * gamma + beta)
            dgamma += tl.sum(grad * slope * normal, 2, keep_dims=True)
            dbeta += tl.sum(grad * slope, 2, keep_dims=True)
            shifted += tl.sum(grad, 2, keep_dims=True)
        level += tl.sum(dbeta * gamma, 1, keep_dims=True)
        tilt += tl.sum(dgamma * gamma, 1, keep_dims=True)
        tl.store(parts + channel, tl.sum(dgamma, 0, keep_dims=True), channel < end)
        tl.store(parts + groups * width + channel, tl.sum(dbeta, 0, keep_dims=True), channel < end)
        wanted = (sample < batch) & (channel < end) & (channel < dshift_channels)
        tl.store(dshift + address(dshift_strides, sample, channel, 0), shifted, wanted)

    count = tl.cast(width, tl.float32) * length
    for first in range(begin, end, CHANNELS):
        channel = first + tl.arange(0, CHANNELS).to(INDEX)[None, :, None]
        gamma, beta = _per_channel(weight, channel, end), _per_channel(bias, channel, end)
        for left in range(0, length, POSITIONS):
            position = left + tl.arange(0, POSITIONS).to(INDEX)[None, None, :]
            inside = (sample < batch) & (channel < end) & (position < length)
            normal = (_load(x, x_strides, sample, channel, position, inside) - mean) * scale
            _value, slope = _mish(normal * gamma + beta)
            grad = _load(dy, dy_strides, sample, channel, position, inside) * slope * gamma
            result = (grad - (level + normal * tilt) / count) * scale
            tl.store(dx + address(dx_strides, sample, channel, position), result, inside)


def _plan(x: Tensor, groups: int, *others: Tensor) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The programs a group, and the sizes and constants that end both kernels' arguments."""
    batch, channels, length = x.shape
    width = channels // groups
    samples = 4 if x.stride(0) == 1 and batch >= 4 else 1  # one 16-byte load
    entries = 256 if width * length <= 512 else 1024 // samples
    positions = min(1 << (length - 1).bit_length(), entries)
    constants = {"SAMPLES": samples, "CHANNELS": entries // positions, "POSITIONS": positions}
    return (
        ceil_div(batch, samples),
        (batch, groups, width, length),
        constants | {"INDEX": index_type(x, *others)},
    )


def _optional(tensor: Tensor | None, x: Tensor) -> tuple[Tensor, tuple[int, ...], int]:
    """An absent tensor is passed as `x` with no channels, which spares a compilation."""
    if tensor is None or not tensor.numel():
        return x, strides(x), 0
    return tensor, strides(tensor), tensor.shape[1]


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor | None, groups: int, eps: float, y: Tensor
) -> None:
    optional = _optional(addend, x)
    programs, sizes, constants = _plan(x, groups, optional[0])
    tensors = x, strides(x), *optional, y, strides(y), weight, bias
    start(forward_kernel, (programs * groups,), *tensors, eps, *sizes, **constants)


def backward(
    x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor, groups: int, eps: float, *outputs: Tensor
) -> None:
    dx, dweight, dbias, dshift = outputs
    programs, sizes, constants = _plan(x, groups, dy)
    parts = new_parts(x, programs, 2 * x.shape[1])
    tensors = x, strides(x), dy, strides(dy), dx, strides(dx), *_optional(dshift, x), parts, parts.stride(0)
    start(backward_kernel, (programs * groups,), *tensors, weight, bias, eps, *sizes, **constants)
    add_parts(parts, dweight, dbias)
