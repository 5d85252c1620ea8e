"""Between a task's packed values and the dense weight that holds them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.masks import Layout
from maskedrl.masks.layout import blocked_mask
from maskedrl.ops.backend import REFERENCE, launch, select
from maskedrl.ops.library import kernel


def expand(values: Tensor, bits: Tensor, layout: Layout, base: Tensor | None = None) -> Tensor:
    """The dense weight with `values` where `bits` are set and zeros elsewhere, plus `base` if given."""
    backend = select("expand", values.device)
    if backend == REFERENCE:
        return expand_reference(values, bits, layout, base)
    if backend == "cpu" and values.element_size() < 4:
        return expand(values.float(), bits, layout, None if base is None else base.float()).to(values.dtype)
    return _Expand.apply(values, bits, base, layout, backend)


def expand_reference(values: Tensor, bits: Tensor, layout: Layout, base: Tensor | None = None) -> Tensor:
    # A lookup by rank has static shapes and needs no host sync, unlike masked_scatter's gradient.
    owned = blocked_mask(bits)
    rank = owned.flatten().cumsum(0) * owned.flatten()
    dense = layout.from_blocks(F.pad(values, (1, 0)).index_select(0, rank).view(owned.shape))
    return dense if base is None else base + dense


def pack(dense: Tensor, mask: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """`masks.pack_values` and `masks.pack_bits` by the C++ kernels, differentiably."""
    bits = torch.empty(layout.taps, layout.blocks, layout.outputs, dtype=torch.int64, device="cpu")
    owned = launch("cpu", "pack_bits", layout.by_output(mask).contiguous(), bits)
    return _Gather.apply(dense, bits, owned, layout, "cpu"), bits


@kernel("expand", "Tensor values, Tensor bits, Tensor? base, int[] shape, bool transposed")
def _expand(
    values: Tensor, bits: Tensor, base: Tensor | None, shape: list[int], transposed: bool
) -> tuple[Tensor]:
    return (values.new_empty(shape),)


@kernel("gather", "Tensor dense, Tensor bits, SymInt size, bool transposed")
def _gather(dense: Tensor, bits: Tensor, size: int, transposed: bool) -> tuple[Tensor]:
    return (dense.new_empty(size),)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, bits: Tensor, base: Tensor | None, layout: Layout, backend: str
    ) -> Tensor:
        ctx.save_for_backward(bits)
        ctx.arguments = values.shape[0], layout, backend
        base = None if base is None else base.to(values.dtype).contiguous()
        return _expand(backend, values.contiguous(), bits, base, list(layout.shape), layout.transposed)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dvalues = _Gather.apply(grad, *ctx.saved_tensors, *ctx.arguments) if ctx.needs_input_grad[0] else None
        return dvalues, None, grad if ctx.needs_input_grad[2] else None, None, None


class _Gather(torch.autograd.Function):
    """The adjoint of `_Expand`: the owned entries of a dense weight, then zeros up to `size`."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, bits: Tensor, size: int, layout: Layout, backend: str) -> Tensor:
        ctx.save_for_backward(bits)
        ctx.layout = layout
        return _gather(backend, dense.contiguous(), bits, size, layout.transposed)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (bits,) = ctx.saved_tensors
        return expand(grad, bits, ctx.layout), None, None, None, None
