"""Whether to compute on packed weights, or expand them and call PyTorch's dense operator.

The choice depends on shapes alone, never on timing, so that results repeat to the bit.
"""

from torch import Tensor

from maskedrl.masks import Layout


def packed_wins(backend: str, columns: int, owned: int, layout: Layout) -> bool:
    """For an input of B x L `columns`, and `owned` packed values."""
    if backend == "triton":
        # Each tile of columns expands the weights anew, the plain route only once. The limit is unmeasured.
        return columns <= 2048
    # PyTorch's dense kernels run near the machine's peak on large products, at about twice ours per weight.
    large = layout.inputs * layout.outputs >= 64 * 64 and columns >= 512
    return not (large and owned > 0.6 * layout.numel)


def packing_wins(x: Tensor, layout: Layout) -> bool:
    """Whether a dense weight is worth packing for one call on the CPU."""
    return x.numel() * layout.outputs * layout.taps >= 50_000
