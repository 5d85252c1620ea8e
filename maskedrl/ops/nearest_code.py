"""The nearest code to each vector, without a distance matrix."""

import math

import torch
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.ops.backend import REFERENCE, select
from maskedrl.ops.library import kernel

# The reference holds this many differences at a time, or one row's if that is more.
_CHUNK = 2**22


def nearest_code(x: Tensor, codebook: Tensor) -> Tensor:
    """argmin over k of |x - codebook[k]|^2: (..., D), (K, D) -> (...), or (G, N, D), (G, K, D) -> (G, N).

    It matches a float64 search up to float32's rounding of the true distance, under autocast too. Ties go to
    the lowest index. A code that holds NaN or infinity is never chosen, and a vector that does gets -1.
    """
    _check(x, codebook)
    backend = select("nearest_code", x.device)
    if backend != REFERENCE and x.dtype is not torch.float64 and codebook.dtype is not torch.float64:
        return _nearest_code(backend, x.float().contiguous(), codebook.float().contiguous())[0]
    rows, codes = (x, codebook) if codebook.ndim == 3 else (x.reshape(1, -1, x.shape[-1]), codebook[None])
    return nearest_code_reference(rows.detach(), codes.detach()).view(x.shape[:-1])


def nearest_code_reference(x: Tensor, codebook: Tensor) -> Tensor:
    """(G, N, D), (G, K, D) -> (G, N)."""
    dtype = torch.float32 if x.device.type == "mps" else torch.float64  # Apple's GPUs have no float64
    codes, found = codebook.to(dtype)[:, None], []
    for rows in x.split(max(1, _CHUNK // max(1, codebook.numel())), dim=1):
        distances = (rows.to(dtype)[:, :, None] - codes).square().sum(-1)
        least, index = distances.nan_to_num(math.inf, math.inf).min(-1)
        found.append(index.where(least < math.inf, -1))
    return torch.cat(found, dim=1)


@kernel("nearest_code", "Tensor x, Tensor codebook")
def _nearest_code(x: Tensor, codebook: Tensor) -> tuple[Tensor]:
    *rows, _ = x.shape
    # PyTorch parses a lone number faster than a list, by a tenth of a small search.
    return (x.new_empty(rows[0] if len(rows) == 1 else rows, dtype=torch.int64),)


def _check(x: Tensor, codebook: Tensor) -> None:
    rows, codes = x.shape, codebook.shape
    paired = len(rows) > 0 if len(codes) == 2 else len(codes) == len(rows) == 3 and codes[0] == rows[0]
    if not (paired and rows[-1] == codes[-1] > 0 and codes[-2] > 0):
        raise UserError(
            "nearest_code takes shapes (..., D) and (K, D), or (G, N, D) and (G, K, D), "
            f"with K and D positive; got {tuple(x.shape)} and {tuple(codebook.shape)}"
        )
    if not (x.is_floating_point() and codebook.is_floating_point()):
        raise UserError(f"nearest_code takes floating-point tensors, not {x.dtype} and {codebook.dtype}")
    if x.device != codebook.device:
        raise UserError(f"x is on {x.device} and the codebook on {codebook.device}; move them to one device")
