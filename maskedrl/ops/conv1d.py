"""Conv1d, ConvTranspose1d and Linear on packed weights: y = conv(x, expand(values, bits)) + bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.masks import Layout, pack_bits, pack_values
from maskedrl.ops.backend import REFERENCE, select
from maskedrl.ops.expand import expand
from maskedrl.ops.library import autocast_dtype, differentiable_grads, empty_activation, is_batch_last, kernel
from maskedrl.ops.route import packed_wins

Size = int | Sequence[int]


@dataclass(frozen=True)
class ConvSpec:
    """All that is fixed about a convolution. A transposed layout means ConvTranspose1d; padding is (left, right)."""

    layout: Layout
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    groups: int = 1
    output_padding: int = 0
    linear: bool = False

    @classmethod
    def of(
        cls,
        layout: Layout,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        output_padding: Size = 0,
    ) -> "ConvSpec":
        """From arguments in any form that nn.Conv1d takes."""
        stride, dilation = _single("stride", stride, 1), _single("dilation", dilation, 1)
        if not isinstance(padding, str):
            total = 2 * _single("padding", padding, 0)
        elif padding == "valid" or (padding == "same" and stride == 1):
            total = dilation * (layout.taps - 1) if padding == "same" else 0
        else:
            raise UserError(f"padding must be a number, 'valid', or 'same' at stride 1; got {padding!r}")
        sides = total // 2, total - total // 2
        return cls(layout, stride, sides, dilation, groups, _single("output_padding", output_padding, 0))

    def output_length(self, length: int) -> int:
        reach = self.dilation * (self.layout.taps - 1) + 1 - self.padding[0] - self.padding[1]
        if self.layout.transposed:
            return (length - 1) * self.stride + reach + self.output_padding
        return (length - reach) // self.stride + 1


def _single(name: str, size: Size, least: int) -> int:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    if len(sizes) != 1 or sizes[0] < least:
        raise UserError(f"{name} must be one integer of at least {least}, got {size}")
    return int(sizes[0])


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

    The others may hold anything, NaN included, and get a zero gradient. The weight is packed anew on each call;
    `maskedrl.nn.MaskedConv1d` keeps it packed.
    """
    if mask.dtype != torch.bool or mask.shape != weight.shape or weight.dim() != 3:
        raise UserError(
            f"expected a 3-d weight and a bool mask of its shape, got {tuple(weight.shape)} and a {mask.dtype} mask "
            f"of {tuple(mask.shape)}"
        )
    spec = ConvSpec.of(Layout(weight.shape), stride, padding, dilation, groups)
    if select("conv1d", x.device) == REFERENCE:
        return conv1d_reference(x, torch.where(mask, weight, 0), bias, spec)
    return packed_conv1d(x, pack_values(weight, mask, spec.layout), pack_bits(mask, spec.layout), bias, spec)


def packed_conv1d(
    x: Tensor, values: Tensor, bits: Tensor, bias: Tensor | None, spec: ConvSpec, batch_last: bool = False
) -> Tensor:
    """(B, C, L) to (B, O, L'), or the same without B.

    With `batch_last`, the result may lie in memory as [channel][position][batch], the order the kernels work in.
    """
    if x.dim() == 2:
        return packed_conv1d(x.unsqueeze(0), values, bits, bias, spec).squeeze(0)
    backend = _backend(x, values, spec) if x.dim() == 3 and spec.output_length(x.shape[2]) > 0 else REFERENCE
    if backend == REFERENCE:
        return conv1d_reference(x, expand(values, bits, spec.layout), bias, spec)
    return _run(x, values, bits, bias, spec, batch_last, backend)


def packed_linear(
    x: Tensor, values: Tensor, bits: Tensor, bias: Tensor | None, layout: Layout, batch_last: bool = False
) -> Tensor:
    """(..., C) to (..., O): a convolution with one tap on sequences of length 1."""
    spec = ConvSpec(Layout((layout.outputs, layout.inputs, 1)), linear=True)
    rows = x.reshape(-1, x.shape[-1], 1) if x.dim() and x.numel() else None
    if rows is None or (backend := _backend(rows, values, spec)) == REFERENCE:
        weight = expand(values, bits, layout)
        return F.linear(x, weight.t() if layout.transposed else weight, bias)
    return _run(rows, values, bits, bias, spec, batch_last, backend).view(*x.shape[:-1], layout.outputs)


def conv1d_reference(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    left, right = spec.padding
    if spec.layout.transposed:
        return F.conv_transpose1d(
            x, weight, bias, spec.stride, left, spec.output_padding, spec.groups, spec.dilation
        )
    x = F.pad(x, (0, right - left)) if right != left else x
    return F.conv1d(x, weight, bias, spec.stride, left, spec.dilation, spec.groups)


def _backend(x: Tensor, values: Tensor, spec: ConvSpec) -> str:
    """Arguments that the kernels do not take go to PyTorch, which either handles them or words the error."""
    backend = select("conv1d", x.device)
    fits = (
        spec.groups == 1
        and x.shape[1] == spec.layout.inputs
        and x.numel() > 0
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and (x.dtype == values.dtype or (autocast_dtype(x) is not None and values.dtype != torch.float64))
        and x.device == values.device
    )
    return (
        backend
        if fits and backend != REFERENCE and packed_wins(backend, x, values, spec.layout)
        else REFERENCE
    )


def _run(
    x: Tensor,
    values: Tensor,
    bits: Tensor,
    bias: Tensor | None,
    spec: ConvSpec,
    batch_last: bool,
    backend: str,
) -> Tensor:
    dtype = autocast_dtype(x) or x.dtype
    if dtype != torch.float32 and backend == "cpu":  # the C++ kernels are fp32 only
        bias = None if bias is None else bias.float()
        return _PackedConv1d.apply(x.float(), values.float(), bias, bits, spec, batch_last, backend).to(dtype)
    if dtype != x.dtype:
        x = x.to(dtype)
    if not torch.is_grad_enabled():
        return _convolve(x, values, bias, bits, spec, batch_last, backend)
    return _PackedConv1d.apply(x, values, bias, bits, spec, batch_last, backend)


_GEOMETRY = "int stride, int padding, int dilation, bool transposed"


@kernel(
    "conv1d_forward",
    f"Tensor x, Tensor values, Tensor bits, Tensor? bias, {_GEOMETRY}, SymInt length, bool last",
)
def _forward(x: Tensor, values: Tensor, bits: Tensor, *rest: Any) -> tuple[Tensor]:
    return (empty_activation(x, bits.shape[2], rest[-2], batch_last=rest[-1]),)


@kernel("conv1d_backward", f"Tensor x, Tensor values, Tensor bits, Tensor dy, {_GEOMETRY}, bool[] needed")
def _backward(
    x: Tensor, values: Tensor, bits: Tensor, dy: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    need_dx, need_dvalues, need_dbias = rest[-1]
    return (
        empty_activation(x, x.shape[1] if need_dx else 0, x.shape[2], is_batch_last(x)),
        values.new_empty(values.shape[0] if need_dvalues else 0),
        values.new_empty(dy.shape[1] if need_dbias else 0),
    )


def _geometry(spec: ConvSpec, backend: str) -> tuple[int, int, int, bool]:
    # A Linear has no dilation, which tells the GPU kernels to follow the TF32 flag for matrix products.
    dilation = 0 if spec.linear and backend == "triton" else spec.dilation
    return spec.stride, spec.padding[0], dilation, spec.layout.transposed


def _convolve(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    bits: Tensor,
    spec: ConvSpec,
    batch_last: bool,
    backend: str,
) -> Tensor:
    return _forward(
        backend, x, values, bits, bias, *_geometry(spec, backend), spec.output_length(x.shape[2]), batch_last
    )[0]


class _PackedConv1d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        bits: Tensor,
        spec: ConvSpec,
        batch_last: bool,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(x, values, bias, bits)
        ctx.spec, ctx.backend = spec, backend
        return _convolve(x, values, bias, bits, spec, batch_last, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, values, bias, bits = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        if torch.is_grad_enabled():
            weight = expand(values, bits, ctx.spec.layout).to(x.dtype)
            y = conv1d_reference(x, weight, None if bias is None else bias.to(x.dtype), ctx.spec)
            return *differentiable_grads(y, dy, (x, values, bias), needed), None, None, None, None
        grads = _backward(ctx.backend, x, values, bits, dy, *_geometry(ctx.spec, ctx.backend), needed)
        return (
            *(grad if need else None for grad, need in zip(grads, needed, strict=True)),
            None,
            None,
            None,
            None,
        )
