"""From the diffusion step and the return to a shift for each channel of a denoiser's blocks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from maskedrl.models.recording import activate, convolve, join, run_recorded, take
from maskedrl.ops.program import can_run


class Conditioner(nn.Module):
    """An MLP on sinusoids of the step, an MLP on the return, and one product from both to all shifts."""

    frequencies: Tensor

    def __init__(self, linear: Callable[[int, int], nn.Module], base: int, shifts: int) -> None:
        super().__init__()
        self.base = base
        frequencies = torch.linspace(0, -math.log(10000), base // 2).exp()
        self.register_buffer("frequencies", frequencies[:, None], persistent=False)
        self.step_up, self.step_down = linear(base, 4 * base), linear(4 * base, base)
        self.return_in = linear(1, base)
        self.return_up, self.return_down = linear(base, 4 * base), linear(4 * base, base)
        self.shifts = linear(2 * base, shifts)

    def forward(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        """(B,), (B, 1), (B,) -> (B, shifts). Where `keep` is zero, the return is left out."""
        angles = self.frequencies * step
        gate = torch.ones_like(angles[0]) if keep is None else (keep != 0).to(angles.dtype)
        given = torch.cat([angles.sin(), angles.cos(), gate[None]]).t()
        # A layer with one input has nothing to mask, so it is dense and stays outside the program.
        wanted, widths = self.return_in(ret), [self.base, 1]
        if can_run(wanted, given):
            shifts = run_recorded(self, self._run, wanted.unsqueeze(2), given.unsqueeze(2), widths)
            if shifts is not None:
                return shifts.squeeze(2)
        return self._run(wanted, iter(given.split(widths, 1)))

    def _run(self, wanted: Any, given: Iterator[Any]) -> Any:
        when = take(wanted, next(given), self.base)
        when = convolve(self.step_down, activate(convolve(self.step_up, when)))
        wanted = convolve(self.return_down, activate(convolve(self.return_up, activate(wanted))))
        return convolve(self.shifts, join(activate(when), activate(wanted, next(given))))
