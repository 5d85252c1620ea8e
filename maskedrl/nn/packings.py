"""Whether saved tensors can be a masked weight's values and mask."""

import torch
from torch import Tensor

from maskedrl.masks import Layout, pack_bits, unpack_bits


def is_packing(values: Tensor, bits: Tensor, layout: Layout) -> bool:
    """The kernels trust that each bit has an input channel and a value."""
    if values.dim() != 1 or bits.dtype != torch.int64:
        return False
    mask = unpack_bits(bits, layout)
    return int(mask.count_nonzero()) <= len(values) and torch.equal(pack_bits(mask, layout), bits)


def can_load(values: Tensor, bits: Tensor, old_values: Tensor, old_bits: Tensor, layout: Layout) -> bool:
    """Whether the two can take the old ones' place. Only a change of length costs a full check."""
    if bits.dtype != torch.int64 or bits.shape != old_bits.shape:
        return False
    return values.shape == old_values.shape or bits.is_meta or is_packing(values, bits, layout)
