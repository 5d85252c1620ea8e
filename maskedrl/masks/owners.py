"""Random, disjoint and balanced ownership of a weight's entries."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.masks.layout import BLOCK, Layout


def balanced_owners(
    layout: Layout, shares: Sequence[float], seed: int | Sequence[int], free: Tensor | None = None
) -> Tensor:
    """Deal each entry of a weight to at most one task: int16 of the dense shape, -1 for nobody.

    Task i gets the fraction `shares[i]` of the `free` entries (default: all). Entries are dealt in turn, like
    cards, output by output and tap by tap, and then shuffled within each block of 64 inputs. With equal
    shares, every output, every tap of it and every block is thus split evenly to within one entry, which also
    keeps the kernels' loops predictable.
    """
    if not shares or min(shares) < 0 or not sum(shares) <= 1 + 1e-9:
        raise UserError(f"shares must be fractions that add up to at most 1, got {list(shares)}")
    rng = np.random.default_rng(seed)
    shape = (layout.outputs, layout.taps, layout.inputs)
    if free is None:
        is_free, owners = np.ones((1, 1, layout.inputs), bool), _turns(shares, layout.numel).reshape(shape)
    else:
        is_free, owners = layout.by_output(free.cpu()).transpose(1, 2).numpy(), np.full(shape, -1, np.int16)
        owners[is_free] = _turns(shares, int(np.count_nonzero(is_free)))
    for start in range(0, layout.inputs, BLOCK):
        block = slice(start, start + BLOCK)
        owners[..., block] = _shuffle(owners[..., block], is_free[..., block], rng)
    dense = torch.from_numpy(owners).permute((2, 0, 1) if layout.transposed else (0, 2, 1))
    return dense.reshape(layout.shape).contiguous()


def _turns(shares: Sequence[float], count: int) -> np.ndarray:
    """`count` owners in a row, with each task's turns spread evenly along it."""
    if len(set(shares)) == 1 and sum(shares) > 1 - 1e-9:
        rounds = np.tile(np.arange(len(shares), dtype=np.int16), BLOCK)  # NumPy repeats short arrays slowly
        return np.tile(rounds, -(-count // len(rounds)))[:count]
    # A task's k-th turn falls due at (k + 1/2) / share; what no task takes goes to owner -1 in the same way.
    weights = [*shares, max(0.0, 1 - sum(shares))]
    due = [(np.arange(int(np.ceil(weight * count))) + 0.5) / max(weight, 1e-30) for weight in weights]
    owners = np.repeat(np.array([*range(len(shares)), -1], np.int16), [len(times) for times in due])
    return owners[np.argsort(np.concatenate(due), kind="stable")[:count]]


def _shuffle(owners: np.ndarray, is_free: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Permute the free entries along the last axis."""
    if (is_free == is_free[..., :1]).all():  # each row is wholly free, or holds only -1
        return rng.permuted(owners, axis=-1)
    source = np.argsort(~is_free, axis=-1, kind="stable")
    target = np.argsort(rng.random(owners.shape, np.float32) + 2 * ~is_free, axis=-1, kind="stable")
    shuffled = np.empty_like(owners)
    np.put_along_axis(shuffled, target, np.take_along_axis(owners, source, -1), -1)
    return shuffled
