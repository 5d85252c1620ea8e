"""Quantised space alignment (Section 4.1 of the VQ-CD paper)."""

from torch import Tensor, nn

from maskedrl.models.mlp import mlp
from maskedrl.nn import VectorQuantizer


class QuantizedAutoencoder(nn.Module):
    """Maps one task's states or actions, (B, dim), to `latents` codes side by side, (B, latents * code_dim).

    The width of the result does not depend on `dim`, so one diffuser can serve tasks with different spaces.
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
        super().__init__()
        self.features = latents * code_dim
        self.encoder = mlp(dim, hidden, self.features).append(nn.Unflatten(-1, (latents, code_dim)))
        self.quantizer = VectorQuantizer(codes, code_dim, commitment, max_sq_norm, seed=seed)
        self.decoder = mlp(self.features, hidden, dim)

    def encode(self, x: Tensor) -> Tensor:
        """z_q, the codes nearest to the encoder's output z_e."""
        return self.quantizer(self.encoder(x))[0].flatten(-2)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(z)

    def loss(self, x: Tensor) -> Tensor:
        """Equation 2: |x - decode(z_q)|^2 + |sg(z_e) - z_q|^2 + commitment |z_e - sg(z_q)|^2.

        Its constraint |z_q|^2 <= rho is met by calling `quantizer.project_()` after each update.
        """
        quantized, _, code_loss = self.quantizer(self.encoder(x))
        return nn.functional.mse_loss(self.decode(quantized.flatten(-2)), x) + code_loss
