"""VQ-CD's denoisers, diffusion, space alignment and inverse dynamics, and P2DT's transformer."""

from maskedrl.models.alignment import Autoencoder, QuantizedAutoencoder, VariationalAutoencoder
from maskedrl.models.diffusion import Diffusion, Sampler
from maskedrl.models.mlp import InverseDynamics
from maskedrl.models.mlp_denoiser import MLPDenoiser
from maskedrl.models.transformer import DecisionTransformer
from maskedrl.models.unet import TemporalUNet

__all__ = [
    "Autoencoder",
    "DecisionTransformer",
    "Diffusion",
    "InverseDynamics",
    "MLPDenoiser",
    "QuantizedAutoencoder",
    "Sampler",
    "TemporalUNet",
    "VariationalAutoencoder",
]
