"""All tasks of a model in one file, the same for every back end."""

import os
from typing import Any

from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn.archive import read_archive, write_archive
from maskedrl.nn.elastic import Elastic
from maskedrl.nn.packings import is_packing
from maskedrl.nn.stores import stores
from maskedrl.nn.tasks import active_task, count_tasks, set_task, unwrap
from maskedrl.paths import expand_home


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write every task's weights and masks, and the active task. A failed write spares an older file."""
    model = unwrap(model)
    header = {"tasks": count_tasks(model), "active": active_task(model), "masked": _masked(model)}
    write_archive(expand_home(path), model.state_dict(), header)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill a model built or converted like the saved one; its masks and number of tasks become the file's.

    A file that is damaged or does not fit raises before anything has changed.
    """
    model = unwrap(model)
    state, header = read_archive(expand_home(path))
    if problem := _header_misfit(model, header, len(state)) or _state_misfit(model, header["tasks"], state):
        raise UserError(
            f"{path} does not fit this model: {problem}. Build and convert it as the saved one was"
        )
    # The model's own dictionary carries the modules' versions, without which some expect older keys.
    current = model.state_dict()
    current.update(state)
    model.load_state_dict(current)
    set_task(model, header["active"])


def _masked(model: nn.Module) -> dict[str, list[Any]]:
    """What the tensors alone do not say about each masked weight."""
    return {
        store.names[0]: [list(store.layout.shape), store.layout.transposed, store.slot.read_earlier]
        for store in stores(model)
        if store.slot.layout
    }


def _header_misfit(model: nn.Module, header: dict[str, Any], tensors: int) -> str | None:
    tasks, active, saved = (header.get(key) for key in ("tasks", "active", "masked"))
    if not (
        type(tasks) is type(active) is int and 0 <= active < tasks <= tensors and isinstance(saved, dict)
    ):
        return "its header is not one that maskedrl.save writes"
    if tasks < count_tasks(model):
        return f"it has {tasks} tasks and the model {count_tasks(model)}"
    masked = _masked(model)
    for name in sorted(masked.keys() | saved.keys()):
        if (there := saved.get(name)) != masked.get(name):
            return f"{name} has [shape, transposed, read_earlier] {there} there and {masked.get(name)} here"
    return None


def _state_misfit(model: nn.Module, tasks: int, state: dict[str, Tensor]) -> str | None:
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    layouts = {}
    for store in stores(model):
        for path, dot, name in (name.rpartition(".") for name in store.names):
            first = f"{path}{dot}task0_{name}"
            for task in range(tasks if first in shapes else 0):
                key = f"{path}{dot}task{task}_{name}"
                shapes.setdefault(key, shapes[first])
                if store.slot.layout:
                    shapes[f"{key}_bits"], layouts[key] = shapes[f"{first}_bits"], store.layout
    elastic = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, Elastic))
    for key in sorted(shapes.keys() | state.keys()):
        if key.startswith(elastic):
            continue
        if key not in state or key not in shapes:
            return f"{key} is only in the {'file' if key in state else 'model'}"
        if state[key].shape != shapes[key] and key not in layouts:
            return f"{key} has shape {tuple(state[key].shape)} there and {tuple(shapes[key])} here"
    for key, layout in layouts.items():
        if not is_packing(state[key], state[f"{key}_bits"], layout):
            return f"{key} and its mask are no packing of a weight of shape {layout.shape}"
    return None
