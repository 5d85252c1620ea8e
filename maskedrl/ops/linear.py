"""A dense layer on (L, C, B), with an optional ReLU in the same pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.ops.backend import REFERENCE
from maskedrl.ops.library import kernel, needs_reference, reference_grads
from maskedrl.ops.tokens import backend_for, in_order


def linear(x: Tensor, weight: Tensor, bias: Tensor, relu: bool = False) -> Tensor:
    """weight @ x + bias, or its positive part: (L, C, B), (O, C) and (O,) to (L, O, B)."""
    if x.dim() != 3 or bias.dim() != 1 or weight.shape != (bias.shape[0], x.shape[1]):
        raise UserError(
            f"expected x (L, C, B), a weight (O, C) and a bias (O,); got {tuple(x.shape)}, "
            f"{tuple(weight.shape)} and {tuple(bias.shape)}"
        )
    backend = backend_for("linear", x, weight, bias)
    if backend == REFERENCE or not weight.numel():
        return linear_reference(x, weight, bias, relu)
    tensors = in_order(x), in_order(weight), in_order(bias)
    if not torch.is_grad_enabled():
        return _forward(backend, *tensors, relu)[0]
    return _Linear.apply(*tensors, relu, backend)


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor, relu: bool = False) -> Tensor:
    y = F.linear(x.mT, weight, bias)
    return (y.relu() if relu else y).mT


@kernel("linear_forward", "Tensor x, Tensor weight, Tensor bias, bool relu")
def _forward(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor]:
    return (x.new_empty(x.shape[0], weight.shape[0], x.shape[2]),)


@kernel("linear_backward", "Tensor x, Tensor weight, Tensor dy, Tensor? rectified, bool[] needed")
def _backward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shapes = x.shape, weight.shape, weight.shape[:1]
    return tuple(
        x.new_empty(shape[0] * need, *shape[1:]) for shape, need in zip(shapes, rest[-1], strict=True)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, relu: bool, backend: str) -> Tensor:
        (y,) = _forward(backend, x, weight, bias, relu)
        ctx.save_for_backward(x, weight, bias, y if relu else None)
        ctx.backend = backend
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, rectified = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        if needs_reference(dy):
            reference = partial(linear_reference, relu=rectified is not None)
            return *reference_grads(reference, dy, (x, weight, bias), needed), None, None
        grads = _backward(ctx.backend, x, weight, in_order(dy), rectified, needed)
        return *(grad if need else None for grad, need in zip(grads, needed, strict=True)), None, None
