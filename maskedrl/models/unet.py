"""The temporal U-Net of Diffuser (Janner et al., 2022) that VQ-CD denoises with, on masked layers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.models.denoiser import (
    ConvBlock,
    Layers,
    ResidualBlock,
    ResidualDenoiser,
    level_widths,
    live_taps,
)
from maskedrl.models.recording import convolve, join
from maskedrl.nn import MaskedConv1d

KERNEL = 5


class Level(nn.Module):
    """Two residual blocks, and then an optional change of length."""

    def __init__(
        self, layers: Layers, inputs: int, outputs: int, length: int, resample: nn.Module | None
    ) -> None:
        super().__init__()
        self.first = ResidualBlock(layers, inputs, outputs, KERNEL, length)
        self.second = ResidualBlock(layers, outputs, outputs, KERNEL, length)
        self.resample = resample

    def forward(self, x: Tensor, shifts: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        """The result, and the same before its length changed."""
        x = self.second(self.first(x, next(shifts)), next(shifts))
        return x if self.resample is None else convolve(self.resample, x), x


class TemporalUNet(ResidualDenoiser):
    """Denoises a sequence (B, features, horizon), given its diffusion step (B,) and a return (B, 1).

    Level i has `base * mults[i]` channels at length `horizon / 2**i`. Masks come from `seed`, and initial
    weights from torch's generator.
    """

    def __init__(
        self,
        features: int,
        base: int = 128,
        mults: Sequence[float] = (1, 4, 8),
        horizon: int = 8,
        num_tasks: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(features, base, mults, horizon)
        if horizon % 2 ** (len(mults) - 1):
            raise UserError(
                f"{len(mults)} levels need a horizon divisible by {2 ** (len(mults) - 1)}, got {horizon}"
            )
        layers = Layers(num_tasks, seed)
        widths = self.widths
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
        self.head = ConvBlock(layers, widths[0], widths[0], KERNEL, horizon)
        self.output = MaskedConv1d(widths[0], features, 1, **layers.options(batch_last=False))
        self._add_condition(layers, base)

    def _run(self, x: Tensor, shifts: Iterator[Tensor]) -> Tensor:
        skips = []
        for level in self.down:
            x, skip = level(x, shifts)
            skips.append(skip)
        x, _ = self.middle(x, shifts)
        for level in self.up:
            x, _ = level(join(x, skips.pop()), shifts)
        return convolve(self.output, self.head(x))


def unet_weights(features: int, base: int, mults: Sequence[float], horizon: int) -> int:
    """The weights in a `TemporalUNet`'s convolutions and shifts, counted without building it."""
    widths = level_widths(base, mults)
    lengths = [max(1, horizon >> level) for level in range(len(mults))]

    def taps(length: int) -> int:
        return len(live_taps(KERNEL, 1, KERNEL // 2, length))

    def level(inputs: int, width: int, length: int) -> int:
        return width * (taps(length) * (inputs + 3 * width) + inputs * (inputs != width) + 4 * base)

    down = sum(map(level, [features, *widths], widths, lengths))
    up = sum(map(level, [2 * width for width in widths[1:]], widths, lengths[1:]))
    resampling = (3 + 4) * sum(width**2 for width in widths[:-1])
    head = widths[0] * (taps(horizon) * widths[0] + features)
    return down + level(widths[-1], widths[-1], lengths[-1]) + up + resampling + head
