"""The Triton back end: each function takes its operator's arguments, and then the outputs to fill.

Shapes are checked here, since the kernels trust them. An empty output is not wanted.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.kernels import dropout_add_norm, group_norm_mish
from maskedrl.kernels.columns import Reach, precision
from maskedrl.kernels.conv1d_product import product
from maskedrl.kernels.conv1d_weight_grad import weight_grad
from maskedrl.kernels.device import ceil_div
from maskedrl.kernels.expand import move


def conv1d_forward(
    x: Tensor,
    values: Tensor,
    bits: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    transposed: bool,
    linear: bool,
    length: int,
    batch_last: bool,
    y: Tensor,
) -> None:
    x, y = torch.atleast_3d(x, y)
    _check_packed(values, bits, (bits.shape[0], y.shape[1], x.shape[1]), x)
    bias = None if bias is None else _checked("bias", bias, (y.shape[1],), x)
    reach = Reach.of(stride, padding, dilation, transposed)
    product(x, values.contiguous(), bits, bias, y, reach, precision(x, linear), backward=False)


def conv1d_backward(
    x: Tensor,
    values: Tensor,
    bits: Tensor,
    dy: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    transposed: bool,
    linear: bool,
    needed: Sequence[bool],
    dx: Tensor,
    dvalues: Tensor,
    dbias: Tensor,
) -> None:
    x, dy, dx = torch.atleast_3d(x, dy, dx)
    mode = precision(x, linear)
    if dx.numel():
        reach = Reach.of(stride, padding, dilation, not transposed)
        product(dy, values.contiguous(), bits, None, dx, reach, mode, backward=True)
    if dvalues.numel():
        weight_grad(x, bits, dy, dvalues, dbias, Reach.of(stride, padding, dilation, transposed), mode)
    elif dbias.numel():
        dbias.copy_(dy.sum((0, 2), dtype=torch.float32))


def expand(
    values: Tensor, bits: Tensor, base: Tensor | None, shape: Sequence[int], transposed: bool, dense: Tensor
) -> None:
    _check_packed(values, bits, (math.prod(shape[2:]), shape[transposed], shape[not transposed]), dense)
    base = None if base is None else _checked("base", base, tuple(shape), dense)
    move(dense, base, values, bits, transposed, gather=False)


def gather(dense: Tensor, bits: Tensor, size: int, transposed: bool, values: Tensor) -> None:
    move(dense, None, values.zero_(), bits, transposed, gather=True)


def group_norm_mish_forward(
    x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor | None, groups: int, eps: float, y: Tensor
) -> None:
    if x.dim() != 3 or groups < 1 or x.shape[1] % groups:
        raise UserError(f"expected (batch, channels, length) in {groups} equal groups, got {tuple(x.shape)}")
    weight, bias = _checked("weight", weight, (x.shape[1],), x), _checked("bias", bias, (x.shape[1],), x)
    if addend is not None and addend.device != x.device:
        raise UserError(f"expected addend on {x.device}, got it on {addend.device}")
    group_norm_mish.forward(x, weight, bias, addend, groups, eps, y)


def group_norm_mish_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dy: Tensor,
    groups: int,
    eps: float,
    shift: bool,
    *outputs: Tensor,
) -> None:
    group_norm_mish.backward(x, weight.contiguous(), bias.contiguous(), dy, groups, eps, *outputs)


def dropout_add_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    seed: Tensor | None,
    *rest: Any,
) -> None:
    weight, bias = _checked("weight", weight, (x.shape[1],), x), _checked("bias", bias, (x.shape[1],), x)
    if residual is not None and residual.device != x.device:
        raise UserError(f"expected residual on {x.device}, got it on {residual.device}")
    seed = None if seed is None else _checked("seed", seed, (2,), x)
    dropout_add_norm.forward(x, residual, weight, bias, eps, seed, *rest)


dropout_add_norm_backward = dropout_add_norm.backward


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if tensor.shape != shape or tensor.device != like.device:
        raise UserError(
            f"expected {name} of shape {shape} on {like.device}, got {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def _check_packed(values: Tensor, bits: Tensor, sizes: tuple[int, int, int], like: Tensor) -> None:
    taps, outputs, inputs = sizes
    if bits.dtype != torch.int64 or values.dim() != 1:
        raise UserError(f"expected int64 bits and flat values, got {bits.dtype} and {tuple(values.shape)}")
    _checked("bits", bits, (taps, ceil_div(inputs, 64), outputs), like)
