"""The temporal U-Net of Diffuser (Janner et al., 2022) that VQ-CD denoises with, on masked layers."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d, MaskedLinear, per_task
from maskedrl.ops import group_norm_mish

GROUPS = 8
KERNEL = 5


class _Layers:
    """Makes the U-Net's layers, each with masks of its own. Activations stay batch-last throughout."""

    def __init__(self, num_tasks: int, seed: int) -> None:
        self.num_tasks = num_tasks
        self.seeds = ((seed, layer) for layer in count())

    def options(self, batch_last: bool = True) -> dict[str, Any]:
        return {"num_tasks": self.num_tasks, "seed": next(self.seeds), "batch_last": batch_last}

    def conv(self, inputs: int, outputs: int, kernel: int, length: int, stride: int = 1) -> nn.Module:
        """For inputs of `length`. Nobody owns a tap that only meets padding."""
        padding = kernel // 2
        live = _live_taps(kernel, stride, padding, length)
        return MaskedConv1d(inputs, outputs, kernel, stride, padding, live_taps=live, **self.options())

    def upsample(self, width: int, length: int) -> nn.Module:
        live = _live_taps(4, 2, 1, 2 * length)
        return MaskedConvTranspose1d(width, width, 4, 2, 1, live_taps=live, **self.options())

    def mlp(self, *widths: int) -> nn.Sequential:
        layers = [(MaskedLinear(*pair, **self.options()), nn.Mish()) for pair in pairwise(widths)]
        return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def _live_taps(kernel: int, stride: int, padding: int, length: int) -> list[int]:
    starts = range(-padding, length - padding, stride)
    return [tap for tap in range(kernel) if any(0 <= start + tap < length for start in starts)]


class ConvBlock(nn.Module):
    """mish(group_norm(conv(x))) + addend."""

    def __init__(self, layers: _Layers, inputs: int, outputs: int, length: int) -> None:
        super().__init__()
        self.conv = layers.conv(inputs, outputs, KERNEL, length)
        self.norm = per_task(nn.GroupNorm(GROUPS, outputs), layers.num_tasks)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        norm = self.norm
        return group_norm_mish(self.conv(x), GROUPS, norm.weight, norm.bias, norm.eps, addend)


class ResidualBlock(nn.Module):
    def __init__(self, layers: _Layers, inputs: int, outputs: int, length: int) -> None:
        super().__init__()
        self.width = outputs
        self.first = ConvBlock(layers, inputs, outputs, length)
        self.second = ConvBlock(layers, outputs, outputs, length)
        self.skip = None if inputs == outputs else layers.conv(inputs, outputs, 1, length)

    def forward(self, x: Tensor, shift: Tensor) -> Tensor:
        return self.second(self.first(x, shift), x if self.skip is None else self.skip(x))


class Level(nn.Module):
    """Two residual blocks, and then an optional change of length."""

    def __init__(
        self, layers: _Layers, inputs: int, outputs: int, length: int, resample: nn.Module | None
    ) -> None:
        super().__init__()
        self.first = ResidualBlock(layers, inputs, outputs, length)
        self.second = ResidualBlock(layers, outputs, outputs, length)
        self.resample = resample

    def forward(self, x: Tensor, shifts: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        """The result, and the same before its length changed."""
        x = self.second(self.first(x, next(shifts)), next(shifts))
        return x if self.resample is None else self.resample(x), x


class TemporalUNet(nn.Module):
    """Denoises a sequence (B, features, horizon), given its diffusion step (B,) and a return (B, 1).

    Level i has `base * mults[i]` channels at length `horizon / 2**i`. The step and the return reach each
    residual block as a shift per channel. Masks come from `seed`, and initial weights from torch's generator.
    """

    frequencies: Tensor

    def __init__(
        self,
        features: int,
        base: int = 128,
        mults: Sequence[int] = (1, 4, 8),
        horizon: int = 8,
        num_tasks: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not mults or min(features, base, horizon, *mults) < 1 or base % GROUPS:
            raise UserError(
                f"a U-Net needs positive sizes and a base divisible by {GROUPS}; got {base=}, {mults=}"
            )
        if horizon % 2 ** (len(mults) - 1):
            raise UserError(
                f"{len(mults)} levels need a horizon divisible by {2 ** (len(mults) - 1)}, got {horizon}"
            )
        self.features, self.horizon = features, horizon
        layers = _Layers(num_tasks, seed)
        widths = [base * mult for mult in mults]
        lengths = [horizon >> level for level in range(len(mults))]

        self.down = nn.ModuleList()
        for inputs, width, length in zip([features, *widths], widths, lengths, strict=False):
            resample = layers.conv(width, width, 3, length, stride=2) if length != lengths[-1] else None
            self.down.append(Level(layers, inputs, width, length, resample))
        self.middle = Level(layers, widths[-1], widths[-1], lengths[-1], None)
        self.up = nn.ModuleList(
            Level(layers, 2 * wide, narrow, length, layers.upsample(narrow, length))
            for (wide, narrow), length in zip(pairwise(widths[::-1]), lengths[::-1], strict=False)
        )
        self.head = ConvBlock(layers, widths[0], widths[0], horizon)
        self.output = MaskedConv1d(widths[0], features, 1, **layers.options(batch_last=False))

        frequencies = torch.linspace(0, -math.log(10000), base // 2).exp()
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.step_mlp = layers.mlp(base, 4 * base, base)
        self.return_mlp = layers.mlp(1, base, 4 * base, base)
        # All blocks' shifts come from one product.
        self.shift_widths = [block.width for block in self.modules() if isinstance(block, ResidualBlock)]
        self.shifts = MaskedLinear(2 * base, sum(self.shift_widths), **layers.options())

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
        angles = step[:, None] * self.frequencies
        wanted = self.return_mlp(ret)
        if keep is not None:
            wanted = wanted * keep[:, None].to(wanted.dtype)
        when = self.step_mlp(torch.cat([angles.sin(), angles.cos()], 1))
        return self.shifts(F.mish(torch.cat([when, wanted], 1)))

    def denoise(self, x: Tensor, condition: Tensor) -> Tensor:
        if x.shape != (condition.shape[0], self.features, self.horizon):
            expected = (condition.shape[0], self.features, self.horizon)
            raise UserError(f"expected a sequence (B, features, horizon) = {expected}, got {tuple(x.shape)}")
        # Splitting and joining along the outermost axis in memory keeps gradients batch-last too.
        rows = condition.t().contiguous().unsqueeze(1).split(self.shift_widths)
        shifts = iter([shift.permute(2, 0, 1) for shift in rows])
        skips = []
        for level in self.down:
            x, skip = level(x, shifts)
            skips.append(skip)
        x, _ = self.middle(x, shifts)
        for level in self.up:
            joined = torch.cat([x.permute(1, 2, 0), skips.pop().permute(1, 2, 0)]).permute(2, 0, 1)
            x, _ = level(joined, shifts)
        return self.output(self.head(x))
