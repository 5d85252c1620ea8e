"""Turning a stock module into a TaskModule in place, and back."""

import re
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn.host import Registry, TaskModule, Tensors, host_class


def check_names(module: nn.Module, names: Sequence[str]) -> None:
    """Raise if holding the tensors `names` per task would hide an attribute that `module` has."""
    if isinstance(module, TaskModule) or not names:
        return
    ours = {*TaskModule._task_attributes, *vars(TaskModule)} - {*dir(nn.Module)}
    stored = re.compile(rf"task(\d+|_base|_initial|_trained)_({'|'.join(map(re.escape, names))})(_bits)?")
    for attribute in dir(module):
        is_mask = attribute in names and attribute.endswith("_bits") and attribute[:-5] in names
        if attribute in ours or stored.fullmatch(attribute) or is_mask:
            raise UserError(f"{type(module).__name__}.{attribute} has a name that maskedrl needs; rename it")


def adopt(module: nn.Module, num_tasks: int, cls: type[TaskModule] | None = None) -> TaskModule:
    """Make `module` a TaskModule in place, so that its hooks and all references to it stay good."""
    if not isinstance(module, TaskModule):
        module.__class__ = cls or host_class(cast(type, type(module)))
    assert isinstance(module, TaskModule)
    Registry.adoptions += 1
    if "_task_slots" not in vars(module):
        Registry.hosts[id(module)] = module
        vars(module).update(_parameters=Tensors(module._parameters), _buffers=Tensors(module._buffers))
        vars(module).update(
            _task_count=num_tasks,
            _task_slots={},
            _active_task=0,
            _task_prefix="task0_",
            _task_aliases={},
            _earlier_versions={},
        )
    return module


def disown(host: TaskModule, tensors: dict[str, Tensor]) -> None:
    """Undo `adopt`, with `tensors` under the stock names."""
    del Registry.hosts[id(host)]
    for key in host._task_keys():
        delattr(host, key)
    for attribute in host._task_attributes:
        vars(host).pop(attribute, None)
    vars(host).update(_parameters=dict(host._parameters), _buffers=dict(host._buffers))
    host.__class__ = host._stock_class  # type: ignore[assignment]
    for name, tensor in tensors.items():
        setattr(host, name, tensor)
