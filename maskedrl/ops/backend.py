"""What runs an operator: `cpu` (C++), `triton`, `cuda` (CUDA C++) or `reference` (plain PyTorch)."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from maskedrl.errors import UserError

REFERENCE = "reference"
# Each operator has a C++ kernel, and on a GPU runs in the back end named here.
OPERATORS = {
    "conv1d": "triton",
    "expand": "triton",
    "group_norm_mish": "triton",
    "dropout_add_norm": "triton",
    "linear": REFERENCE,
    "attention": REFERENCE,
    "adam": "cuda",
    "nearest_code": "cuda",
}
_MODULES = {"cpu": "maskedrl._cpu", "cuda": "maskedrl._cuda", "triton": "maskedrl.kernels.launch"}
_REMEDIES = {
    "cpu": "install a C++17 compiler and reinstall maskedrl",
    "cuda": "put nvcc on PATH and reinstall maskedrl",
    "triton": "install triton 3.6 or later, on Linux",
}

# os.environ.get raises and catches a KeyError for an unset name, which would double the cost of `select`.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_VARIABLE = os.environ.encodekey("MASKEDRL_BACKEND")
_override: ContextVar[str | None] = ContextVar("backend", default=None)
_selected: dict[tuple[str, torch.device, Any], str] = {}


class Choice(NamedTuple):
    backend: str
    reason: str | None = None  # why the device's kernel does not run, if it should have


def select(operator: str, device: torch.device) -> str:
    """The back end that runs `operator` on `device`; MASKEDRL_BACKEND forces one that has the operator."""
    # Transforms that look inside an operator can only see through plain PyTorch.
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return REFERENCE
    key = operator, device, _ENVIRONMENT.get(_VARIABLE)
    return _override.get() or _selected.get(key) or _first_use(key)


# What torch.compiler.assume_constant_result does, without its second-long import of the compiler.
select._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def using(backend: str) -> Iterator[None]:
    """Run this thread's operators on `backend`, unchecked: for comparing one back end with another."""
    token = _override.set(backend)
    try:
        yield
    finally:
        _override.reset(token)


def _first_use(key: tuple[str, torch.device, Any]) -> str:
    operator, device, _ = key
    forced = os.environ.get("MASKEDRL_BACKEND", "")
    if forced != REFERENCE and _capturing(device):
        # The check has to wait for the device, which would end the capture.
        warnings.warn(
            f"maskedrl is capturing {operator} in plain PyTorch: run it once before the capture, so that its "
            "kernel can be checked",
            stacklevel=1,
        )
        return REFERENCE
    backend, reason = choose(operator, device, forced)
    if reason and forced == native(operator, device, forced):
        raise UserError(f"MASKEDRL_BACKEND={forced}, but {reason}")
    if reason:
        warnings.warn(
            f"maskedrl is running {operator} on {device} in plain PyTorch, many times slower: {reason}",
            stacklevel=1,
        )
    _selected[key] = backend
    return backend


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def native(operator: str, device: torch.device, forced: str = "") -> str:
    """The back end that is meant to run `operator` on `device`, whether or not it works."""
    if forced not in ("", REFERENCE, *_MODULES):
        raise UserError(f"MASKEDRL_BACKEND must be reference, cpu or triton, not {forced!r}")
    if forced == REFERENCE:
        return REFERENCE
    if forced == OPERATORS[operator] == "triton" and device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("MASKEDRL_BACKEND=triton takes CPU tensors only under TRITON_INTERPRET=1")
        return "triton"
    return {"cpu": "cpu", "cuda": OPERATORS[operator]}.get(device.type, REFERENCE)


def choose(operator: str, device: torch.device, forced: str = "") -> Choice:
    """A GPU kernel is chosen only once it has agreed with plain PyTorch on this very device."""
    backend = native(operator, device, forced)
    if backend == REFERENCE:
        return Choice(REFERENCE)
    reason = missing(backend, device)
    if reason is None and backend != "cpu":
        from maskedrl.ops.check import compare  # which imports every operator, as they import this module

        if fault := compare(operator, backend, device).fault:
            reason = f"its {backend} kernel {fault}"
    return Choice(REFERENCE if reason else backend, reason)


@cache
def kernels(backend: str) -> ModuleType:
    return import_module(_MODULES[backend])


def missing(backend: str, device: torch.device | None = None) -> str | None:
    """Why `backend` cannot be used, if it cannot."""
    on_gpu = device is not None and device.type == "cuda"
    if (
        on_gpu
        and backend == "triton"
        and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0))
    ):
        return "the triton back end needs an NVIDIA card of compute capability 8.0 or later"
    try:
        kernels(backend)
    except Exception as error:  # a broken or too old Triton fails with more than ImportError
        return f"the {backend} back end did not load ({error}); {_REMEDIES[backend]}"
    return None


def launch(backend: str, kernel: str, *args: Any) -> Any:
    """Call a kernel. A C++ one also gets torch's thread count; a CUDA one, its device and current stream."""
    if backend == "cpu":
        return getattr(kernels(backend), kernel)(*args, torch.get_num_threads())
    if backend == "cuda":
        first = args[0]
        while not isinstance(first, torch.Tensor):
            first = first[0]
        with torch.cuda.device(first.device):
            stream = torch.cuda.current_stream().cuda_stream
            return getattr(kernels(backend), kernel)(*args, first.device.index, stream)
    return getattr(kernels(backend), kernel)(*args)


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def describe() -> str:
    """The back end of each operator on each device, and why any other is missing."""
    forced = os.environ.get("MASKEDRL_BACKEND", "")
    lines = [f"MASKEDRL_BACKEND={forced}"] if forced else []
    for device in devices():
        lines.append(_title(device))
        for operator in OPERATORS:
            backend, reason = choose(operator, device, forced)
            lines.append(f"  {operator:<16} {backend}" + (f": {reason}" if reason else ""))
    if not torch.cuda.device_count():
        why = "torch finds none" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        lines.append(f"no CUDA device: {why}")
        lines += [f"  {missing(name) or f'the {name} back end is installed'}" for name in ("triton", "cuda")]
    return "\n".join(lines)


def _title(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, sm_{card.major}{card.minor})"
    instructions = "" if missing("cpu") else f"{kernels('cpu').instruction_set()}, "
    return f"cpu ({instructions}threads: {torch.get_num_threads()})"
