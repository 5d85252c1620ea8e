"""Compares a back end with plain PyTorch in float64 on small cases, in values and gradients."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from maskedrl.masks import Layout, pack_bits
from maskedrl.ops.adam import Settings, Slot, adam_step
from maskedrl.ops.attention import attention
from maskedrl.ops.backend import OPERATORS, REFERENCE, devices, missing, native, using
from maskedrl.ops.conv1d import ConvSpec, packed_conv1d
from maskedrl.ops.dropout import LEVELS, Dropout
from maskedrl.ops.dropout_add_norm import dropout_add_norm
from maskedrl.ops.expand import expand
from maskedrl.ops.group_norm_mish import group_norm_mish
from maskedrl.ops.linear import linear
from maskedrl.ops.nearest_code import nearest_code

TOLERANCE = 1e-5  # of |result - reference| / |reference|


class Outcome(NamedTuple):
    error: float
    fault: str | None


class Inputs:
    """The same tensors for both sides of a comparison.

    They hold sixteenths, which TF32 represents exactly: one tight tolerance then holds under any flags.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def __call__(self, *shape: int) -> Tensor:
        return (self.integers(-32, 33, shape).to(self.dtype) / 16).to(self.device)

    def activation(self, batch: int, channels: int, length: int, batch_last: bool) -> Tensor:
        return self(channels, length, batch).permute(2, 0, 1) if batch_last else self(batch, channels, length)

    def dropout(self) -> Dropout:
        return Dropout(self.integers(0, 2**32, (2,)).to(self.device), LEVELS // 10)

    def packed(self, layout: Layout) -> tuple[Tensor, Tensor]:
        mask = self.integers(0, 4, layout.shape) == 0
        return self(int(mask.sum()) + 3), pack_bits(mask, layout).to(self.device)


Case = Callable[[Inputs], list[Tensor]]


def _with_grads(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    output = function(*(tensor.requires_grad_() for tensor in inputs))
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]


def _conv1d(spec: ConvSpec, batch: int, length: int, batch_last: bool, draw: Inputs) -> list[Tensor]:
    values, bits = draw.packed(spec.layout)
    return _with_grads(
        lambda x, values, bias: packed_conv1d(x, values, bits, bias, spec, batch_last),
        draw.activation(batch, spec.layout.outputs, spec.output_length(length), batch_last),
        *(draw.activation(batch, spec.layout.inputs, length, batch_last), values, draw(spec.layout.outputs)),
    )


def _expand(layout: Layout, draw: Inputs) -> list[Tensor]:
    values, bits = draw.packed(layout)
    return _with_grads(
        lambda values, base: expand(values, bits, layout, base),
        draw(*layout.shape),
        values,
        draw(*layout.shape),
    )


def _group_norm_mish(
    batch: int, length: int, addend_length: int, batch_last: bool, draw: Inputs
) -> list[Tensor]:
    grad, x, addend = (
        draw.activation(batch, 72, size, batch_last) for size in (length, length, addend_length)
    )
    return _with_grads(
        lambda x, weight, bias, addend: group_norm_mish(x, 3, weight, bias, addend=addend),
        *(grad, x, draw(72), draw(72), addend),
    )


def _dropout_add_norm(channels: int, channels_last: bool, draw: Inputs) -> list[Tensor]:
    x, residual = (draw(3, 19, channels).mT if channels_last else draw(3, channels, 19) for _ in range(2))
    dropout = draw.dropout()
    return _with_grads(
        lambda *inputs: torch.stack([y.mT for y in dropout_add_norm(*inputs, dropout=dropout)]),  # type: ignore[misc]
        *(draw(2, 3, 19, channels), x, residual, draw(channels), draw(channels)),
    )


def _linear(relu: bool, draw: Inputs) -> list[Tensor]:
    return _with_grads(partial(linear, relu=relu), draw(5, 40, 19), draw(5, 70, 19), draw(40, 70), draw(40))


def _attention(rows: slice, draw: Inputs) -> list[Tensor]:
    valid = (draw.integers(0, 4, (9, 19)) > 0).to(draw.device)
    return _with_grads(
        partial(attention, valid=valid, heads=2, rows=rows, dropout=draw.dropout()),
        *(draw(9, 74, 19)[rows], draw(9, 74, 19)[rows], draw(9, 148, 19), draw(3, 148)),
    )


def _adam(size: int, draw: Inputs) -> list[Tensor]:
    """Two clipped steps on a whole parameter with a penalty, and on one with state at every third entry."""
    slots = []
    for positions in (None, torch.arange(0, size, 3, device=draw.device)):
        kept = size if positions is None else len(positions)
        step = torch.tensor(3, device=draw.device)
        state = draw(kept), draw(kept).square() + 1, None, draw(kept)
        penalty = (draw(size).abs(), draw(size)) if positions is None else ()
        slots.append(Slot(draw(size), draw(size), positions, step, *state, *penalty))
    for _ in range(2):
        adam_step([(slots, Settings(lr=0.5, weight_decay=0.1, max_grad_norm=20.0, ema_decay=0.9))])
    return [tensor for slot in slots for tensor in (slot.param, *slot[3:]) if tensor is not None]


def _nearest_code(dim: int, draw: Inputs) -> list[Tensor]:
    return [nearest_code(draw(2, 150, dim), draw(2, 70, dim))]


# The first case of each is for first use. It has the U-Net's memory order, so it compiles little extra.
CASES: dict[str, list[Case]] = {
    "conv1d": [
        partial(_conv1d, ConvSpec(Layout((40, 70, 5)), padding=(2, 2)), 32, 2, True),
        partial(_conv1d, ConvSpec(Layout((67, 35, 3)), 2, (1, 1), 2), 3, 29, False),
        partial(_conv1d, ConvSpec(Layout((70, 33, 4), transposed=True), 2, (1, 1)), 2, 3, True),
    ],
    "expand": [partial(_expand, Layout((9, 70, 3))), partial(_expand, Layout((70, 9, 4), transposed=True))],
    "group_norm_mish": [
        partial(_group_norm_mish, 16, 4, 1, True),
        partial(_group_norm_mish, 3, 37, 37, False),
    ],
    "dropout_add_norm": [partial(_dropout_add_norm, 128, True), partial(_dropout_add_norm, 37, False)],
    "linear": [partial(_linear, True), partial(_linear, False)],
    "attention": [partial(_attention, slice(None)), partial(_attention, slice(1, None, 3))],
    "adam": [partial(_adam, 5003), partial(_adam, 200_001)],
    "nearest_code": [partial(_nearest_code, 2), partial(_nearest_code, 19)],
}


def compare(operator: str, backend: str, device: torch.device, thorough: bool = False) -> Outcome:
    """Run the first of `operator`'s cases on `backend`, or all of them if `thorough`."""
    # Grad mode, autocast, the current stream, dispatch modes and saved-tensor hooks belong to a thread.
    # A new one neither sees the caller's nor changes them.
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_worst_error, operator, backend, device, thorough).result()
        except Exception as failure:
            return Outcome(math.inf, f"failed to run ({type(failure).__name__}: {failure})")
    return Outcome(error, None if error <= TOLERANCE else f"differs from the reference by {error:.1e}")


def _worst_error(operator: str, backend: str, device: torch.device, thorough: bool) -> float:
    worst = 0.0
    # The caller may be the very thread on which autograd would run the device's backward pass.
    with torch.autograd.set_multithreading_enabled(False):
        for case in islice(CASES[operator], None if thorough else 1):
            with using(REFERENCE):
                references = case(Inputs(torch.device("cpu"), torch.float64))
            with using(backend):
                results = case(Inputs(device, torch.float32))
            for result, reference in zip(results, references, strict=True):
                error = (result.cpu().double() - reference).norm() / reference.double().norm()
                worst = max(worst, error.nan_to_num(math.inf, math.inf).item())
    return worst


def compare_all() -> Iterator[tuple[torch.device, str, str, Outcome]]:
    """Every installed kernel on every device that it serves, and the interpreter if it is forced."""
    forced = os.environ.get("MASKEDRL_BACKEND", "")
    for device in devices():
        for operator in OPERATORS:
            backends = {native(operator, device), native(operator, device, forced)} - {REFERENCE}
            for backend in sorted(backends):
                if not missing(backend, device):
                    yield device, operator, backend, compare(operator, backend, device, thorough=True)
