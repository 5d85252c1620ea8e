"""Runs a denoiser's layers as one `Program`, whenever nobody could tell the difference.

A network is written once, with `convolve`, `normalise`, `activate`, `join` and `take`. Given tensors, these
call its layers. Given a `Symbol`, they add a step to a program.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import _has_any_global_hook

from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d, MaskedLinear
from maskedrl.nn.host import Registry, TaskModule, host_class
from maskedrl.ops.group_norm_mish import group_norm_mish, mish
from maskedrl.ops.program import Node, Program, Shift
from maskedrl.ops.route import packed_wins

Run = Callable[[Any, Iterator[Any]], Any]

# Kept apart from the networks, so that a copy of one is recorded afresh.
_RECORDINGS: "WeakKeyDictionary[nn.Module, Recording]" = WeakKeyDictionary()
_BOUND: ContextVar[dict[object, Callable[[Tensor, Tensor], Tensor]] | None] = ContextVar(
    "bound", default=None
)

_CONVS = MaskedConv1d, MaskedConvTranspose1d, MaskedLinear
_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Symbol(NamedTuple):
    """Stands for an activation while a network is being recorded."""

    node: Node
    recording: "Recording"


class _UnpackedError(Exception):
    """A layer does not compute on packed weights, so no program can hold it."""


def convolve(layer: nn.Module, x: Any) -> Any:
    """`layer(x)`. To a program, a linear layer is a convolution at length 1."""
    return x.recording.conv(layer, x) if isinstance(x, Symbol) else layer(x)


def normalise(norm: nn.GroupNorm, x: Any, addend: Any = None) -> Any:
    """mish(norm(x)) + addend."""
    if isinstance(x, Symbol):
        return x.recording.norm(norm, x, addend)
    return group_norm_mish(x, norm.num_groups, norm.weight, norm.bias, norm.eps, addend)


def activate(x: Any, gate: Any = None) -> Any:
    """mish(x) for x (B, C), and zero in the rows where `gate` (B, 1) is."""
    if isinstance(x, Symbol):
        return Symbol(x.recording.program.mish(x.node, gate), x.recording)
    y = mish(x.t().contiguous().t() if x.is_cpu else x)
    return y if gate is None else y.where(gate != 0, 0)


def take(x: Any, shift: Any, channels: int) -> Any:
    """One of the shifts, as an activation like `x`."""
    return Symbol(x.recording.program.take(shift, channels), x.recording) if isinstance(x, Symbol) else shift


def join(first: Any, second: Any) -> Any:
    """Along the channels, which keeps tensors batch-last."""
    if isinstance(first, Symbol):
        return Symbol(first.recording.program.join(first.node, second.node), first.recording)
    return torch.cat([first.movedim(0, -1), second.movedim(0, -1)]).movedim(-1, 0)


@contextmanager
def unchanging() -> Iterator[None]:
    """Promises that no module or mask is edited in this block, so that a network is looked over only once."""
    if is_compiling():  # which runs no program, and cannot follow a context variable
        yield
        return
    token = _BOUND.set({})
    try:
        yield
    finally:
        _BOUND.reset(token)


def run_recorded(net: nn.Module, run: Run, x: Tensor, shifts: Tensor, widths: list[int]) -> Tensor | None:
    """What `run` would give for `shifts` (B, S, 1) split into `widths`; None if it has to be called."""
    bound = None if torch.is_grad_enabled() else _BOUND.get()
    key = net, x.shape, Registry.changes
    if bound is not None and key in bound:
        return bound[key](x, shifts)
    recording = _RECORDINGS.get(net)
    if recording is None or not recording.is_current():
        recording = _RECORDINGS[net] = Recording(net, run, x.shape, widths)
    if (tensors := recording.tensors(x.shape[0])) is None:
        return None
    if bound is None:
        return recording.program(x, shifts, tensors)
    bound[key] = recording.program.bind(tensors)
    return bound[key](x, shifts)


class Recording:
    """What `run(x, shifts)` does with the modules of `net`, for `x` of this shape and shifts of `widths`.

    The layers' tensors are looked up anew on each call, so a recording outlives any change of task.
    """

    def __init__(self, net: nn.Module, run: Run, shape: torch.Size, widths: list[int]) -> None:
        self.program = Program(*shape[1:])
        self._modules = [*net.modules()][1:]
        self._hooks = [hooks for module in self._modules for hooks in _HOOKS(module)]
        self._children = [module._modules for module in (net, *self._modules)]
        self._convs: list[Any] = []
        self._norms: list[nn.GroupNorm] = []
        self._sources: list[tuple[Any, str]] = []  # of the program's tensors
        self._inputs: list[tuple[Any, int, int]] = []  # of each convolution: layout, length, values' place
        self._complete = False
        if self._is_plain():
            with suppress(_UnpackedError):
                run(Symbol(self.program.input, self), map(Shift, accumulate(widths, initial=0)))
                self._complete = True
        self._children_then, self._state_then = [*map(dict, self._children)], self._state()

    def is_current(self) -> bool:
        return self._children == self._children_then and self._state() == self._state_then

    def tensors(self, batch: int) -> list[Tensor] | None:
        """The program's tensors, or None if the layers have to run one by one."""
        if not self._complete or _has_any_global_hook():
            return None
        tensors = [layer._task_tensor(name) for layer, name in self._sources]
        # A program computes every gradient, which a partly frozen network does not need.
        training = torch.is_grad_enabled()
        for tensor in tensors:
            if tensor.dtype is not torch.int64 and not (
                tensor.dtype is torch.float32 and tensor.is_contiguous() and tensor.requires_grad >= training
            ):
                return None
        packed = all(
            packed_wins("cpu", batch * length, tensors[values].numel(), layout)
            for layout, length, values in self._inputs
        )
        return tensors if packed else None

    def conv(self, layer: Any, x: Symbol) -> Symbol:
        self._convs.append(layer)
        spec, padding = _settings(layer)
        if not spec or spec.groups != 1 or padding != "zeros" or spec.layout.inputs != x.node.channels:
            raise _UnpackedError
        self.program.batch_last = layer.batch_last  # the last layer's stands
        self._inputs.append((spec.layout, x.node.length, len(self._sources)))
        self._sources += [(layer, name) for name in ("weight", "weight_bits", "bias")]
        return Symbol(self.program.conv(x.node, spec), self)

    def norm(self, norm: nn.GroupNorm, x: Symbol, addend: Symbol | Shift | None) -> Symbol:
        self._norms.append(norm)
        self._sources += [(norm, name) for name in ("weight", "bias")]
        added = addend.node if isinstance(addend, Symbol) else addend
        return Symbol(self.program.norm(x.node, norm.num_groups, norm.eps, added), self)

    def _state(self) -> tuple[Any, ...]:
        return (
            any(self._hooks),
            any("forward" in vars(module) for module in self._modules),
            [*map(type, self._modules)],
            [*map(_settings, self._convs)],
            [(norm.num_groups, norm.eps) for norm in self._norms],
        )

    def _is_plain(self) -> bool:
        """Whether the modules are as they were built: ours, and neither hooked nor patched."""
        hooked, patched, *_ = self._state()
        return not hooked and not patched and all(map(_is_known, self._modules))


def _settings(layer: Any) -> tuple[Any, str]:
    return layer._spec, vars(layer).get("padding_mode", "zeros")


def _is_known(module: nn.Module) -> bool:
    kind = type(module)
    if kind in (*_CONVS, host_class(nn.GroupNorm)):
        return isinstance(module, TaskModule) and module._task_slots.keys() == {"weight", "bias"}
    return kind is nn.ModuleList or kind.__module__.startswith("maskedrl.models.")
