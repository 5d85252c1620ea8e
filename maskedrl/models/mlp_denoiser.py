"""The U-Net's rival in the VQ-CD paper's ablation (Section 5.5): a masked MLP on the flattened sequence."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from maskedrl.models.denoiser import GROUPS, Layers, ResidualBlock, ResidualDenoiser
from maskedrl.models.recording import convolve
from maskedrl.models.unet import unet_weights
from maskedrl.nn import MaskedConv1d

BLOCKS = 3


class MLPDenoiser(ResidualDenoiser):
    """Takes `TemporalUNet`'s arguments, and is as wide as gives it about as many weights as that U-Net.

    Its linear layers are convolutions of kernel 1 at length 1, so that it runs on the U-Net's blocks and
    kernels, and the two differ only in what they assume about time.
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
        layers, flat = Layers(num_tasks, seed), features * horizon
        width = _width(unet_weights(features, base, mults, horizon), flat, base)
        self.blocks = nn.ModuleList(
            ResidualBlock(layers, width if block else flat, width, 1, 1) for block in range(BLOCKS)
        )
        self.output = MaskedConv1d(width, flat, 1, **layers.options(batch_last=False))
        self._add_condition(layers, base)

    def _run_layers(self, x: Tensor, condition: Tensor) -> Tensor:
        return super()._run_layers(x.flatten(1).unsqueeze(2), condition).view(x.shape)

    def _run(self, x: Tensor, shifts: Iterator[Tensor]) -> Tensor:
        for block in self.blocks:
            x = block(x, next(shifts))
        return convolve(self.output, x)


def _width(weights: int, flat: int, base: int) -> int:
    """Solves a width^2 + b width = weights: the hidden layers, then input, skip, output and shifts."""
    a, b = 2 * BLOCKS - 1, 3 * flat + BLOCKS * 2 * base
    width = (math.sqrt(b**2 + 4 * a * weights) - b) / (2 * a)
    # A group of one channel would be normalised to nothing.
    return GROUPS * max(2, round(width / GROUPS))
