"""stream = residual + dropout(x) and y = layer_norm(stream), in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.ops.backend import REFERENCE
from maskedrl.ops.dropout import NO_DROPOUT, Dropout
from maskedrl.ops.library import kernel, needs_reference, reference_grads
from maskedrl.ops.tokens import backend_for, in_order


def dropout_add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    dropout: Dropout = NO_DROPOUT,
) -> tuple[Tensor, Tensor]:
    """The new residual stream, and the same normalised over its channels. Activations are (L, C, B)."""
    if (
        x.dim() != 3
        or not weight.shape == bias.shape == x.shape[1:2]
        or (residual is not None and residual.shape != x.shape)
    ):
        shapes = [None if tensor is None else tuple(tensor.shape) for tensor in (x, residual, weight, bias)]
        raise UserError(f"expected x and a residual (L, C, B), and a weight and a bias (C,); got {shapes}")
    backend = backend_for("dropout_add_norm", x, residual, weight, bias)
    if backend == REFERENCE:
        stream = dropout(x) if residual is None else residual + dropout(x)
        return stream, _layer_norm(stream, weight, bias, eps)
    tensors = _readable(backend, x), _readable(backend, residual), in_order(weight), in_order(bias)
    options = eps, in_order(dropout.seed), dropout.threshold
    if not torch.is_grad_enabled():
        stream, y = _forward(backend, *tensors, *options)
        return stream, y
    return _DropoutAddNorm.apply(*tensors, *options, backend)


def _layer_norm(stream: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(stream.mT, weight.shape, weight, bias, eps).mT


def _readable(backend: str, x: Tensor | None) -> Tensor | None:
    return x.resolve_neg() if backend == "triton" and x is not None else in_order(x)


_OPTIONS = "float eps, Tensor? seed, int threshold"


@kernel("dropout_add_norm_forward", f"Tensor x, Tensor? residual, Tensor weight, Tensor bias, {_OPTIONS}")
def _forward(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=dtype)


# The mean, the variance and the mask are computed again, which costs less than saving them.
@kernel("dropout_add_norm_backward", f"Tensor stream, Tensor weight, Tensor? dstream, Tensor dy, {_OPTIONS}")
def _backward(stream: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dx = torch.empty_like(stream) if rest[-1] else stream.new_empty(0, 0, 0)
    return dx, torch.empty_like(stream), torch.empty_like(weight), torch.empty_like(weight)


class _DropoutAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        seed: Tensor | None,
        threshold: int,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        stream, y = _forward(backend, x, residual, weight, bias, eps, seed, threshold)
        ctx.save_for_backward(stream, weight, bias, seed)
        ctx.set_materialize_grads(False)
        ctx.arguments = eps, threshold, backend
        return stream, y

    @staticmethod
    def backward(ctx: Any, dstream: Tensor | None, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        stream, weight, bias, seed = ctx.saved_tensors
        eps, threshold, backend = ctx.arguments
        dy = torch.zeros_like(stream) if dy is None else dy
        if any(needs_reference(grad) for grad in (dstream, dy) if grad is not None):
            total, dweight, dbias = reference_grads(
                lambda stream, weight, bias: _layer_norm(stream.to(weight.dtype), weight, bias, eps),
                dy,
                (stream, weight, bias),
                (True, *ctx.needs_input_grad[2:4]),
            )
            assert total is not None
            total = total if dstream is None else total + dstream
            dx = Dropout(seed, threshold)(total)
        else:
            grads = _readable(backend, dstream), _readable(backend, dy)
            dx, total, dweight, dbias = _backward(backend, stream, weight, *grads, eps, seed, threshold)
        dresidual = total if ctx.needs_input_grad[1] else None
        return dx if threshold else total, dresidual, dweight, dbias, None, None, None, None
