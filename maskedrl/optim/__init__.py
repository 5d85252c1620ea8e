"""An optimiser that pays only for the weights in training."""

from maskedrl.optim.masked_adam import MaskedAdam

__all__ = ["MaskedAdam"]
