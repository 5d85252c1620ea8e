"""Tensors and a JSON header in one safetensors file, with a format version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskedrl.errors import UserError

FORMAT = 1


def write_archive(path: Path, state: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    """Tied tensors are written once. A failed write spares an older file."""
    if path.is_dir():
        raise UserError(f"{path} is a folder; give the name of a file")
    tensors, ties = _untie(state)
    text = json.dumps({**header, "format": FORMAT, "ties": ties})
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = draft.stat().st_mode
        save_file(tensors, draft, {"maskedrl": text, "crc32": _checksum(text, tensors)})
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask
        draft.replace(path)


def check_readable(path: Path) -> None:
    """safetensors reports a denied read as a missing file."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def read_archive(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state and the header that `write_archive` was given."""
    check_readable(path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["maskedrl"])
        version = header.pop("format")
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read {path}: it is damaged or not maskedrl's ({error!r})") from error
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, not {FORMAT}; upgrade maskedrl")
    if metadata.get("crc32") != _checksum(metadata["maskedrl"], tensors):
        raise UserError(f"{path} is damaged: its checksum is wrong; restore it from a copy")
    return tensors | {key: tensors[first] for key, first in header.pop("ties").items()}, header


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)
    return str(crc)


def _untie(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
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
        tensors[key] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    return tensors, ties
