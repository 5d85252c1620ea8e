"""The baseline: the paper's U-Net in stock layers, and its `mask * weight` form. Nothing here uses maskedrl.

Parameters have the names of an exported TemporalUNet's, so either loads the other's weights.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 5, padding=2)
        self.norm = nn.GroupNorm(8, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.mish(self.norm(self.conv(x)))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = ConvBlock(inputs, outputs), ConvBlock(outputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, shift: Tensor) -> Tensor:
        return self.second(self.first(x) + shift) + self.skip(x)


class Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, resample: nn.Module) -> None:
        super().__init__()
        self.first, self.second = ResidualBlock(inputs, outputs), ResidualBlock(outputs, outputs)
        self.resample = resample

    def forward(self, x: Tensor, shifts: Iterator[Tensor]) -> Tensor:
        return self.second(self.first(x, next(shifts)), next(shifts))


class Conditioner(nn.Module):
    def __init__(self, base: int, shifts: int) -> None:
        super().__init__()
        self.step_up, self.step_down = nn.Linear(base, 4 * base), nn.Linear(4 * base, base)
        self.return_in = nn.Linear(1, base)
        self.return_up, self.return_down = nn.Linear(base, 4 * base), nn.Linear(4 * base, base)
        self.shifts = nn.Linear(2 * base, shifts)
        self.register_buffer("frequencies", torch.linspace(0, -math.log(10000), base // 2).exp(), False)

    def forward(self, step: Tensor, ret: Tensor, keep: Tensor | None) -> Tensor:
        angles = torch.outer(step, self.frequencies)
        when = self.step_down(F.mish(self.step_up(torch.cat([angles.sin(), angles.cos()], 1))))
        wanted = self.return_down(F.mish(self.return_up(F.mish(self.return_in(ret)))))
        return self.shifts(F.mish(torch.cat([when, wanted if keep is None else wanted * keep[:, None]], 1)))


class StockUNet(nn.Module):
    """Called as TemporalUNet is, `condition` and `denoise` included."""

    def __init__(self, features: int = 20, base: int = 128, mults: Sequence[int] = (1, 4, 8)) -> None:
        super().__init__()
        widths = [base * mult for mult in mults]
        shorten = [*(nn.Conv1d(width, width, 3, 2, 1) for width in widths[:-1]), nn.Identity()]
        self.down = nn.ModuleList(map(Level, [features, *widths], widths, shorten))
        self.middle = Level(widths[-1], widths[-1], nn.Identity())
        self.up = nn.ModuleList(
            Level(2 * wide, narrow, nn.ConvTranspose1d(narrow, narrow, 4, 2, 1))
            for wide, narrow in pairwise(widths[::-1])
        )
        self.head, self.output = ConvBlock(widths[0], widths[0]), nn.Conv1d(widths[0], features, 1)
        self.shift_widths = [width for width in (*widths, widths[-1], *widths[-2::-1]) for _ in range(2)]
        self.conditioner = Conditioner(base, sum(self.shift_widths))

    def forward(self, x: Tensor, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.denoise(x, self.condition(step, ret, keep))

    def condition(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.conditioner(step, ret, keep)

    def denoise(self, x: Tensor, condition: Tensor) -> Tensor:
        shifts, skips = iter(condition.unsqueeze(2).split(self.shift_widths, 1)), []
        for level in self.down:
            skips.append(level(x, shifts))
            x = level.resample(skips[-1])
        x = self.middle(x, shifts)
        for level in self.up:
            x = level.resample(level(torch.cat([x, skips.pop()], 1), shifts))
        return self.output(self.head(x))


class TimesMask(nn.Module):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight: Tensor) -> Tensor:
        return self.mask * weight


def times_mask(model: nn.Module, masks: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> nn.Module:
    """A copy of `model` that computes with `mask * weight`, for `masks` by parameter name.

    Float masks are the faster, as no cast is needed; bool masks take less memory.
    """
    model = copy.deepcopy(model)
    for name, mask in masks.items():
        module, _, tensor = name.rpartition(".")
        parametrize.register_parametrization(model.get_submodule(module), tensor, TimesMask(mask.to(dtype)))
    return model
