"""Who owns which weight, and how a task's share is packed."""

from maskedrl.masks.layout import BLOCK, Layout, pack_bits, pack_values, unpack_bits
from maskedrl.masks.owners import balanced_owners

__all__ = ["BLOCK", "Layout", "balanced_owners", "pack_bits", "pack_values", "unpack_bits"]
