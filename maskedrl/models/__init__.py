"""VQ-CD's U-Net, diffusion, space alignment and inverse dynamics, and P2DT's transformer."""

from maskedrl.models.alignment import QuantizedAutoencoder
from maskedrl.models.diffusion import Diffusion, Sampler
from maskedrl.models.mlp import InverseDynamics
from maskedrl.models.transformer import DecisionTransformer
from maskedrl.models.unet import TemporalUNet

__all__ = [
    "DecisionTransformer",
    "Diffusion",
    "InverseDynamics",
    "QuantizedAutoencoder",
    "Sampler",
    "TemporalUNet",
]
