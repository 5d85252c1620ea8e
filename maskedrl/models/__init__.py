"""The networks of VQ-CD: temporal U-Net, diffusion, space alignment and inverse dynamics."""

from maskedrl.models.alignment import QuantizedAutoencoder
from maskedrl.models.diffusion import Diffusion, Sampler
from maskedrl.models.mlp import InverseDynamics
from maskedrl.models.unet import TemporalUNet

__all__ = ["Diffusion", "InverseDynamics", "QuantizedAutoencoder", "Sampler", "TemporalUNet"]
