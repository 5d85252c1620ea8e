"""Dictionaries of tensors: copying, naming, comparing and sending them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def pack(facts: Any, tensors: Mapping[str, Tensor] | None = None) -> bytes:
    """JSON and tensors as one safetensors blob. The tensors must be as `snapshot` makes them."""
    return safetensors.torch.save({**(tensors or {}), "facts": as_tensor(json.dumps(facts).encode())})


def unpack(blob: bytes) -> tuple[Any, Tensors]:
    tensors = safetensors.torch.load(blob)
    return json.loads(as_bytes(tensors.pop("facts"))), tensors


def fingerprint(tensors: Mapping[str, Tensor]) -> bytes:
    """SHA-256 of the names, types, shapes and bits."""
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(json.dumps([key, str(tensor.dtype), tensor.shape]).encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def nested(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{key}": tensor for key, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `nested`."""
    return {key[len(prefix) + 1 :]: tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}


def as_tensor(blob: bytes) -> Tensor:
    return torch.frombuffer(bytearray(blob), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
