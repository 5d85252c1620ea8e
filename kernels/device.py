"""How kernels are declared and started, and what they need to know of the device."""

import ctypes
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INT32_REACH = 2**30  # which leaves room for a tile's overhang


def jit(*specialize: str) -> Callable[[Any], Any]:
    """`triton.jit` that specialises on the named arguments alone.

    By default Triton compiles again whenever any integer turns 1 or a multiple of 16, so nearly once a layer.
    """

    def decorate(function: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        plain = [p.name for p in parameters if p.name not in specialize and p.annotation is not tl.constexpr]
        return triton.jit(function, do_not_specialize=plain, do_not_specialize_on_alignment=plain)

    return decorate


def start(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launch on the current stream of the first argument's device."""
    with torch.cuda.device(args[0].get_device()):
        kernel[grid](*args, enable_fp_fusion=True, **constants)


@cache
def properties(device: torch.device) -> tuple[str, int]:
    """The architecture and the number of multiprocessors. The interpreter poses as a small card."""
    if device.type != "cuda":
        return "default", 8
    card = torch.cuda.get_device_properties(device)
    return f"sm_{card.major}{card.minor}", card.multi_processor_count


def queue(device: torch.device) -> tuple[int, int]:
    """Where work goes now: the current stream, and the id of the CUDA graph capture on it or 0."""
    if device.type != "cuda":
        return 0, 0
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with torch.cuda.device(device.index):
        if not torch.cuda.is_current_stream_capturing():
            return stream, 0
    # Torch cannot tell one capture from the next.
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    error = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2(
        ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture), None, None, None
    )
    if error:
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return stream, capture.value + 1


def strides(x: Tensor) -> tuple[int, ...]:
    """With 0 for an axis of one entry: its stride is arbitrary, and Triton would specialise on it."""
    return tuple(step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True))


def index_type(*tensors: Tensor) -> Any:
    """The narrowest integer that counts and addresses the entries of `tensors`."""
    reach = max(max(x.numel(), x.untyped_storage().nbytes() // x.element_size()) for x in tensors)
    return tl.int32 if reach < INT32_REACH else tl.int64


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` without the microseconds that its wrapper takes."""
    return -(-a // b)
