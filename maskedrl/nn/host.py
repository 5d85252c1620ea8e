"""A module that holds some of its tensors once per task, and shows the active task's under the usual names.

For a tensor `weight` the module registers

    task0_weight, task1_weight, ...   each task's whole copy, or its packed values
    task0_weight_bits, ...            each task's mask, if packed
    base_weight                       frozen weights that every task's values are added to, if any
    initial_weight                    what a new task starts from: the tensor or, if packed, its RMS

They sit on the module itself, because children would be called by containers such as nn.Sequential.
"""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch._C import _current_graph_task_id
from torch.compiler import is_dynamo_compiling

from maskedrl.errors import UserError
from maskedrl.masks import Layout
from maskedrl.nn.weight import DenseWeight
from maskedrl.ops import expand


@dataclass(eq=False)
class Slot:
    """How one tensor is held: packed if it has a `layout`, else whole. Tied tensors share a slot."""

    layout: Layout | None = None
    groups: int = 1
    live_taps: tuple[int, ...] | None = None
    pretrained: bool = False
    read_earlier: bool = False
    # Counts the changes of masks and of the number of tasks, for those who keep something that depends on
    # them.
    revision: int = 0
    # The newest task and its tensor, for the other modules of a tie to pick up.
    newest: tuple[int, Tensor] | None = field(default=None, repr=False)


class TaskModule(nn.Module):
    """Mixed in before a module's own class."""

    num_tasks: int
    _stock: ClassVar[type[nn.Module]]
    _slots: dict[str, Slot] = {}  # noqa: RUF012 (replaced on adoption, never changed in place)
    _task: int
    _prefix: str
    # Compiled code reads these aliases, since it would compile again for each `_prefix`. Eager code looks the
    # tensors up, so that torch.func.functional_call can stand in for them.
    _bound: dict[str, Any]
    _earlier: dict[str, list[tuple[Tensor, int]]]
    # The thread that last changed the task, and how many autograd nodes it had made by then.
    _switched: tuple[int, int] | None = None

    def __getattr__(self, name: str) -> Any:
        slot = self._slots.get(name)
        if slot is None:
            return super().__getattr__(name)
        if slot.layout is None:
            return self._active(name)
        dense = self._dense(name)
        if is_dynamo_compiling() or _is_stock_forward(sys._getframe(1)):
            return dense
        return DenseWeight.of(dense, self._active(name), self._active(f"{name}_bits"), slot.layout)

    def __setattr__(self, name: str, value: Any) -> None:
        slot = self._slots.get(name)
        if slot is None:
            super().__setattr__(name, value)
        elif slot.layout is None:
            super().__setattr__(self._prefix + name, value)
            self._bound[name] = value
        elif not (isinstance(value, DenseWeight) and value.packed is self._active(name)):
            raise UserError(
                f"{type(self).__name__}.{name} is masked and cannot be replaced; write into it with "
                f"`{name}.data.copy_(...)`, or replace it before converting"
            )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self._slots:
            setattr(self, name, tensor)
        else:
            super().register_buffer(name, tensor, persistent)

    def _lookup(self, key: str) -> Any:
        parameter = self._parameters.get(key)
        return self._buffers[key] if parameter is None else parameter

    def _active(self, name: str) -> Any:
        if is_dynamo_compiling():
            return self._bound[name]
        tensor = self._lookup(self._prefix + name)
        if self._switched and _current_graph_task_id() != -1:
            _check_recomputation(*self._switched, tensor)
        return tensor

    def _dense(self, name: str) -> Tensor:
        """The active task's weight, of the stock shape."""
        slot = self._slots[name]
        if slot.layout is None:
            return self._active(name)
        if slot.read_earlier:
            if not is_dynamo_compiling() and self._earlier_changed(name):
                self._bind_earlier(name)
            base = self._bound[f"{name}_read"]
        else:
            base = self._lookup(f"base_{name}").detach() if slot.pretrained else None
        return expand(self._active(name), self._active(f"{name}_bits"), slot.layout, base)

    def _sum(self, name: str, tasks: range) -> Tensor:
        """The base, if any, plus the weights of `tasks`, with no gradient."""
        slot = self._slots[name]
        assert slot.layout is not None
        if slot.pretrained:
            total = self._lookup(f"base_{name}").detach()
        else:
            total = self._lookup(f"task0_{name}").new_zeros(slot.layout.shape)
        for task in tasks:
            values, bits = self._lookup(f"task{task}_{name}"), self._lookup(f"task{task}_{name}_bits")
            total = expand(values.detach(), bits, slot.layout, total)
        return total

    def _earlier_changed(self, name: str) -> bool:
        return any(
            self._lookup(f"task{task}_{name}") is not values or values._version != version
            for task, (values, version) in enumerate(self._earlier[name])
        )

    def _bind_earlier(self, name: str) -> None:
        earlier = [self._lookup(f"task{task}_{name}") for task in range(self._task)]
        self._earlier[name] = [(values, values._version) for values in earlier]
        self._bound[f"{name}_read"] = self._sum(name, range(self._task))

    def _bind(self) -> None:
        for name, slot in self._slots.items():
            for role in (name, f"{name}_bits") if slot.layout else (name,):
                self._bound[role] = self._lookup(self._prefix + role)
            if slot.read_earlier:
                self._bind_earlier(name)

    def _activate(self, task: int) -> None:
        if task != self._task:
            switched = threading.get_ident(), torch.autograd._get_sequence_nr()
            self.__dict__.update(_task=task, _prefix=f"task{task}_", _switched=switched)
        self._bind()
        for name in self._slots:
            for other in range(self.num_tasks):
                if other != task and (parameter := self._parameters.get(f"task{other}_{name}")) is not None:
                    parameter.grad = None

    def _register(self, key: str, tensor: Tensor | None, name: str) -> None:
        """Add `tensor` as a parameter or a buffer, saved if the stock tensor `name` is."""
        if isinstance(tensor, nn.Parameter):
            self._parameters[key] = tensor
        else:
            self._buffers[key] = tensor
            if name in self._non_persistent_buffers_set:
                self._non_persistent_buffers_set.add(key)

    def _grow(self) -> None:
        """Add a task that has the initial copy of each whole tensor and owns nothing of the packed ones."""
        task = self.num_tasks
        for name, slot in self._slots.items():
            last, initial = self._lookup(f"task{task - 1}_{name}"), self._lookup(f"initial_{name}")
            if slot.newest is None or slot.newest[0] != task:
                slot.newest = task, like(last, initial.new_empty(0) if slot.layout else initial.clone())
                slot.revision += 1
            self._register(f"task{task}_{name}", slot.newest[1], name)
            if slot.layout:
                bits = torch.zeros_like(self._lookup(f"task0_{name}_bits"))
                self._register(f"task{task}_{name}_bits", bits, name)
        self.num_tasks += 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._bind()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """Take on the saved number of tasks and sizes of masks, which `add_task` and `release` change."""
        while any(f"{prefix}task{self.num_tasks}_{name}" in state_dict for name in self._slots):
            self._grow()
        for name, slot in self._slots.items():
            for task in range(self.num_tasks if slot.layout else 0):
                values, key = self._lookup(f"task{task}_{name}"), f"{prefix}task{task}_{name}"
                if key in state_dict and state_dict[key].shape != values.shape:
                    resize(values, values.new_zeros(state_dict[key].numel()))
                    slot.revision += 1
        # With no version, as in a safetensors file, BatchNorm would add a key under its stock name.
        local_metadata = {"version": self._version, **local_metadata}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        self._bind()

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {**self.__getstate__(), "_switched": None}
        if "_generated" in vars(type(self)):
            return _new_host, (self._stock,), state
        return object.__new__, (type(self),), state

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"num_tasks={self.num_tasks}"]))


_OWN_ATTRIBUTES = ("num_tasks", "_slots", "_task", "_prefix", "_bound", "_earlier", "_switched")


def adopt(module: nn.Module, num_tasks: int, cls: type[TaskModule] | None = None) -> TaskModule:
    """Make `module` a TaskModule in place, so that its hooks and all references to it stay good."""
    if not isinstance(module, TaskModule):
        module.__class__ = cls or _host_class(type(module))
    assert isinstance(module, TaskModule)
    if "_slots" not in vars(module):
        vars(module).update(num_tasks=num_tasks, _slots={}, _task=0, _prefix="task0_", _bound={}, _earlier={})
    return module


def disown(host: TaskModule, tensors: dict[str, Tensor]) -> None:
    """Undo `adopt`, with `tensors` under the stock names."""
    for name in host._slots:
        roles = [f"task{task}_{name}{suffix}" for task in range(host.num_tasks) for suffix in ("", "_bits")]
        for key in (*roles, f"base_{name}", f"initial_{name}"):
            host._parameters.pop(key, None)
            host._buffers.pop(key, None)
            host._non_persistent_buffers_set.discard(key)
    for attribute in (*_OWN_ATTRIBUTES, "_spec", "batch_last"):
        vars(host).pop(attribute, None)
    host.__class__ = host._stock  # type: ignore[assignment]
    for name, tensor in tensors.items():
        setattr(host, name, tensor)


def like(template: Tensor, data: Tensor) -> Tensor:
    """`data` as a parameter, if `template` is one."""
    return nn.Parameter(data, template.requires_grad) if isinstance(template, nn.Parameter) else data


def resize(parameter: Tensor, data: Tensor) -> None:
    """Give `parameter` data of another length. It stays the same object, for ties and optimisers."""
    parameter.grad = None
    # A change of dtype makes autograd forget the old length, which a graph that is still alive would hold it
    # to.
    parameter.data = data.new_empty(0, dtype=torch.complex64)
    parameter.data = data


@cache
def _host_class(stock: type[nn.Module]) -> type[TaskModule]:
    # Libraries look classes up by name and module, so both stay.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (TaskModule, stock), {"_stock": stock, "_generated": True, **names})


def _new_host(stock: type[nn.Module]) -> TaskModule:
    return object.__new__(_host_class(stock))


def _is_stock_forward(frame: Any) -> bool:
    """PyTorch's layers only read weights, and a tensor subclass would cost Transformers their fast path."""
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__package__") == "torch.nn.modules"


def _check_recomputation(thread: int, nodes_at_switch: int, tensor: Tensor) -> None:
    """A read during backward is activation checkpointing, which must find the forward pass's task."""
    node = torch._C._current_autograd_node()
    # Each thread numbers its own nodes; an accelerator's backward pass runs on a thread of the engine's.
    comparable = thread == threading.get_ident() or not tensor.is_cpu
    if comparable and node is not None and node._sequence_nr() < nodes_at_switch:
        raise UserError(
            "set_task was called between a checkpointed forward pass and its backward pass, which would "
            "recompute with another task's weights; call backward() before set_task"
        )
