"""Choosing the task that a model runs and trains."""

import operator
from collections.abc import Iterable

from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn.adoption import adopt, check_names
from maskedrl.nn.host import TaskModule, resize
from maskedrl.nn.stores import check_num_tasks, keep_whole, stores


def set_task(model: nn.Module, task: int, *, jointly: bool = False) -> None:
    """Make `task` the one that `model` runs and trains.

    The other tasks' gradients are dropped, so that optimisers skip them, and a step raises if it finds new
    ones. With `jointly`, they are kept, and every task that has a gradient trains.
    """
    task, found = check_task(model, task), hosts(model)
    if jointly and any(slot.read_earlier for host in found for slot in host._task_slots.values()):
        raise UserError("with read_earlier=True tasks cannot train jointly; train them one by one, in order")
    for host in found:
        host._switch_task(task, jointly)


def active_task(model: nn.Module) -> int:
    """The task that `model` runs now."""
    active = {host._active_task for host in hosts(model)}
    if len(active) > 1:
        raise UserError(f"parts of the model are on different tasks, {sorted(active)}; call set_task on it")
    return active.pop()


def has_tasks(model: nn.Module) -> bool:
    """Whether any part of `model` keeps tensors for each task."""
    return any(isinstance(module, TaskModule) and module._task_slots for module in model.modules())


def count_tasks(model: nn.Module) -> int:
    """How many tasks `model` holds."""
    return min(host._task_count for host in hosts(model))


def task_parameters(model: nn.Module, task: int) -> list[nn.Parameter]:
    """The parameters that belong to `task` alone."""
    task = check_task(model, task)
    return [values for store in stores(model) if isinstance(values := store.values(task), nn.Parameter)]


def assign_parameters(model: nn.Module, task: int, values: Iterable[Tensor]) -> None:
    """Set `task_parameters(model, task)` to copies of `values`. Unmasked ones may change their shapes."""
    for parameter, value in zip(task_parameters(model, task), values, strict=True):
        value = value.detach().to(parameter, copy=True)
        if value.shape == parameter.shape:
            parameter.detach().copy_(value)
        else:
            resize(parameter, value)


def per_task[Module: nn.Module](module: Module, num_tasks: int) -> Module:
    """Give each task a whole copy of every parameter and buffer that `module` itself holds, in place."""
    check_num_tasks(num_tasks)
    if isinstance(module, TaskModule):
        raise UserError(f"this {type(module).__name__} already holds {module._task_count} tasks")
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    check_names(module, [name for name, _ in tensors])
    host = adopt(module, num_tasks)
    for name, tensor in tensors:
        keep_whole([(host, name)], tensor)
    return module


def hosts(model: nn.Module) -> list[TaskModule]:
    found = [module for module in model.modules() if isinstance(module, TaskModule)]
    if not any(host._task_slots for host in found):
        raise UserError(f"this {type(model).__name__} has no tasks; call maskedrl.convert on it first")
    # Loading tells a module of added tasks by its own keys, so one that saves nothing has to catch up.
    most = max(host._task_count for host in found)
    for host in found:
        while host._task_count < most and not host._saves_tasks():
            host._append_task()
    return found


def check_task(model: nn.Module, task: int) -> int:
    count = count_tasks(model)
    if isinstance(task, bool) or not hasattr(task, "__index__") or not 0 <= task < count:
        raise UserError(f"no task {task!r}: the model has tasks 0 to {count - 1}, and add_task makes more")
    return operator.index(task)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DistributedDataParallel's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)
