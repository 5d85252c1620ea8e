"""y = mish(group_norm(x) * weight + bias) + addend, in one pass; and Mish alone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.ops.backend import REFERENCE, select
from maskedrl.ops.library import empty_activation, is_batch_last, kernel, needs_reference, reference_grads


def group_norm_mish(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5, addend: Tensor | None = None
) -> Tensor:
    """For x (B, C, L); `addend` is a shift (B, C, 1) or a residual (B, C, L).

    The C++ kernel runs along the batch, so it serves only an `x` that lies in memory as
    [channel][position][batch].
    """
    backend = select("group_norm_mish", x.device)
    if addend is not None and addend.shape != x.shape and addend.shape != (*x.shape[:2], 1):
        addend = addend.expand(x.shape)
    addend = None if addend is None else addend.resolve_neg()
    if (
        backend == REFERENCE
        or x.dtype == torch.float64
        or not x.numel()
        or (backend == "cpu" and not is_batch_last(x))
    ):
        return group_norm_mish_reference(x, groups, weight, bias, eps, addend)
    if backend == "cpu" and (
        x.dtype != torch.float32 or (addend is not None and addend.dtype != torch.float32)
    ):
        addend = None if addend is None else addend.float()
        return group_norm_mish(x.float(), groups, weight.float(), bias.float(), eps, addend).to(x.dtype)
    weight, bias = weight.contiguous(), bias.contiguous()
    if not torch.is_grad_enabled():
        return _forward(backend, x, weight, bias, addend, groups, eps)[0]
    return _GroupNormMish.apply(x, weight, bias, addend, groups, eps, backend)


def mish(x: Tensor) -> Tensor:
    """`F.mish` of a matrix (B, C). The C++ kernel serves one that lies in memory as [channel][batch]."""
    if x.dtype == torch.float32 and x.t().is_contiguous() and select("group_norm_mish", x.device) == "cpu":
        return _Mish.apply(x.resolve_neg())
    return F.mish(x)


def group_norm_mish_reference(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5, addend: Tensor | None = None
) -> Tensor:
    y = F.mish(F.group_norm(x, groups, weight, bias, eps))
    return y if addend is None else y + addend


@kernel(
    "group_norm_mish_forward", "Tensor x, Tensor weight, Tensor bias, Tensor? addend, int groups, float eps"
)
def _forward(x: Tensor, *_: Any) -> tuple[Tensor]:
    return (torch.empty_like(x),)


# The mean and variance are computed again, which costs less than allocating and saving them.
@kernel(
    "group_norm_mish_backward",
    "Tensor x, Tensor weight, Tensor bias, Tensor dy, int groups, float eps, bool shift",
)
def _backward(
    x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor, groups: int, eps: float, shift: bool
) -> tuple[Tensor, ...]:
    dshift = empty_activation(x, x.shape[1] if shift else 0, 1, is_batch_last(x))
    return torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias), dshift


@kernel("mish", "Tensor x, Tensor? dy")
def _mish(x: Tensor, dy: Tensor | None) -> tuple[Tensor]:
    return (torch.empty_like(x),)


class _Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _mish("cpu", x.t(), None)[0].t()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | None:
        (x,) = ctx.saved_tensors
        if needs_reference(dy):
            return reference_grads(F.mish, dy, [x], [True])[0]
        return _mish("cpu", x.t(), dy.resolve_neg().t().contiguous())[0].t()


class _GroupNormMish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        addend: Tensor | None,
        groups: int,
        eps: float,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.arguments = groups, eps, addend is not None and addend.shape != x.shape, backend
        return _forward(backend, x, weight, bias, addend, groups, eps)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        groups, eps, shift, backend = ctx.arguments
        grads: Sequence[Tensor | None]
        if needs_reference(dy):
            grads = reference_grads(
                lambda x, weight, bias: group_norm_mish_reference(
                    x.to(weight.dtype), groups, weight, bias, eps
                ),
                dy,
                (x, weight, bias),
                ctx.needs_input_grad[:3],
            )
            dshift = dy.sum(2, keepdim=True)
        else:
            *grads, dshift = _backward(backend, x, weight, bias, dy.resolve_neg(), groups, eps, shift)
        daddend = (dshift if shift else dy) if ctx.needs_input_grad[3] else None
        return *grads, daddend, None, None, None
