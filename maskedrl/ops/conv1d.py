"""Conv1d, ConvTranspose1d and Linear on packed weights: y = conv(x, expand(values, bits)) + bias."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.masks import Layout
from maskedrl.ops.backend import REFERENCE, select
from maskedrl.ops.conv_spec import ConvSpec, Size
from maskedrl.ops.expand import expand, pack
from maskedrl.ops.library import (
    autocast_dtype,
    empty_activation,
    is_batch_last,
    is_traced,
    kernel,
    needs_reference,
    reference_grads,
)
from maskedrl.ops.route import packed_wins, packing_wins

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def masked_conv1d(
    x: Tensor,
    weight: Tensor,
    mask: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv1d` with only the entries of `weight` (O, C / groups, T) where the bool `mask` is set.

    The others may hold anything, NaN included, and get a zero gradient. The weight is packed anew on each
    call; `maskedrl.nn.MaskedConv1d` keeps it packed.
    """
    if mask.dtype != torch.bool or mask.shape != weight.shape or weight.dim() != 3:
        raise UserError(
            f"expected a 3-d weight and a bool mask of its shape, got {tuple(weight.shape)} "
            f"and a {mask.dtype} mask of {tuple(mask.shape)}"
        )
    spec = ConvSpec.of(Layout(weight.shape), stride, padding, dilation, groups)
    # The packed length depends on the mask's contents, which neither a GPU nor a tracer can wait for.
    packs = weight.is_cpu and not is_traced() and select("conv1d", weight.device) == "cpu"
    if packs and weight.dtype == torch.float32 and groups == 1 and packing_wins(x, spec.layout):
        return packed_conv1d(x, *pack(weight, mask, spec.layout), bias, spec)
    return conv1d_reference(x, torch.where(mask, weight, 0), bias, spec)


def packed_conv1d(
    x: Tensor, values: Tensor, bits: Tensor, bias: Tensor | None, spec: ConvSpec, batch_last: bool = False
) -> Tensor:
    """(B, C, L) to (B, O, L'), or the same without B.

    With `batch_last`, the result may lie in memory as [channel][position][batch], the kernels' own order.
    """
    if x.dim() == 2:
        return packed_conv1d(x.unsqueeze(0), values, bits, bias, spec).squeeze(0)
    y = _packed(x, values, bits, bias, spec, batch_last) if x.dim() == 3 else None
    return conv1d_reference(x, expand(values, bits, spec.layout), bias, spec) if y is None else y


def packed_linear(
    x: Tensor, values: Tensor, bits: Tensor, bias: Tensor | None, spec: ConvSpec, batch_last: bool = False
) -> Tensor:
    """(..., C) to (..., O): a convolution with one tap on sequences of length 1."""
    if x.layout is torch.strided and not x.is_nested and x.dim() and x.numel():
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if (y := _packed(rows, values, bits, bias, spec, batch_last)) is not None:
            return y if rows is x else y.view(*x.shape[:-1], spec.layout.outputs)
    weight = expand(values, bits, spec.layout)
    return F.linear(x, weight.t() if spec.layout.transposed else weight, bias)


def conv1d_reference(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    left, right = spec.padding
    if spec.layout.transposed:
        return F.conv_transpose1d(
            x, weight, bias, spec.stride, left, spec.output_padding, spec.groups, spec.dilation
        )
    x = F.pad(x, (0, right - left)) if right != left else x
    return F.conv1d(x, weight, bias, spec.stride, left, spec.dilation, spec.groups)


def _packed(
    x: Tensor, values: Tensor, bits: Tensor, bias: Tensor | None, spec: ConvSpec, batch_last: bool
) -> Tensor | None:
    """For x (B, C, L), or a linear layer's (B, C).

    None for what the kernels do not take. PyTorch then either handles it or words the error.
    """
    device, dtype, shape, layout = x.device, x.dtype, x.shape, spec.layout
    batch, length = shape[0], shape[2] if len(shape) == 3 else 1
    backend, cast, outputs = select("conv1d", device), autocast_dtype(x), spec.output_length(length)
    if (
        backend == REFERENCE
        or spec.groups != 1
        or spec.output_padding >= max(spec.stride, spec.dilation)
        or shape[1] != layout.inputs
        or min(batch, length, outputs, layout.numel) < 1
        or dtype not in _DTYPES
        or values.dtype not in (_DTYPES if cast else (dtype,))
        or values.device != device
        or not packed_wins(backend, batch * length, values.numel(), layout)
    ):
        return None
    values, bias = values.contiguous(), None if bias is None else bias.contiguous()
    run = _PackedConv1d.apply if torch.is_grad_enabled() else _convolve
    if backend == "cpu" and (cast or dtype is not torch.float32):  # the C++ kernels are fp32 only
        bias = None if bias is None else bias.float()
        return run(x.float(), values.float(), bias, bits, spec, outputs, batch_last, backend).to(
            cast or dtype
        )
    return run(x.to(cast) if cast else x, values, bias, bits, spec, outputs, batch_last, backend)


# `linear` tells the GPU kernels which of torch's two TF32 flags applies.
_GEOMETRY = "int stride, int padding, int dilation, bool transposed, bool linear"


def _geometry(spec: ConvSpec) -> tuple[int, int, int, bool, bool]:
    return spec.stride, spec.padding[0], spec.dilation, spec.layout.transposed, len(spec.layout.shape) == 2


@kernel(
    "conv1d_forward",
    f"Tensor x, Tensor values, Tensor bits, Tensor? bias, {_GEOMETRY}, SymInt length, bool last",
)
def _forward(x: Tensor, values: Tensor, bits: Tensor, *rest: Any) -> tuple[Tensor]:
    return (_empty(x, bits.shape[2], *rest[-2:]),)


@kernel("conv1d_backward", f"Tensor x, Tensor values, Tensor bits, Tensor dy, {_GEOMETRY}, bool[] needed")
def _backward(
    x: Tensor, values: Tensor, bits: Tensor, dy: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    (need_dx, need_dvalues, need_dbias), shape = rest[-1], x.shape
    last = is_batch_last(x) if len(shape) == 3 else x.stride(0) == 1
    return (
        _empty(x, shape[1] if need_dx else 0, shape[-1], last),
        values.new_empty(values.numel() if need_dvalues else 0),
        values.new_empty(dy.shape[1] if need_dbias else 0),
    )


def _empty(x: Tensor, channels: int, length: int, batch_last: bool) -> Tensor:
    """An activation with x's batch and number of dimensions."""
    if x.dim() == 3:
        return empty_activation(x, channels, length, batch_last)
    batch = x.shape[0]
    return x.new_empty_strided((batch, channels), (1, batch) if batch_last else (channels, 1))


def _convolve(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    bits: Tensor,
    spec: ConvSpec,
    length: int,
    last: bool,
    backend: str,
) -> Tensor:
    return _forward(backend, x.resolve_neg(), values, bits, bias, *_geometry(spec), length, last)[0]


def _plain_conv1d(bits: Tensor, spec: ConvSpec, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    weight = torch.atleast_3d(expand(values, bits, spec.layout)).to(x.dtype)
    y = conv1d_reference(torch.atleast_3d(x), weight, None if bias is None else bias.to(x.dtype), spec)
    return y if x.dim() == 3 else y.squeeze(2)


class _PackedConv1d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        bits: Tensor,
        spec: ConvSpec,
        length: int,
        last: bool,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(x, values, bias, bits)
        ctx.spec, ctx.backend = spec, backend
        return _convolve(x, values, bias, bits, spec, length, last, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, values, bias, bits = ctx.saved_tensors
        needed = [*ctx.needs_input_grad[:3]]
        if needs_reference(dy):
            grads = reference_grads(partial(_plain_conv1d, bits, ctx.spec), dy, (x, values, bias), needed)
        else:
            x, dy = x.resolve_neg(), dy.resolve_neg()  # the parts of a conjugate are negated only by a flag
            grads = [*_backward(ctx.backend, x, values, bits, dy, *_geometry(ctx.spec), needed)]
            if not all(needed):
                grads = [grad if need else None for grad, need in zip(grads, needed, strict=True)]
        return *grads, None, None, None, None, None
