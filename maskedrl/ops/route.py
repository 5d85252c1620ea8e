"""Whether to compute on packed weights, or expand them and call PyTorch's dense operator.

The choice depends on shapes alone, never on timing, so that results repeat to the bit.
"""

from torch import Tensor

from maskedrl.masks import Layout


def packed_wins(backend: str, x: Tensor, values: Tensor, layout: Layout) -> bool:
    """For a convolution of x (B, C, L)."""
    return True
