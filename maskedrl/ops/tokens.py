"""What the transformer's operators share. Their activations are (L, C, B): tokens, channels, batch."""

import torch
from torch import Tensor

from maskedrl.ops.backend import OPERATORS, REFERENCE, select
from maskedrl.ops.library import autocast_dtype

# The C++ kernels' vectors run along the batch, and are mostly empty below this.
LEAST_BATCH = 8


def backend_for(operator: str, x: Tensor, *others: Tensor | None) -> str:
    """The back end that runs `operator` on the activation `x` and these other float tensors."""
    backend = select(operator, x.device)
    if backend == "triton" != OPERATORS[operator] or x.dtype == torch.float64 or not x.numel():
        return REFERENCE
    if backend == "cpu" and (
        x.shape[2] < LEAST_BATCH
        or autocast_dtype(x)
        or any(tensor is not None and tensor.dtype != torch.float32 for tensor in (x, *others))
    ):
        return REFERENCE
    return backend


def in_order(tensor: Tensor | None) -> Tensor | None:
    """As the C++ kernels read it."""
    return None if tensor is None else tensor.resolve_neg().contiguous()
