"""Between a task's packed values and the dense weight that holds them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.masks import BLOCK, Layout
from maskedrl.masks.layout import blocked_mask, pack_bits, pack_values
from maskedrl.ops.backend import REFERENCE, launch, select
from maskedrl.ops.library import kernel, lacks_memory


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
    dense = layout.from_blocks(F.pad(values, (1, 0)).index_select(0, _ranks(bits)).view(*bits.shape, BLOCK))
    return dense if base is None else base + dense


def _gather_reference(dense: Tensor, bits: Tensor, size: int, layout: Layout) -> Tensor:
    entries = layout.to_blocks(dense).reshape(-1)
    return entries.new_zeros(size + 1).index_add(0, _ranks(bits), entries)[1:]


def _ranks(bits: Tensor) -> Tensor:
    """For each bit, its value's place counted from 1, or 0 if it is not set."""
    owned = blocked_mask(bits).flatten()
    return owned.cumsum(0) * owned


def pack(dense: Tensor, mask: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """`masks.pack_values` and `masks.pack_bits`, differentiably, and on the CPU with no temporaries."""
    if not dense.is_cpu or dense.dtype != torch.float32 or select("expand", dense.device) != "cpu":
        return pack_values(dense, mask, layout), pack_bits(mask, layout)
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
        (bits,), (size, layout, backend) = ctx.saved_tensors, ctx.arguments
        dvalues = None
        if ctx.needs_input_grad[0] and lacks_memory(grad):
            dvalues = _gather_reference(grad, bits, size, layout)
        elif ctx.needs_input_grad[0]:
            dvalues = _Gather.apply(grad, bits, size, layout, backend)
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
        spread = expand_reference if lacks_memory(grad) else expand
        return spread(grad, bits, ctx.layout), None, None, None, None
