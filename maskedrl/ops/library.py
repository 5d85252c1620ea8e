"""What every operator needs from torch: the dispatcher, autocast's dtype, and higher derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from maskedrl.ops.backend import launch

Kernel = Callable[..., tuple[Tensor, ...]]

_LIBRARY = torch.library.Library("maskedrl", "FRAGMENT")


def kernel(name: str, arguments: str) -> Callable[[Kernel], Kernel]:
    """Turn a function that allocates a kernel's outputs into one that also fills them.

    The result takes the back end's name and then `arguments`; the kernel `name` gets those arguments and then
    the outputs, of which an empty one is not wanted. Only a
    traced call pays for a trip through the dispatcher.
    """

    def decorate(allocate: Kernel) -> Kernel:
        def run(backend: str, *args: Any) -> tuple[Tensor, ...]:
            outputs = allocate(*args)
            launch(backend, name, *args, *outputs)
            return outputs

        def run_compiled(backend: str, *args: Any) -> tuple[Tensor, ...]:
            # Compiled code refills buffers without raising their version; new aliases miss every cache.
            return run(backend, *(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))

        _LIBRARY.define(
            f"{name}(str backend, {arguments}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,)
        )
        _LIBRARY.impl(name, run_compiled, "CompositeExplicitAutograd")
        torch.library.register_fake(f"maskedrl::{name}", lambda _, *args: list(allocate(*args)), lib=_LIBRARY)
        registered = getattr(torch.ops.maskedrl, name).default

        def call(*args: Any) -> tuple[Tensor, ...]:
            return tuple(registered(*args)) if is_traced() else run(*args)

        return call

    return decorate


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode is watching. It would miss a kernel that is called directly."""
    return is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would run a matrix product on `x`, if it applies."""
    if not torch._C._is_any_autocast_enabled() or x.dtype == torch.float64:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def needs_reference(grad: Tensor) -> bool:
    """Whether backward must run in plain PyTorch: under create_graph, or for a `grad` without memory."""
    return torch.is_grad_enabled() or lacks_memory(grad)


def lacks_memory(grad: Tensor) -> bool:
    """A batch of gradients under vmap has none, and nor have the zeros that come from `sgn`."""
    return not is_compiling() and (not torch._C._has_storage(grad) or grad._is_zerotensor())


def reference_grads(
    reference: Callable[..., Tensor], grad: Tensor, inputs: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of `reference(*inputs)`, differentiable if the backward pass creates a graph."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may derive from another, as when a layer runs twice. Aliases leave that path out.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = reference(*aliases)
    wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need and tensor is not None]
    if not wanted:
        return [None] * len(inputs)
    grads = iter(torch.autograd.grad(output, wanted, grad.to(output.dtype), create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


def empty_activation(like: Tensor, channels: int, length: int, batch_last: bool) -> Tensor:
    """An uninitialised (B, channels, length), contiguous or lying in memory as [channel][position][batch]."""
    batch = like.shape[0]
    strides = (1, length * batch, batch) if batch_last else (channels * length, length, 1)
    return like.new_empty_strided((batch, channels, length), strides)


def is_batch_last(x: Tensor) -> bool:
    batch, channels, length = x.shape
    step, channel_step, position_step = x.stride()
    return (
        (batch == 1 or step == 1)
        and (length == 1 or position_step == batch)
        and (channels == 1 or channel_step == length * batch)
    )
