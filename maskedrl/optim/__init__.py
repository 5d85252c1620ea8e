"""An optimiser that pays only for the weights in training."""

from maskedrl.optim.masked_adam import MaskedAdam
from maskedrl.optim.penalty import fold_penalty

__all__ = ["MaskedAdam", "fold_penalty"]
