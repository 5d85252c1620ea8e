"""A module that holds some of its tensors once per task, and shows the active task's under the usual names.

For a tensor `weight` the module registers

    task0_weight, task1_weight, ...   each task's whole copy, or its packed values
    task0_weight_bits, ...            each task's mask, if packed
    task_base_weight                  frozen weights that every task's values are added to, if any
    task_initial_weight               what a new task starts from: the tensor or, if packed, its RMS
    task_trained_weight               the last task trained, if later tasks read earlier ones

They sit on the module itself, because children would be called by containers such as nn.Sequential.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, ClassVar, Self, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._C import _current_graph_task_id
from torch.compiler import is_dynamo_compiling

from maskedrl.errors import UserError
from maskedrl.masks import Layout
from maskedrl.nn.packings import can_load
from maskedrl.nn.switches import Switch, check_recomputation, record_switch
from maskedrl.nn.weight import DenseWeight, Source
from maskedrl.ops import expand


@dataclass(eq=False)
class Slot:
    """How one tensor is held: packed if it has a `layout`, else whole. Tied tensors share a slot."""

    layout: Layout | None = None
    groups: int = 1
    live_taps: tuple[int, ...] | None = None
    pretrained: bool = False
    read_earlier: bool = False
    # The fraction of the weights that a task added later gets by default.
    share: float = 0.0
    # Counts the changes of masks and of the number of tasks, for whatever depends on them.
    revision: int = 0
    # The newest task and its tensor, for the other modules of a tie to pick up.
    newest: tuple[int, Tensor | None] | None = field(default=None, repr=False)
    # By task, which values each `release` kept, for optimisers that take their first step afterwards.
    cuts: dict[int, list[Tensor]] = field(default_factory=dict, repr=False)
    # A mask and a dense weight whose product stands in for the packed values, within `ownership.unpacked`.
    unpacked: tuple[Tensor, Tensor] | None = field(default=None, repr=False)


class Registry:
    """Every live TaskModule, for hooks that are handed only parameters."""

    hosts: ClassVar["WeakValueDictionary[int, TaskModule]"] = WeakValueDictionary()
    # Stock parameters that conversion took out of their modules, and that something still holds.
    replaced: ClassVar["WeakValueDictionary[int, Tensor]"] = WeakValueDictionary()
    # Goes up whenever the answer to "whose parameter is this, and is it active?" may have changed.
    changes = 0
    # Goes up whenever a stock parameter may have become a TaskModule's.
    adoptions = 0

    @classmethod
    def live(cls) -> list["TaskModule"]:
        """The hosts that are built: a traceback, or another thread, may hold half of one."""
        found = (reference() for reference in cls.hosts.valuerefs())
        return [host for host in found if host is not None and "_task_slots" in vars(host)]


class Tensors(dict[str, Any]):
    """A module's parameters or buffers. Keeps `aliases` true when anything swaps an entry."""

    aliases: dict[str, Any]
    # The name in `aliases` of each of the active task's keys.
    roles: dict[str, str] = {}  # noqa: RUF012 (replaced, never changed in place)

    def __setitem__(self, key: str, tensor: Any) -> None:
        super().__setitem__(key, tensor)
        if key in self.roles:
            self.aliases[self.roles[key]] = tensor


class TaskModule(nn.Module):
    """Mixed in before a module's own class."""

    _task_attributes: ClassVar[tuple[str, ...]] = (
        "_task_count",
        "_task_slots",
        "_shared_frozen",
        "_shared_by_name",
        "_active_task",
        "_task_prefix",
        "_task_aliases",
        "_earlier_versions",
        "_task_switches",
        "_trains_jointly",
    )
    _task_count: int
    _stock_class: ClassVar[type[nn.Module]]
    _task_slots: dict[str, Slot] = {}  # noqa: RUF012 (replaced on adoption, never changed in place)
    # Parameters that all tasks share because they are frozen.
    _shared_frozen: tuple[str, ...] = ()
    # Tensors that the user chose to share, which a later conversion must not split.
    _shared_by_name: tuple[str, ...] = ()
    _active_task: int
    # Whether the other tasks may have gradients too.
    _trains_jointly = False
    _task_prefix: str
    # A forward pass reads these aliases of the active task's tensors. Looking one up by `_task_prefix` would
    # make torch.compile start again for each task.
    _task_aliases: dict[str, Any]
    _earlier_versions: dict[str, list[tuple[Tensor, int]]]
    _task_switches: tuple[Switch, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        host = object.__new__(cls)
        Registry.hosts[id(host)] = host
        return host

    def __getattr__(self, name: str) -> Any:
        slot = self._task_slots.get(name)
        if slot is None:
            return super().__getattr__(name)
        if slot.layout is None:
            return self._task_tensor(name)
        dense = self._task_weight(name)
        if is_dynamo_compiling() or _is_stock_forward(sys._getframe(1)):
            return dense
        return DenseWeight.of(
            dense, Source(dense, self._task_tensor(name), self._task_tensor(f"{name}_bits"), slot.layout)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        slot = self._task_slots.get(name)
        if slot is None:
            super().__setattr__(name, value)
        elif slot.layout is None:
            super().__setattr__(self._task_prefix + name, value)
        elif not (isinstance(value, DenseWeight) and value.source.values is self._task_tensor(name)):
            raise UserError(
                f"{type(self).__name__}.{name} is masked and cannot be replaced; write into it with "
                f"`{name}.data.copy_(...)`, or replace it before converting"
            )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self._task_slots:
            setattr(self, name, tensor)
        else:
            super().register_buffer(name, tensor, persistent)

    def _stored_tensor(self, key: str) -> Any:
        return self._parameters[key] if key in self._parameters else self._buffers[key]

    def _task_tensor(self, name: str) -> Any:
        tensor = self._task_aliases[name]
        if not is_dynamo_compiling() and self._task_switches and _current_graph_task_id() != -1:
            check_recomputation(self._task_switches, self._active_task, tensor)
        return tensor

    def _task_weight(self, name: str) -> Tensor:
        """The active task's weight, of the stock shape."""
        slot = self._task_slots[name]
        if slot.layout is None:
            return self._task_tensor(name)
        if slot.unpacked is not None:
            return torch.mul(*slot.unpacked)
        if slot.read_earlier:
            if not is_dynamo_compiling() and self._earlier_changed(name):
                self._bind_earlier(name)
            base = self._task_aliases[f"{name}_read"]
        else:
            base = self._stored_tensor(f"task_base_{name}").detach() if slot.pretrained else None
        return expand(self._task_tensor(name), self._task_tensor(f"{name}_bits"), slot.layout, base)

    def _sum_tasks(self, name: str, tasks: range) -> Tensor:
        """The base, if any, plus the weights of `tasks`, with no gradient."""
        slot = self._task_slots[name]
        assert slot.layout is not None
        if slot.pretrained:
            total = self._stored_tensor(f"task_base_{name}").detach()
        else:
            total = self._stored_tensor(f"task0_{name}").new_zeros(slot.layout.shape)
        for task in tasks:
            values, bits = (
                self._stored_tensor(f"task{task}_{name}"),
                self._stored_tensor(f"task{task}_{name}_bits"),
            )
            total = expand(values.detach(), bits, slot.layout, total)
        return total

    def _earlier_changed(self, name: str) -> bool:
        return any(
            self._stored_tensor(f"task{task}_{name}") is not values or values._version != version
            for task, (values, version) in enumerate(self._earlier_versions[name])
        )

    def _bind_earlier(self, name: str) -> None:
        earlier = [self._stored_tensor(f"task{task}_{name}") for task in range(self._active_task)]
        self._earlier_versions[name] = [(values, values._version) for values in earlier]
        self._task_aliases[f"{name}_read"] = self._sum_tasks(name, range(self._active_task))

    def _bind_task(self) -> None:
        Registry.changes += 1
        roles = {}
        for name, slot in self._task_slots.items():
            for role in (name, f"{name}_bits") if slot.layout else (name,):
                roles[self._task_prefix + role] = role
                self._task_aliases[role] = self._stored_tensor(self._task_prefix + role)
            if slot.read_earlier:
                self._bind_earlier(name)
        for tensors in (self._parameters, self._buffers):
            if isinstance(tensors, Tensors):
                tensors.aliases, tensors.roles = self._task_aliases, roles

    def _switch_task(self, task: int, jointly: bool) -> None:
        if task != self._active_task:
            switches = record_switch(self._task_switches, self._active_task)
            self.__dict__.update(_active_task=task, _task_prefix=f"task{task}_", _task_switches=switches)
        self.__dict__["_trains_jointly"] = jointly
        self._bind_task()
        for name in () if jointly else self._task_slots:
            for other in range(self._task_count):
                if other != task and (parameter := self._parameters.get(f"task{other}_{name}")) is not None:
                    parameter.grad = None

    def _register_stored(self, key: str, tensor: Tensor | None, name: str) -> None:
        """Add `tensor` as a parameter or a buffer, saved if the stock tensor `name` is."""
        if isinstance(tensor, nn.Parameter):
            self._parameters[key] = tensor
        else:
            self._buffers[key] = tensor
            if name in self._non_persistent_buffers_set:
                self._non_persistent_buffers_set.add(key)

    def _append_task(self) -> None:
        """Add a task that has the initial copy of each whole tensor and owns nothing of the packed ones."""
        task = self._task_count
        for name, slot in self._task_slots.items():
            last, initial = (
                self._stored_tensor(f"task{task - 1}_{name}"),
                self._stored_tensor(f"task_initial_{name}"),
            )
            if slot.newest is None or slot.newest[0] != task:
                slot.newest = task, like(last, initial.new_empty(0) if slot.layout else copy_of(initial))
                slot.revision += 1
            self._register_stored(f"task{task}_{name}", slot.newest[1], name)
            if isinstance(last, nn.Parameter):
                # An optimiser's saved state goes by order, which must not depend on when a task was added.
                keys = list(self._parameters)
                for key in keys[keys.index(f"task{task - 1}_{name}") + 1 : -1]:
                    self._parameters[key] = self._parameters.pop(key)
            if slot.layout:
                bits = torch.zeros_like(self._stored_tensor(f"task0_{name}_bits"))
                self._register_stored(f"task{task}_{name}_bits", bits, name)
        self._task_count += 1
        Registry.changes += 1

    def _keep_tasks(self, count: int) -> None:
        """Drop all tasks after the first `count`, none of which is active."""
        held = self._task_keys()
        self._task_count = count
        for key in set(held) - set(self._task_keys()):
            delattr(self, key)
        for slot in self._task_slots.values():
            slot.newest = None  # or the next task to be added would get a dropped one's tensor
        Registry.changes += 1

    def _saves_tasks(self) -> bool:
        saved = self._task_slots.keys() - self._non_persistent_buffers_set
        return any(self._stored_tensor(f"task0_{name}") is not None for name in saved)

    def _task_keys(self, names: Sequence[str] = ()) -> list[str]:
        """The names of the tensors that stand in for the stock `names` (default: all)."""
        roles = [
            "task_base",
            "task_initial",
            "task_trained",
            *(f"task{task}" for task in range(self._task_count)),
        ]
        keys = [
            f"{role}_{name}{end}"
            for name in names or self._task_slots
            for role in roles
            for end in ("", "_bits")
        ]
        return [key for key in keys if key in self._parameters or key in self._buffers]

    def _mask_keys(self) -> list[str]:
        packed = [name for name, slot in self._task_slots.items() if slot.layout]
        return [f"task{task}_{name}_bits" for name in packed for task in range(self._task_count)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        masks = {key: self._buffers[key] for key in self._mask_keys()}
        super()._apply(fn, recurse)
        for key, bits in masks.items():  # Module.type casts integers too
            if (moved := self._stored_tensor(key)).dtype != torch.int64:
                self._buffers[key] = cast(Tensor, bits).to(moved.device)
        self._bind_task()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """Take on the saved number of tasks and sizes of masks, which `add_task` and `release` change."""
        if problem := self._load_misfit(state_dict, prefix):
            args[-1].append(problem)  # the error messages, which raise even if strict=False
            return
        while any(f"{prefix}task{self._task_count}_{name}" in state_dict for name in self._task_slots):
            self._append_task()
        for name, slot in self._task_slots.items():
            for task in range(self._task_count if slot.layout else 0):
                values, key = self._stored_tensor(f"task{task}_{name}"), f"{prefix}task{task}_{name}"
                if key in state_dict and state_dict[key].shape != values.shape:
                    resize(values, values.new_zeros(state_dict[key].numel()))
                    slot.revision += 1
        # With no version, as in a safetensors file, BatchNorm would add a key under its stock name.
        local_metadata = {"version": self._version, **local_metadata}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        self._bind_task()

    def _load_misfit(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        for name, slot in self._task_slots.items():
            if prefix + name in state_dict and f"{prefix}task0_{name}" not in state_dict:
                return f"{prefix}{name} is a stock model's and would be ignored; load it before converting"
            for task in count() if slot.layout else ():
                keys = f"task{task}_{name}", f"task{task}_{name}_bits"
                if task >= self._task_count and prefix + keys[0] not in state_dict:
                    break
                known = f"task{min(task, self._task_count - 1)}_{name}"
                old = self._stored_tensor(known), self._stored_tensor(f"{known}_bits")
                values, bits = (
                    state_dict.get(prefix + key, kept) for key, kept in zip(keys, old, strict=True)
                )
                if not can_load(values, bits, *old, cast(Layout, slot.layout)):
                    return (
                        f"{prefix}{keys[0]} and its int64 mask do not fit; they were cast, or another model's"
                    )
        return None

    def _replicate_for_data_parallel(self) -> Self:
        raise UserError("nn.DataParallel cannot copy a model's tasks; use DistributedDataParallel")

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {**self.__getstate__(), "_task_switches": ()}
        return _new_host, (self._stock_class if "_generated" in vars(type(self)) else type(self),), state

    def extra_repr(self) -> str:
        tasks = f"num_tasks={self._task_count}" if self._task_slots else ""
        return ", ".join(filter(None, [super().extra_repr(), tasks]))


def copy_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()


def like(template: Tensor | None, data: Tensor) -> Tensor:
    """`data` as a parameter, if `template` is one."""
    if not isinstance(template, nn.Parameter):
        return data
    parameter = nn.Parameter(data, template.requires_grad)
    if type(template) is nn.Parameter:  # with its tags, such as Mamba's `_no_weight_decay`
        vars(parameter).update(vars(template))
    return parameter


def resize(parameter: Tensor, data: Tensor) -> None:
    """Give `parameter` data of another length. It stays the same object, for ties and optimisers."""
    parameter.grad = None
    # A change of dtype makes autograd forget the old length, which a live graph would hold it to.
    parameter.data = data.new_empty(0, dtype=torch.complex64)
    parameter.data = data


@cache
def host_class(stock: type) -> type[TaskModule]:
    # Libraries look classes up by name and module, so both stay.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (TaskModule, stock), {"_stock_class": stock, "_generated": True, **names})


def _new_host(cls: Any) -> TaskModule:
    return TaskModule.__new__(cls if issubclass(cls, TaskModule) else host_class(cls))


def _is_stock_forward(frame: Any) -> bool:
    """PyTorch's layers only read weights, and a tensor subclass would cost Transformers their fast path."""
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__package__") == "torch.nn.modules"
