"""AdamW over many tensors in one pass, with clipping and a running average of the weights.

With t the parameter's own step count, and g its gradient plus importance (w - anchor), times
min(1, max_grad_norm / (norm + 1e-6)):

    m += (g - m) (1 - beta1)
    v += (g^2 - v) (1 - beta2)
    w = w (1 - lr weight_decay) - lr m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    ema += (w - ema) (1 - ema_decay) / (1 - ema_decay^n)    at t = n ema_every; ema = w before that

The average is corrected like the moments, so the initial weights have no share in it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from maskedrl.ops.backend import REFERENCE, launch, select


class Slot(NamedTuple):
    """A parameter and its state, which is contiguous and in float32 (float64 for a float64 parameter)."""

    param: Tensor
    grad: Tensor
    positions: Tensor | None  # the flat positions, in int64, of the only weights that have state
    step: Tensor  # 0-d int64
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    ema: Tensor | None
    importance: Tensor | None = None  # this and the anchor have the parameter's shape
    anchor: Tensor | None = None


class Settings(NamedTuple):
    lr: float | Tensor
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    maximize: bool = False
    max_grad_norm: float = math.inf
    ema_decay: float = 0.0
    ema_every: int = 1


class _Batch(NamedTuple):
    """Slots that one call serves."""

    backend: str
    device: torch.device
    slots: list[Slot]
    settings: Settings


def adam_step(groups: Sequence[tuple[Sequence[Slot], Settings]]) -> None:
    """Update every slot in place, under no_grad. All groups that clip share one norm."""
    batches = [batch for slots, settings in groups for batch in _batches(slots, settings)]
    norms = [_grad_norm(batch) for batch in batches if batch.settings.max_grad_norm < math.inf]
    if len(norms) > 1:
        norms = [torch.linalg.vector_norm(torch.cat([norm.to(norms[0].device) for norm in norms]))]
    for backend, device, slots, settings in batches:
        norm = norms[0].to(device) if settings.max_grad_norm < math.inf else None
        if backend == REFERENCE:
            for slot in slots:
                adam_reference(slot, settings, norm)
        else:
            launch(backend, "adam", slots, settings, None if norm is None else norm.float())
            increment_version([slot.param for slot in slots])


def adam_reference(slot: Slot, settings: Settings, grad_norm: Tensor | None) -> None:
    """One parameter's update. It reads no value on the host, so a CUDA graph can hold it."""
    m, v, s = slot.exp_avg, slot.exp_avg_sq, settings
    w, g = read(slot.param, slot.positions).to(m.dtype), _gradient(slot)
    if grad_norm is not None:
        g = g * (s.max_grad_norm / (grad_norm.reshape(()).to(m.dtype) + 1e-6)).clamp(max=1)
    t = slot.step.add_(1).to(m.dtype)
    m.lerp_(-g if s.maximize else g, 1 - s.beta1)
    v.mul_(s.beta2).addcmul_(g, g, value=1 - s.beta2)
    if slot.max_exp_avg_sq is not None:
        v = slot.max_exp_avg_sq.clamp_(min=v)
    root = (v / _one_minus_power(s.beta2, t)).sqrt_().add_(s.eps)
    w = (w * (1 - s.lr * s.weight_decay)).addcdiv_(m * (s.lr / _one_minus_power(s.beta1, t)), root, value=-1)
    write(slot.param, slot.positions, w)
    if slot.ema is not None:
        n = (slot.step // s.ema_every).to(m.dtype)
        rate = (1 - s.ema_decay) / _one_minus_power(s.ema_decay, n) * (slot.step % s.ema_every == 0)
        slot.ema.lerp_(w, torch.where(n == 0, 1, rate))


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def as_state(values: Tensor, param: Tensor) -> Tensor:
    """A copy of `values` that can be part of `param`'s slot."""
    return values.detach().to(
        param.device, state_dtype(param), copy=True, memory_format=torch.contiguous_format
    )


def read(dense: Tensor, positions: Tensor | None) -> Tensor:
    """The entries at flat `positions`, or the tensor itself if there are none."""
    return dense if positions is None else dense.flatten().index_select(0, positions)


def write(dense: Tensor, positions: Tensor | None, values: Tensor) -> None:
    """The inverse of `read`, in place."""
    if positions is None:
        dense.copy_(values)
    elif dense.is_contiguous():
        dense.view(-1).index_copy_(0, positions, values.to(dense.dtype))
    else:
        dense.copy_(dense.flatten().index_copy(0, positions, values.to(dense.dtype)).view(dense.shape))


def _gradient(slot: Slot) -> Tensor:
    grad = slot.grad
    if slot.importance is not None and slot.anchor is not None:
        grad = grad + slot.importance * (slot.param - slot.anchor)
    return read(grad, slot.positions).to(slot.exp_avg.dtype)


def _one_minus_power(base: float, exponent: Tensor) -> Tensor:
    # In float32, 1 - 0.999 ** t would keep only four digits.
    return -torch.expm1(exponent * (math.log(base) if base else -math.inf))


def _batches(slots: Sequence[Slot], settings: Settings) -> list[_Batch]:
    """Sorts slots by device and back end. The kernels take contiguous float32 parameters."""
    kinds: dict[tuple[torch.device, bool], list[Slot]] = {}
    for slot in slots:
        param, grad = slot.param, slot.grad
        plain = param.dtype is grad.dtype is torch.float32 and param.is_contiguous()
        if plain and (not grad.is_contiguous() or grad._is_zerotensor()):  # the latter has no memory
            slot = slot._replace(grad=grad.clone(memory_format=torch.contiguous_format))
        kinds.setdefault((param.device, plain), []).append(slot)
    batches = []
    for (device, plain), members in kinds.items():
        backend, lr = select("adam", device) if plain else REFERENCE, settings.lr
        if not isinstance(lr, Tensor) or (lr.is_cpu and device.type != "cpu"):
            lr = float(lr)
        else:
            lr = lr.reshape(()).to(device, lr.dtype if backend == REFERENCE else torch.float32)
        batches.append(_Batch(backend, device, members, settings._replace(lr=lr)))
    return batches


def _grad_norm(batch: _Batch) -> Tensor:
    """The norm, (1,), of the gradients of weights that have state."""
    if batch.backend == REFERENCE:
        grads = map(_gradient, batch.slots)
        return torch.stack([grad.square().sum() for grad in grads]).sum(0, keepdim=True).sqrt()
    norm = torch.empty(1, dtype=torch.float32, device=batch.device)
    launch(batch.backend, "grad_norm", batch.slots, norm)
    return norm
