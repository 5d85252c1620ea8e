"""All tasks of a model in one safetensors file, the same for every back end."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.masks import unpack_bits
from maskedrl.nn.stores import stores
from maskedrl.nn.tasks import active_task, count_tasks, set_task, unwrap

FORMAT = 1


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write every task's weights and masks, and the active task. A failed write spares an older file."""
    model, path = unwrap(model), Path(path)
    header = {"format": FORMAT, "tasks": count_tasks(model), "active": active_task(model)}
    if path.is_dir():
        raise UserError(f"{path} is a folder; give the name of a file")
    tensors, ties = _untie(model.state_dict())
    metadata = {"maskedrl": json.dumps({**header, "ties": ties, "masked": _masked(model)})}
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        save_file(tensors, draft := Path(folder, "weights"), metadata)
        draft.replace(path)


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill a model built or converted like the saved one; its masks and number of tasks become the file's.

    A file that does not fit raises before anything has changed.
    """
    model = unwrap(model)
    header, state = _read(Path(path))
    if problem := _misfit(model, header, state):
        raise UserError(
            f"{path} does not fit this model: {problem}. Build and convert it as the saved one was"
        )
    # The model's own dictionary carries the modules' versions, without which some expect an older set of
    # keys.
    current = model.state_dict()
    current.update(state)
    model.load_state_dict(current)
    set_task(model, header["active"])


def _untie(state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors with no memory in common, as safetensors needs, and the first key of each repeated one."""
    tensors, ties, storages = {}, {}, set()
    first: dict[tuple[Any, ...], str] = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"{key} is a {type(tensor).__name__}, and only tensors can be saved")
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if first.setdefault(view, key) != key:
            ties[key] = first[view]
            continue
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return tensors, ties


def _masked(model: nn.Module) -> dict[str, list[Any]]:
    """What the tensors alone do not say about each masked weight."""
    return {
        store.names[0]: [list(store.layout.shape), store.layout.transposed, store.slot.read_earlier]
        for store in stores(model)
        if store.slot.layout
    }


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["maskedrl"])
            if header["format"] != FORMAT:
                raise UserError(f"{path} has format {header['format']}, not {FORMAT}; upgrade maskedrl")
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return header, state | {key: state[source] for key, source in header["ties"].items()}
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"cannot read {path} as a file written by maskedrl.save ({error!r})") from error


def _misfit(model: nn.Module, header: dict[str, Any], state: dict[str, Tensor]) -> str | None:
    if header["tasks"] < count_tasks(model):
        return f"it has {header['tasks']} tasks and the model {count_tasks(model)}"
    masked = _masked(model)
    for name in sorted(masked.keys() | header["masked"].keys()):
        if (saved := header["masked"].get(name)) != masked.get(name):
            return f"{name} has [shape, transposed, read_earlier] {saved} there and {masked.get(name)} here"
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    for store in stores(model):
        for path, dot, name in (name.rpartition(".") for name in store.names):
            first = f"{path}{dot}task0_{name}"
            for task in range(header["tasks"] if first in shapes else 0):
                key = f"{path}{dot}task{task}_{name}"
                shapes.setdefault(key, shapes[first])
                if store.slot.layout:
                    shapes[f"{key}_bits"] = shapes[f"{first}_bits"]
                    values, bits = state.get(key), state.get(f"{key}_bits")
                    if values is not None and bits is not None and bits.shape == shapes[f"{key}_bits"]:
                        if (
                            bits.dtype != torch.int64
                            or unpack_bits(bits, store.layout).sum() > values.numel()
                        ):
                            return f"the mask of {key} is damaged"
                        shapes[key] = torch.Size([values.numel()])
    for key in sorted(shapes.keys() | state.keys()):
        if key not in state or key not in shapes:
            return f"{key} is only in the {'file' if key in state else 'model'}"
        if state[key].shape != shapes[key]:
            return f"{key} has shape {tuple(state[key].shape)} there and {tuple(shapes[key])} here"
    return None
