"""Which implementation runs an operator: `cpu` (C++), `triton`, `cuda` (CUDA C++) or `reference` (plain PyTorch)."""

import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from maskedrl.errors import UserError

REFERENCE = "reference"
# Each operator has a C++ kernel, and one GPU kernel in the back end named here.
OPERATORS = {
    "conv1d": "triton",
    "expand": "triton",
    "group_norm_mish": "triton",
    "adam": "cuda",
    "nearest_code": "cuda",
}
_MODULES = {"cpu": "maskedrl._cpu", "cuda": "maskedrl._cuda", "triton": "maskedrl.kernels.launch"}
_REMEDIES = {
    "cpu": "install a C++17 compiler and reinstall maskedrl",
    "cuda": "put nvcc on PATH and reinstall maskedrl",
    "triton": "install triton 3.6 or later, on Linux",
}


def select(operator: str, device: torch.device) -> str:
    """The back end that runs `operator` on `device`; MASKEDRL_BACKEND forces one wherever it has the operator."""
    # Transforms that look inside an operator can only see through plain PyTorch.
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return REFERENCE
    return _choose(operator, device, os.environ.get("MASKEDRL_BACKEND", ""))


# What torch.compiler.assume_constant_result does, without its second-long import of the compiler.
select._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _choose(operator: str, device: torch.device, forced: str) -> str:
    if forced not in ("", REFERENCE, *_MODULES):
        raise UserError(f"MASKEDRL_BACKEND must be reference, cpu or triton, not {forced!r}")
    backend = {"cpu": "cpu", "cuda": OPERATORS[operator]}.get(device.type)
    if forced == OPERATORS[operator] == "triton" and device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("MASKEDRL_BACKEND=triton takes CPU tensors only under TRITON_INTERPRET=1")
        backend = "triton"
    if forced == REFERENCE or backend is None:
        return REFERENCE
    if reason := missing(backend):
        if forced == backend:
            raise UserError(f"MASKEDRL_BACKEND={forced}, but {reason}")
        warnings.warn(f"maskedrl is running in plain PyTorch, many times slower: {reason}", stacklevel=1)
        return REFERENCE
    return backend


@cache
def kernels(backend: str) -> ModuleType:
    return import_module(_MODULES[backend])


def missing(backend: str) -> str | None:
    """Why `backend` cannot be used, if it cannot."""
    try:
        kernels(backend)
    except ImportError as error:
        return f"the {backend} back end did not load ({error}); {_REMEDIES[backend]}"
    return None


def launch(backend: str, kernel: str, *args: Any) -> Any:
    """Call a kernel. A C++ kernel takes torch's thread count as its last argument."""
    if backend == "cpu":
        args = (*args, torch.get_num_threads())
    return getattr(kernels(backend), kernel)(*args)


def describe() -> str:
    """The back end of each operator, and why any other is missing."""
    lines = [f"{operator:<16} {select(operator, torch.device('cpu'))}" for operator in OPERATORS]
    lines += [reason for backend in _MODULES if (reason := missing(backend))]
    return "\n".join(lines)
