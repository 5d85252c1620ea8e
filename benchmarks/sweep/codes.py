"""`nearest_code` and `VectorQuantizer`. The peers' expanded form of the distance is fast but inexact."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vector_quantize_pytorch import VectorQuantize

from benchmarks.sweep.cases import MOST_FLOATS, MOST_FLOP, Call, Case, size
from maskedrl import ops
from maskedrl.nn import VectorQuantizer


def draw_problem(rng: Random) -> tuple[Tensor, Tensor, str] | None:
    rows, codes, dim = (
        size(rng, 1, 1024) * rng.choice([1, size(rng, 1, 4096)]),
        size(rng, 2, 16384),
        size(rng, 2, 256),
    )
    if 2 * rows * codes * dim > MOST_FLOP or rows * max(codes, dim) > MOST_FLOATS:
        return None
    return torch.randn(rows, dim), torch.randn(codes, dim), f"{rows} vectors, {codes} codes, dimension {dim}"


def same_codes(ours: Any, theirs: Any) -> None:
    """Rounding may cost a peer a few near ties."""
    assert (ours != torch.as_tensor(theirs).flatten()).sum() <= 1 + len(ours) / 100


def search(x: Tensor, codebook: Tensor, norms: Tensor) -> Tensor:
    return torch.addmm(norms, x, codebook.T, alpha=-2).min(1).indices


def their_quantizer(codebook: Tensor, **options: Any) -> VectorQuantize:
    quantizer = VectorQuantize(codebook.shape[1], len(codebook), **options)
    with torch.no_grad():
        quantizer.codebook = codebook
    return quantizer


def faiss_search(x: Tensor, codebook: Tensor) -> Call:
    import faiss  # whose build on PyPI has no use for a GPU

    index, rows = faiss.IndexFlatL2(x.shape[1]), x.numpy()
    index.add(codebook.numpy())
    return lambda: index.search(rows, 1)[1]


def nearest_code(rng: Random) -> Case | None:
    """Each peer prepares the codebook beforehand, untimed."""
    if (drawn := draw_problem(rng)) is None:
        return None
    x, codebook, label = drawn
    quantizer, batch = their_quantizer(codebook).eval(), x[None]
    peers = {"vector-quantize-pytorch": lambda: quantizer(batch)[1]}
    return Case(
        label,
        partial(ops.nearest_code, x, codebook),
        lambda wrap: partial(wrap(search), x, codebook, codebook.square().sum(1)),
        peers | ({"faiss": faiss_search(x, codebook)} if x.is_cpu else {}),
        same_codes,
        lambda seconds: min(seconds.values()),
    )


def quantizer(rng: Random) -> Case | None:
    """A training step's forward and backward. The plain one is the textbook's, which revives no codes."""
    if (drawn := draw_problem(rng)) is None:
        return None
    z, codebook, label = drawn
    z, dy = z[None].requires_grad_(), torch.randn_like(z)[None]
    ours = VectorQuantizer(*codebook.shape)
    ours.codebook.data.copy_(codebook)
    ours.idle.fill_(-(2**62))  # no code dies, so that the sides can agree
    theirs = their_quantizer(
        codebook, commitment_weight=0.25, learnable_codebook=True, ema_update=False, rotation_trick=False
    )
    codebook.requires_grad_()

    def plain(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            index = search(z[0], codebook, codebook.square().sum(1))
        codes = codebook.index_select(0, index)[None]
        loss = F.mse_loss(codes, z.detach()) + 0.25 * F.mse_loss(z, codes.detach())
        return z + (codes - z).detach(), index, loss

    def step(forward: Callable[[Tensor], Any], *parameters: Tensor) -> Call:
        def run() -> Tensor:
            quantized, index, loss = forward(z)
            torch.autograd.grad((quantized, loss), (z, *parameters), (dy, torch.ones_like(loss)))
            return index.flatten()

        return run

    return Case(
        label,
        step(ours, ours.codebook),
        lambda wrap: step(wrap(plain), codebook),
        {"vector-quantize-pytorch": step(theirs, *theirs.parameters())},
        same_codes,
    )
