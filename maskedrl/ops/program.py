"""A network of packed convolutions and norms as one operator on the CPU.

Layer by layer, Python and autograd cost as much as a small network's arithmetic. A program makes one call
for the forward pass and one for the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.ops.backend import kernels, launch, select
from maskedrl.ops.conv1d import packed_conv1d
from maskedrl.ops.conv_spec import ConvSpec
from maskedrl.ops.group_norm_mish import group_norm_mish
from maskedrl.ops.library import autocast_dtype, empty_activation, is_traced, needs_reference, reference_grads

NONE = -1

# From the activations so far, the shifts and the tensors not yet taken, to a step's result.
Reference = Callable[[list[Tensor], Tensor, Iterator[Any]], Tensor]


class Node(NamedTuple):
    """An activation (B, channels, length) of a program. Number 0 is the input."""

    number: int
    channels: int
    length: int


class Shift(NamedTuple):
    """The channels of a program's second input, `shifts`, that begin at `first`."""

    first: int


class Program:
    """Steps on an `input` (B, channels, length). All must lead to the last, which is a convolution.

    It holds no tensors: each call is given those of all steps, in order, and the shifts (B, S, 1).
    """

    def __init__(self, channels: int, length: int, batch_last: bool = False) -> None:
        self.input, self.batch_last = Node(0, channels, length), batch_last
        self.results: list[Node] = []
        self.steps: list[tuple[Any, ...]] = []  # as csrc/bindings/program.h reads them
        self._references: list[Reference] = []

    def conv(self, x: Node, spec: ConvSpec) -> Node:
        """`packed_conv1d` without groups. Its tensors are the values, the bits and the bias."""
        length = spec.output_length(x.length)
        return self._add(
            (x.number, length, spec.stride, spec.padding[0], spec.dilation, spec.layout.transposed),
            lambda done, _, rest: packed_conv1d(done[x.number], next(rest), next(rest), next(rest), spec),
            spec.layout.outputs,
            length,
        )

    def norm(self, x: Node, groups: int, eps: float, addend: Node | Shift | None = None) -> Node:
        """`group_norm_mish`. Its tensors are the weight and the bias."""
        residual = addend.number if isinstance(addend, Node) else NONE
        shift = addend.first if isinstance(addend, Shift) else NONE

        def reference(done: list[Tensor], shifts: Tensor, rest: Iterator[Tensor]) -> Tensor:
            added = None if residual == NONE else done[residual]
            added = added if shift == NONE else shifts.narrow(1, shift, x.channels)
            return group_norm_mish(done[x.number], groups, next(rest), next(rest), eps, added)

        return self._add((x.number, residual, shift, groups, eps), reference, x.channels, x.length)

    def join(self, first: Node, second: Node) -> Node:
        """The channels of one, and then of the other."""
        return self._add(
            (first.number, second.number),
            lambda done, *_: torch.cat([done[first.number], done[second.number]], 1),
            first.channels + second.channels,
            first.length,
        )

    def mish(self, x: Node, gate: Shift | None = None) -> Node:
        """Mish, or zero for the batch entries whose one channel `gate` is zero."""

        def reference(done: list[Tensor], shifts: Tensor, _: Iterator[Tensor]) -> Tensor:
            y = F.mish(done[x.number])
            return y if gate is None else y.where(shifts.narrow(1, gate.first, 1) != 0, 0)

        return self._add((x.number, (NONE if gate is None else gate.first,)), reference, x.channels, x.length)

    def take(self, shift: Shift, channels: int) -> Node:
        """Channels of the shifts, as an activation of length 1."""
        return self._add(
            ((shift.first, channels),),
            lambda _, shifts, __: shifts.narrow(1, shift.first, channels),
            channels,
            1,
        )

    def _add(self, step: tuple[Any, ...], reference: Reference, channels: int, length: int) -> Node:
        self.steps.append(step)
        self._references.append(reference)
        self.results.append(Node(len(self.steps), channels, length))
        return self.results[-1]

    def __call__(self, x: Tensor, shifts: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """The last step's result. `can_run` must hold, and the tensors be contiguous."""
        x, shifts = x.resolve_neg(), shifts.resolve_neg()
        if torch.is_grad_enabled():
            return _Program.apply(self, x, shifts, *tensors)
        return self._forward(x, shifts, tensors)

    def bind(self, tensors: Sequence[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        """For many calls of one shape, without gradients. Masks are indexed once, so they must not change."""
        memo = kernels("cpu").Memo()
        return lambda x, shifts: self._forward(x.resolve_neg(), shifts.resolve_neg(), tensors, memo=memo)

    def reference(self, x: Tensor, shifts: Tensor, *tensors: Tensor) -> Tensor:
        """The same, one operator at a time."""
        done, rest = [x], iter(tensors)
        for step in self._references:
            done.append(step(done, shifts, rest))
        return done[-1]

    def _forward(
        self,
        x: Tensor,
        shifts: Tensor,
        tensors: Sequence[Tensor],
        saved: Tensor | None = None,
        memo: object = None,
    ) -> Tensor:
        y = empty_activation(x, self.results[-1].channels, self.results[-1].length, self.batch_last)
        launch("cpu", "program_forward", self.steps, tensors, x, shifts, saved, y, memo)
        return y


def can_run(x: Tensor, shifts: Tensor) -> bool:
    """Whether a program takes these inputs, and nothing is watching that would want to see its operators."""
    return (
        not is_traced()
        and x.is_cpu
        and x.dtype == shifts.dtype == torch.float32
        and type(x) is type(shifts) is Tensor
        and x.numel() > 0
        and autocast_dtype(x) is None
        and select("conv1d", x.device) == "cpu"
    )


class _Program(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, x: Tensor, shifts: Tensor, *tensors: Tensor) -> Tensor:
        saved = x.new_empty(x.shape[0] * sum(node.channels * node.length for node in program.results[:-1]))
        ctx.program = program
        ctx.save_for_backward(saved, x, shifts, *tensors)
        return program._forward(x, shifts, tensors, saved)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, x, shifts, *tensors = ctx.saved_tensors
        program, needed = ctx.program, ctx.needs_input_grad[1:]
        if needs_reference(dy):
            return None, *reference_grads(program.reference, dy, (x, shifts, *tensors), needed)
        dx = torch.zeros_like(x) if needed[0] else None
        dshifts = torch.zeros_like(shifts) if needed[1] else None
        grads = [torch.empty_like(tensor) if tensor.is_floating_point() else None for tensor in tensors]
        arguments = program.steps, tensors, x, shifts, saved, dy.resolve_neg(), dx, dshifts, grads
        launch("cpu", "program_backward", *arguments)
        return None, dx, dshifts, *grads
