"""Denoising diffusion over sequences whose first state is given (Section 3.2 of the VQ-CD paper).

Sequences are (B, F, H): batch, features, horizon. Steps k count from 0, the least noisy.
"""

import math
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.models.recording import unchanging

Target = Literal["noise", "clean"]


class Denoiser(Protocol):
    """A network split where its condition enters, so that a sampler can prepare every step's once."""

    def condition(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        """(B,), (B, 1), (B,) -> (B, S). The return is dropped where `keep` is false."""

    def denoise(self, x: Tensor, shifts: Tensor, /) -> Tensor:
        """(B, F, H), (B, S) -> (B, F, H)."""


class Padded:
    """Lets a denoiser of `width` features serve sequences that fill only its `columns` (F,).

    The other columns are zero going in and dropped coming out, so they take neither noise nor loss.
    """

    def __init__(self, net: Denoiser, columns: Tensor, width: int) -> None:
        self.net, self.columns, self.width = net, columns, width

    def condition(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.net.condition(step, ret, keep)

    def denoise(self, x: Tensor, shifts: Tensor, /) -> Tensor:
        wide = x.new_zeros(len(x), self.width, x.shape[2]).index_copy(1, self.columns, x)
        return self.net.denoise(wide, shifts).index_select(1, self.columns)


class Told:
    """Tells a denoiser that serves several tasks which one this is, by an `embedding` (S,) of the task.

    Joining a one-hot task to the condition would add just such a vector to the shifts.
    """

    def __init__(self, net: Denoiser, embedding: Tensor) -> None:
        self.net, self.embedding = net, embedding

    def condition(self, step: Tensor, ret: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.net.condition(step, ret, keep) + self.embedding

    def denoise(self, x: Tensor, shifts: Tensor, /) -> Tensor:
        return self.net.denoise(x, shifts)


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of `values` where `valid`, or 0 if nowhere. Unlike indexing, it never waits for the device."""
    return (values * valid).sum() / valid.sum().clamp(min=1)


def cosine_schedule(steps: int) -> Tensor:
    """The products alpha_bar_k of (1 - beta_k), (steps,) in float64 (Nichol and Dhariwal, 2021)."""
    time = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
    curve = torch.cos((time + 0.008) / 1.008 * math.pi / 2) ** 2
    return (curve[1:] / curve[:-1]).clamp(min=0.001).cumprod(0)


def strided_steps(steps: int, count: int) -> list[int]:
    """`count` evenly spaced steps, noisiest first: 180, 160, ..., 0 for 10 of 200.

    Sampling starts from pure noise, so however few the steps, the first lies in the noisiest tenth.
    """
    if not 1 <= count <= steps:
        raise UserError(f"the number of sampling steps must be between 1 and {steps}, not {count}")
    first = steps - max(1, steps // max(count, 10))
    return [first * i // (count - 1) for i in reversed(range(count))] if count > 1 else [first]


class Diffusion(nn.Module):
    """The forward process x_k = sqrt(alpha_bar_k) x_0 + sqrt(1 - alpha_bar_k) eps, and the training loss.

    The denoiser predicts eps (`target="noise"`, Equation 1) or x_0 (`target="clean"`).
    """

    scales: Tensor

    def __init__(self, steps: int = 200, target: Target = "noise") -> None:
        super().__init__()
        if target not in ("noise", "clean"):
            raise UserError(f"the target must be 'noise' or 'clean', not {target!r}")
        self.steps, self.target = steps, target
        alpha_bar = cosine_schedule(steps)
        scales = torch.stack([alpha_bar, 1 - alpha_bar], 1).sqrt().float()
        self.register_buffer("scales", scales[..., None, None], persistent=False)

    def loss(
        self,
        net: Denoiser,
        clean: Tensor,
        valid: Tensor,
        ret: Tensor,
        dropout: float,
        generator: torch.Generator,
        given: int | None = None,
    ) -> Tensor:
        """Equation 1 on sequences (B, F, H) with returns (B, 1), each dropped with probability `dropout`.

        Slot 0 stays clean, as it is when acting, and carries no loss. Nor do slots where `valid` (B, H) is
        false, which lie past the end of an episode.

        With `given`, only that many leading features of slot 0 stay clean. The rest of it is the action
        to take, whose error counts as much as that of all later slots together.
        """
        predicted, wanted = self.predict(net, clean, ret, dropout, generator, given)
        errors = (predicted - wanted).square()
        later = masked_mean(errors.mean(1)[:, 1:], valid[:, 1:])
        return later if given in (None, clean.shape[1]) else later + errors[:, given:, 0].mean()

    def predict(
        self,
        net: Denoiser,
        clean: Tensor,
        ret: Tensor,
        dropout: float,
        generator: torch.Generator,
        given: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The denoiser's output for `clean` at random steps, and its target. See `loss`."""
        batch, device = len(clean), clean.device
        step = torch.randint(self.steps, (batch,), generator=generator, device=device)
        keep = torch.rand(batch, generator=generator, device=device) >= dropout
        noise = torch.randn(clean.shape, generator=generator, device=device)
        signal, sigma = self.scales[step].unbind(1)
        noisy = torch.addcmul(signal * clean, sigma, noise)
        noisy[:, :given, 0] = clean[:, :given, 0]
        predicted = net.denoise(noisy, net.condition(step, ret, keep))
        return predicted, noise if self.target == "noise" else clean


class Sampler:
    """The reverse process with classifier-free guidance, for the weights that `net` has now.

    Each step estimates x_0 and eps from the guided prediction f(none) + guidance (f(ret) - f(none)), then
    moves to the next step j (Song et al., 2020):

        x_j = sqrt(alpha_bar_j) x_0 + sqrt(1 - alpha_bar_j - sigma^2) eps + sigma z,
        sigma^2 = eta^2 (1 - alpha_bar_j) / (1 - alpha_bar_k) (1 - alpha_bar_k / alpha_bar_j).

    `eta=0` is DDIM; `eta=1` over all steps is DDPM. `ret=None` samples without a condition. The starting
    noise is scaled by `temperature`, and estimates of x_0 are clamped to +-`clip`.
    """

    def __init__(
        self,
        diffusion: Diffusion,
        net: Denoiser,
        horizon: int,
        *,
        steps: int = 10,
        eta: float = 0.0,
        ret: float | None = None,
        guidance: float = 1.2,
        temperature: float = 1.0,
        clip: float = 6.0,
    ) -> None:
        self.net, self.horizon, self.target = net, horizon, diffusion.target
        self.eta, self.guidance, self.temperature, self.clip = eta, guidance, temperature, clip
        visited = strided_steps(diffusion.steps, steps)
        self.alpha_bar = [*cosine_schedule(diffusion.steps)[visited].tolist(), 1.0]

        # At a weight of 0 or 1 one of the two predictions cancels, which halves the batch.
        branches = [False] if ret is None or guidance == 0 else [True] if guidance == 1 else [False, True]
        device = diffusion.scales.device
        step = torch.tensor(visited, device=device).repeat_interleave(len(branches))
        keep = torch.tensor(branches * steps, device=device)
        with torch.no_grad():
            shifts = net.condition(step, torch.full((len(step), 1), ret or 0.0, device=device), keep)
        self.shifts = shifts.unflatten(0, (steps, len(branches)))

    @torch.no_grad()
    @unchanging()
    def __call__(self, first: Tensor, generator: torch.Generator, features: int | None = None) -> Tensor:
        """Sequences (B, F, H) whose slot 0 begins with `first` (B, G). F is `features`, or else G."""
        batch, given = first.shape

        def noise() -> Tensor:
            return torch.randn(
                (batch, features or given, self.horizon), generator=generator, device=first.device
            )

        x = noise().mul_(self.temperature)
        x[:, :given, 0] = first
        for shifts, now, then in zip(self.shifts, self.alpha_bar, self.alpha_bar[1:], strict=False):
            clean = self._predict(x, shifts)
            if self.target == "noise":
                clean = torch.add(x, clean, alpha=-math.sqrt(1 - now)).div_(math.sqrt(now))
            variance = self.eta**2 * (1 - then) / (1 - now) * (1 - now / then)
            # With eps = (x - sqrt(now) x_0) / sqrt(1 - now), the step is linear in x and x_0.
            carried = math.sqrt(max(1 - then - variance, 0) / (1 - now))
            gained = math.sqrt(then) - carried * math.sqrt(now)
            x.mul_(carried).add_(clean.clamp(-self.clip, self.clip), alpha=gained)
            if variance:
                x.add_(noise(), alpha=math.sqrt(variance))
            x[:, :given, 0] = first
        return x

    def _predict(self, x: Tensor, shifts: Tensor) -> Tensor:
        rows = shifts.t()[..., None].expand(-1, -1, len(x)).flatten(1).t()  # batch-last, as kernels want it
        if len(shifts) == 1:
            return self.net.denoise(x, rows)
        free, conditioned = self.net.denoise(torch.cat([x, x]), rows).chunk(2)
        return torch.lerp(free, conditioned, self.guidance)
