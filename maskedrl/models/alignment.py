"""Space alignment (Section 4.1 of the VQ-CD paper), and the plainer autoencoders of its ablation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.models.mlp import MLP
from maskedrl.nn import VectorQuantizer


class Autoencoder(nn.Module):
    """Maps one task's states or actions, (B, dim), to (B, features) and back.

    The width of the result does not depend on `dim`, so one diffuser can serve tasks with different spaces.
    """

    outputs_per_feature = 1

    def __init__(self, dim: int, features: int, *, hidden: int = 256) -> None:
        super().__init__()
        self.features = features
        self.encoder = MLP(dim, hidden, self.outputs_per_feature * features)
        self.decoder = MLP(features, hidden, dim)

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder(x)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(z)

    def loss(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """|x - decode(z)|^2, plus the bottleneck's penalty. Each term is a mean over its elements."""
        z, penalty = self._bottleneck(x, generator)
        return F.mse_loss(self.decode(z), x) + penalty

    def constrain(self) -> None:
        """Call after each update."""

    def freeze(self) -> None:
        """Call when training is over."""
        self.requires_grad_(False)

    def _bottleneck(self, x: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor | float]:
        """What the decoder sees in training, and the penalty on it."""
        return self.encode(x), 0.0


class VariationalAutoencoder(Autoencoder):
    """Trains on z ~ N(mean, std^2) with the penalty kl_weight KL(z | N(0, 1)), and encodes to the mean."""

    outputs_per_feature = 2

    def __init__(self, dim: int, features: int, *, hidden: int = 256, kl_weight: float = 0.01) -> None:
        super().__init__(dim, features, hidden=hidden)
        self.kl_weight = kl_weight

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder(x)[..., : self.features]

    def _bottleneck(self, x: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        mean, log_std = self.encoder(x).chunk(2, -1)
        # An outlying row must not overflow the variance.
        log_std = log_std.clamp(max=5)
        std, noise = log_std.exp(), torch.randn(mean.shape, generator=generator, device=mean.device)
        divergence = (mean.square() + std.square() - 1) / 2 - log_std
        return mean + std * noise, self.kl_weight * divergence.mean()


class QuantizedAutoencoder(Autoencoder):
    """Encodes to z_q, the `latents` codes nearest to the encoder's output z_e, side by side.

    The loss is Equation 2: |x - decode(z_q)|^2 + |sg(z_e) - z_q|^2 + commitment |z_e - sg(z_q)|^2.
    `constrain` meets its condition |z_q|^2 <= rho.
    """

    def __init__(
        self,
        dim: int,
        latents: int,
        *,
        code_dim: int = 2,
        codes: int = 512,
        hidden: int = 256,
        commitment: float = 0.25,
        max_sq_norm: float = 3.0,
        seed: int = 0,
    ) -> None:
        super().__init__(dim, latents * code_dim, hidden=hidden)
        self.latents = latents
        self.quantizer = VectorQuantizer(codes, code_dim, commitment, max_sq_norm, seed=seed)

    def encode(self, x: Tensor) -> Tensor:
        return self._bottleneck(x, None)[0]

    def constrain(self) -> None:
        self.quantizer.project_()

    def freeze(self) -> None:
        super().freeze()
        self.quantizer.freeze()

    def _bottleneck(self, x: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        quantized, _, code_loss = self.quantizer(self.encoder(x).unflatten(-1, (self.latents, -1)))
        return quantized.flatten(-2), code_loss
