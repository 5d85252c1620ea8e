"""Whether to compute on packed weights, or expand them and call PyTorch's dense operator.

The choice depends on shapes alone, never on timing, so that results repeat to the bit.
"""

from torch import Tensor

from maskedrl.masks import Layout


def packed_wins(backend: str, x: Tensor, values: Tensor, layout: Layout) -> bool:
    """For a convolution of x (B, C, L)."""
    if backend == "triton":
        # Each tile of 64 columns expands the weights anew, and the plain route only once. The limit is unmeasured.
        return x.shape[0] * x.shape[2] <= 2048
    return True
