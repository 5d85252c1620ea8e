"""Masked layers and `masked_conv1d` against `mask * weight`: the output and all gradients.

Each function draws one case, or None if what it drew is impossible or too large.
"""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maskedrl
from benchmarks.sweep.cases import MOST_FLOATS, MOST_FLOP, Call, Case, size
from maskedrl import ops
from maskedrl.nn import MaskedConv1d, MaskedConv2d, MaskedConvTranspose1d, MaskedLinear

CONVOLUTIONS = {MaskedConv1d: F.conv1d, MaskedConvTranspose1d: F.conv_transpose1d, MaskedConv2d: F.conv2d}


class TimesMask(nn.Module):
    def __init__(self, operator: Callable[..., Tensor], stock: nn.Module, mask: Tensor) -> None:
        super().__init__()
        self.operator, self.weight, self.bias, self.mask = operator, stock.weight, stock.bias, mask.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.operator(x, self.mask * self.weight, self.bias)


def passes(forward: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor) -> Call:
    """Returns all but the weight's gradient, whose shape differs from side to side."""

    def run() -> tuple[Tensor, ...]:
        y = forward(x)
        return y.detach(), *torch.autograd.grad(y, (x, bias, weight), dy)[:2]

    return run


def against_times_mask(
    layer: Any, operator: Callable[..., Tensor], shape: tuple[int, ...], flop: float, label: str
) -> Case | None:
    stock, owners = maskedrl.export(layer), maskedrl.assemble(layer)[1]
    if not owners:  # with fewer inputs than tasks, it is the stock layer with a whole weight for each
        return None
    baseline = TimesMask(operator, stock, owners["weight"] == 0)
    x = torch.randn(shape, requires_grad=True)
    dy = torch.randn_like(stock(x))
    return Case(
        f"{label} on {shape}, {layer.num_tasks} tasks, {flop / 1e6:.3g} MFLOP",
        passes(layer, x, dy, layer.task0_weight, layer.task0_bias),
        lambda wrap: passes(wrap(baseline), x, dy, stock.weight, stock.bias),
        allowance=partial(allowance, layer.num_tasks >= 3 and flop >= 1e7),
    )


def allowance(sparse_and_large: bool, seconds: dict[str, float]) -> float:
    return seconds["eager"] / 1.5 if sparse_and_large else seconds["eager"] + 20e-6


def linear(rng: Random) -> Case | None:
    inputs, outputs, batch = size(rng, 1, 4096), size(rng, 1, 4096), size(rng, 1, 1024)
    shape = (batch, inputs) if rng.random() < 0.5 else (batch, size(rng, 1, 4096), inputs)
    rows = math.prod(shape[:-1])
    flop = 6 * rows * inputs * outputs
    if flop > MOST_FLOP or max(rows * inputs, rows * outputs, inputs * outputs) > MOST_FLOATS:
        return None
    layer = MaskedLinear(inputs, outputs, num_tasks=size(rng, 2, 50))
    return against_times_mask(layer, F.linear, shape, flop, f"{inputs}>{outputs}")


def draw_convolution(
    rng: Random, cls: Any, grouped: bool
) -> tuple[Any, dict[str, int], tuple[int, ...], float, str] | None:
    """A layer, its geometry, an input's shape, the dense work and a label."""
    dims, groups = 2 if cls is MaskedConv2d else 1, size(rng, 2, 256) if grouped else 1
    inputs, outputs = (groups * size(rng, 1, 1024 // groups) for _ in range(2))
    kernel, stride, dilation = size(rng, 1, 9), rng.choice([1, 1, 1, 2, 3, 4]), rng.choice([1, 1, 1, 2, 3, 8])
    reach = dilation * (kernel - 1) + 1
    padding = rng.choice([0, reach // 2])
    batch, lengths = size(rng, 1, 1024), [size(rng, 1, 4096 if dims == 1 else 64) for _ in range(dims)]
    if cls is MaskedConvTranspose1d:
        short = lengths
        results = [(length - 1) * stride + reach - 2 * padding for length in lengths]
    else:
        short = results = [(length + 2 * padding - reach) // stride + 1 for length in lengths]
    weights = inputs // groups * outputs * kernel**dims
    flop = 6 * batch * math.prod(short) * weights
    floats = weights, batch * inputs * math.prod(lengths), batch * outputs * math.prod(results)
    if min(results) < 1 or flop > MOST_FLOP or max(floats) > MOST_FLOATS:
        return None
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layer = cls(inputs, outputs, kernel, **geometry, num_tasks=size(rng, 2, 50))
    label = f"{inputs}>{outputs} k{kernel} " + " ".join(f"{key[0]}{value}" for key, value in geometry.items())
    return layer, geometry, (batch, inputs, *lengths), flop, label


def convolution(cls: Any, rng: Random, grouped: bool = False) -> Case | None:
    if (drawn := draw_convolution(rng, cls, grouped)) is None:
        return None
    layer, geometry, *rest = drawn
    return against_times_mask(layer, partial(CONVOLUTIONS[cls], **geometry), *rest)


def expanding(rng: Random) -> Case | None:
    """The layers that expand their weight and call PyTorch: MaskedConv2d, and grouped ones."""
    cls = rng.choice(list(CONVOLUTIONS))
    if case := convolution(cls, rng, grouped=cls is not MaskedConv2d or rng.random() < 0.25):
        case.label, case.allowance = f"{cls.__name__} {case.label}", None
    return case


def masked_conv1d(rng: Random) -> Case | None:
    if (drawn := draw_convolution(rng, MaskedConv1d, grouped=rng.random() < 0.2)) is None:
        return None
    layer, geometry, shape, flop, label = drawn
    stock = maskedrl.export(layer)
    weight, bias = stock.weight, stock.bias
    nn.init.normal_(weight)
    mask, x = torch.rand_like(weight) < 1 / layer.num_tasks, torch.randn(shape, requires_grad=True)
    factor, dy = mask.float(), torch.randn_like(stock(x))

    def plain(x: Tensor) -> Tensor:
        return F.conv1d(x, factor * weight, bias, **geometry)

    return Case(
        f"{label} on {shape}, density 1/{layer.num_tasks}, {flop / 1e6:.3g} MFLOP",
        passes(lambda x: ops.masked_conv1d(x, weight, mask, bias, **geometry), x, dy, weight, bias),
        lambda wrap: passes(wrap(plain), x, dy, weight, bias),
    )
