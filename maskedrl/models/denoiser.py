"""What the U-Net and the MLP denoiser share: masked residual blocks, and the condition that shifts them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.models.conditioner import Conditioner
from maskedrl.models.recording import convolve, normalise, run_recorded
from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d, MaskedLinear, per_task
from maskedrl.ops.program import can_run

GROUPS = 8


class Layers:
    """Makes a denoiser's layers, each with masks of its own. Activations stay batch-last throughout."""

    def __init__(self, num_tasks: int, seed: int) -> None:
        self.num_tasks = num_tasks
        self.seeds = ((seed, layer) for layer in count())

    def options(self, batch_last: bool = True) -> dict[str, Any]:
        return {"num_tasks": self.num_tasks, "seed": next(self.seeds), "batch_last": batch_last}

    def conv(self, inputs: int, outputs: int, kernel: int, length: int, stride: int = 1) -> nn.Module:
        """For inputs of `length`. Nobody owns a tap that only meets padding."""
        padding = kernel // 2
        live = live_taps(kernel, stride, padding, length)
        return MaskedConv1d(inputs, outputs, kernel, stride, padding, live_taps=live, **self.options())

    def upsample(self, width: int, length: int) -> nn.Module:
        live = live_taps(4, 2, 1, 2 * length)
        return MaskedConvTranspose1d(width, width, 4, 2, 1, live_taps=live, **self.options())

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return MaskedLinear(inputs, outputs, **self.options())


def live_taps(kernel: int, stride: int, padding: int, length: int) -> list[int]:
    starts = range(-padding, length - padding, stride)
    return [tap for tap in range(kernel) if any(0 <= start + tap < length for start in starts)]


def level_widths(base: int, mults: Sequence[float]) -> list[int]:
    return [round(base * mult) for mult in mults]


class ConvBlock(nn.Module):
    """mish(group_norm(conv(x))) + addend."""

    def __init__(self, layers: Layers, inputs: int, outputs: int, kernel: int, length: int) -> None:
        super().__init__()
        self.conv = layers.conv(inputs, outputs, kernel, length)
        self.norm = per_task(nn.GroupNorm(GROUPS, outputs), layers.num_tasks)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        return normalise(self.norm, convolve(self.conv, x), addend)


class ResidualBlock(nn.Module):
    def __init__(self, layers: Layers, inputs: int, outputs: int, kernel: int, length: int) -> None:
        super().__init__()
        self.width = outputs
        self.first = ConvBlock(layers, inputs, outputs, kernel, length)
        self.second = ConvBlock(layers, outputs, outputs, kernel, length)
        self.skip = None if inputs == outputs else layers.conv(inputs, outputs, 1, length)

    def forward(self, x: Tensor, shift: Tensor) -> Tensor:
        return self.second(self.first(x, shift), x if self.skip is None else convolve(self.skip, x))


class ResidualDenoiser(nn.Module, ABC):
    """Denoises a sequence (B, features, horizon), given its diffusion step (B,) and a return (B, 1).

    The step and the return reach each residual block as a shift per channel. A subclass builds its blocks,
    in the order in which they run, and then calls `_add_condition`.
    """

    def __init__(self, features: int, base: int, mults: Sequence[float], horizon: int) -> None:
        super().__init__()
        self.widths = level_widths(base, mults)
        if (
            not mults
            or min(features, base, horizon, *self.widths) < 1
            or base % 2
            or any(width % GROUPS for width in self.widths)
        ):
            raise UserError(
                "a denoiser needs positive sizes, an even base, and widths base * mults divisible by "
                f"{GROUPS}; got {base=}, {mults=}"
            )
        self.features, self.horizon = features, horizon

    def _add_condition(self, layers: Layers, base: int) -> None:
        self.shift_widths = [block.width for block in self.modules() if isinstance(block, ResidualBlock)]
        self.conditioner = Conditioner(layers.linear, base, sum(self.shift_widths))

    def forward(self, x: Tensor, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.denoise(x, self.condition(step, ret, keep))

    def condition(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        """Every block's shift, side by side: (B, S). Where `keep` (B,) is zero, the return is left out.

        It does not depend on the sequence, so a sampler can compute it once for all its steps.
        """
        if step.dim() != 1 or ret.shape != (step.shape[0], 1):
            raise UserError(
                f"expected steps (B,) and returns (B, 1), got {tuple(step.shape)} and {tuple(ret.shape)}"
            )
        return self.conditioner(step, ret, keep)

    def denoise(self, x: Tensor, condition: Tensor) -> Tensor:
        if x.shape != (condition.shape[0], self.features, self.horizon):
            expected = (condition.shape[0], self.features, self.horizon)
            raise UserError(f"expected a sequence (B, features, horizon) = {expected}, got {tuple(x.shape)}")
        return self._run_layers(x, condition)

    def _run_layers(self, x: Tensor, condition: Tensor) -> Tensor:
        # Splitting along the outermost axis in memory keeps gradients batch-last too.
        rows = condition.t().contiguous().unsqueeze(1)
        if can_run(x, condition):
            y = run_recorded(self, self._run, x, rows.permute(2, 0, 1), self.shift_widths)
            if y is not None:
                return y
        return self._run(x, iter([shift.permute(2, 0, 1) for shift in rows.split(self.shift_widths)]))

    @abstractmethod
    def _run(self, x: Tensor, shifts: Iterator[Tensor]) -> Tensor:
        """The network itself, in a form that can be recorded. `shifts` yields each block's (B, width, 1)."""
