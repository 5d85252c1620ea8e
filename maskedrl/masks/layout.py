"""The packed form of one task's share of a weight, the same in files and on every back end.

`bits` is int64 (T taps, blocks of 64 input channels, O outputs): bit i of a word says whether the task owns
input channel 64 * block + i. `values` is flat and follows the set bits in that order, lowest bit first.
Entries of `values` past the last set bit are ignored.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64


@dataclass(frozen=True)
class Layout:
    """A dense weight of `shape`: (O, C, *kernel), or (C, O, *kernel) if `transposed`."""

    shape: tuple[int, ...]
    transposed: bool = False
    # Stored, since every call of a layer reads them.
    outputs: int = field(init=False, repr=False)
    inputs: int = field(init=False, repr=False)
    taps: int = field(init=False, repr=False)
    numel: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        first, second, *kernel = self.shape
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "outputs", second if self.transposed else first)
        object.__setattr__(self, "inputs", first if self.transposed else second)
        object.__setattr__(self, "taps", math.prod(kernel))
        object.__setattr__(self, "numel", math.prod(self.shape))

    @property
    def blocks(self) -> int:
        return -(-self.inputs // BLOCK)

    def by_output(self, dense: Tensor) -> Tensor:
        """`dense` as (O, C, T)."""
        dense = dense.reshape(*self.shape[:2], self.taps)
        return dense.transpose(0, 1) if self.transposed else dense

    def to_blocks(self, dense: Tensor) -> Tensor:
        """`dense` in packing order, (T, blocks, O, 64), with zeros past the last input channel."""
        padded = F.pad(self.by_output(dense), (0, 0, 0, self.blocks * BLOCK - self.inputs))
        return padded.reshape(self.outputs, self.blocks, BLOCK, self.taps).permute(3, 1, 0, 2)

    def from_blocks(self, blocked: Tensor) -> Tensor:
        """The inverse of `to_blocks`."""
        padded = blocked.permute(2, 1, 3, 0).reshape(self.outputs, self.blocks * BLOCK, self.taps)
        dense = padded.narrow(1, 0, self.inputs)
        return (dense.transpose(0, 1) if self.transposed else dense).reshape(self.shape).contiguous()


def pack_bits(mask: Tensor, layout: Layout) -> Tensor:
    """The words of a bool mask of the dense shape."""
    flags = layout.to_blocks(mask).flatten().view(torch.int64)
    # The product moves the low bit of each of eight bytes into the top byte.
    octets = ((flags * 0x0102040810204080) >> 56).to(torch.uint8)
    return octets.view(torch.int64).view(layout.taps, layout.blocks, layout.outputs)


def blocked_mask(bits: Tensor) -> Tensor:
    """The bool mask in packing order, (T, blocks, O, 64)."""
    shifts = torch.arange(8, device=bits.device)
    octets = (bits.unsqueeze(-1) >> 8 * shifts).to(torch.uint8)
    return ((octets.unsqueeze(-1) >> shifts.to(torch.uint8)) & 1).bool().flatten(-2)


def unpack_bits(bits: Tensor, layout: Layout) -> Tensor:
    """The bool mask of the dense shape."""
    return layout.from_blocks(blocked_mask(bits))


def pack_values(dense: Tensor, mask: Tensor, layout: Layout) -> Tensor:
    """The entries of `dense` under `mask`, in packing order."""
    return layout.to_blocks(dense).masked_select(layout.to_blocks(mask))
