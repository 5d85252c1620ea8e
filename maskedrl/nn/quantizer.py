"""Vector quantisation with a learned codebook."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.ops import nearest_code
from maskedrl.ops.library import is_traced

# A code is dead once it has missed this many times its even share of the vectors.
PATIENCE = 100
_MULTIPLIER, _MODULUS = 48271, 2**31 - 1  # Park and Miller's generator, whose state fits in a buffer


class VectorQuantizer(nn.Module):
    """Replaces each vector of z, (..., dim), by its nearest code z_q. Returns (z_q, index, loss).

    z_q passes its gradient straight to z, and loss = mean (sg(z) - z_q)^2 + commitment mean (z - sg(z_q))^2.
    A vector that holds NaN or infinity comes out as NaN with index -1, and affects neither loss nor codes.

    In train mode with gradients on, codes start from the first vectors seen and dead ones move onto new
    vectors. All state is in tensors, and a step never waits for a GPU.
    """

    idle: Tensor
    placed: Tensor
    placements: Tensor
    cursor: Tensor
    random: Tensor
    frozen: Tensor

    def __init__(
        self,
        num_codes: int,
        dim: int,
        commitment: float = 0.25,
        max_sq_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if num_codes < 1 or dim < 1:
            raise UserError(f"num_codes and dim must be positive, not {num_codes} and {dim}")
        if not 0 <= commitment < math.inf:
            raise UserError(f"commitment must be 0 or more, not {commitment}")
        if max_sq_norm is not None and not 0 < max_sq_norm < math.inf:
            raise UserError(f"max_sq_norm must be positive, or None, not {max_sq_norm}")
        self.num_codes, self.dim, self.commitment, self.max_sq_norm = num_codes, dim, commitment, max_sq_norm
        generator, device = torch.Generator().manual_seed(seed), torch.get_default_device()
        codes = torch.randn(num_codes, dim, generator=generator, device="cpu")
        random = torch.randint(1, _MODULUS, (num_codes,), generator=generator, device="cpu")
        self.codebook = nn.Parameter(self._projected(codes).to(device))
        # Vectors seen since each code was last chosen. All start dead, so the first batches place them.
        self.register_buffer("idle", torch.full((num_codes,), PATIENCE * num_codes))
        # Which codes the last step placed, and where. Once frozen, `placements` holds all the codes.
        self.register_buffer("placed", torch.zeros(num_codes, dtype=torch.bool))
        self.register_buffer("placements", torch.zeros(num_codes, dim))
        self.register_buffer("cursor", torch.tensor(0))
        self.register_buffer("random", random.to(device))
        self.register_buffer("frozen", torch.tensor(False))
        self._flag_read: tuple[tuple[int, int], bool] | None = None

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if z.shape[-1:] != (self.dim,) or not z.is_floating_point():
            raise UserError(f"expected floats of shape (..., {self.dim}), not {z.dtype} {tuple(z.shape)}")
        rows = z.reshape(-1, self.dim)
        learning = torch.is_grad_enabled() and self._learns()
        adapting = learning and self.training and rows.shape[0] > 0 and not _recomputing()
        values = rows.detach()
        if adapting:
            self._revive(values)
        codebook = self._codes() if learning else self._codes().detach()
        index = nearest_code(values, codebook)
        found, safe = index >= 0, index.clamp(min=0)
        count = found.sum()
        if adapting:
            hits = torch.zeros_like(self.idle).scatter_add_(0, safe, found.long())
            self.idle.add_(count).masked_fill_(hits.bool(), 0)

        # On each device, the lookup whose gradient is repeatable and fast.
        codes = codebook.index_select(0, safe) if codebook.is_cpu else F.embedding(safe, codebook)
        through = rows - values  # zeros that carry z's gradient
        quantized = codes.detach().to(z.dtype) + through

        # Both terms have one value, and differ only in where the gradient goes and in its weight.
        error = codes.to(torch.promote_types(codes.dtype, torch.float32)) - values
        error = torch.where(found.unsqueeze(1), error.sub(through, alpha=self.commitment), 0)
        mean = (error * error).sum() / (count.clamp(min=1) * self.dim)
        return (
            quantized.view(z.shape),
            index.view(z.shape[:-1]),
            mean.add(mean.detach(), alpha=self.commitment),
        )

    @torch.no_grad()
    def project_(self) -> Self:
        """Move codes that lie outside the ball |code|^2 <= max_sq_norm onto it. Call it after each update."""
        if self.max_sq_norm is not None:
            self.codebook.copy_(torch.where(self.frozen, self.placements, self._projected(self.codebook)))
        return self

    @torch.no_grad()
    def freeze(self) -> Self:
        """Fix the codebook for good, in train mode too. A state_dict carries this."""
        self.placements.copy_(self._codes())
        self.frozen.fill_(True)
        self.codebook.grad = self._flag_read = None
        return self

    def extra_repr(self) -> str:
        return f"{self.num_codes}, {self.dim}, commitment={self.commitment}, max_sq_norm={self.max_sq_norm}"

    def _codes(self) -> Tensor:
        # Frozen codes come from a buffer, which no optimiser can reach.
        if _free_to_read(self.frozen):
            return self.placements if self.frozen else self.codebook
        return torch.where(self.frozen, self.placements, self.codebook)

    def _learns(self) -> bool:
        """Whether the codebook takes gradients. Compiled code cannot ask, and gives a frozen one zeros."""
        if not self.codebook.requires_grad or torch.compiler.is_compiling() or self.frozen.is_meta:
            return self.codebook.requires_grad
        # Reading the flag waits for the device, so it is read only after it was written or replaced.
        stamp = id(self.frozen), self.frozen._version
        if self._flag_read is None or self._flag_read[0] != stamp:
            self._flag_read = stamp, bool(self.frozen)
        return not self._flag_read[1]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._flag_read = None
        super()._load_from_state_dict(*args, **kwargs)

    def _projected(self, codes: Tensor) -> Tensor:
        if self.max_sq_norm is None:
            return codes
        wide = codes.to(torch.promote_types(codes.dtype, torch.float32))
        scale = math.sqrt(self.max_sq_norm) / torch.linalg.vector_norm(wide, dim=1, keepdim=True)
        return (wide * scale.clamp(max=1)).to(codes.dtype)

    @torch.no_grad()
    def _revive(self, rows: Tensor) -> None:
        """Offer each code a random row from its own stretch of the batch; dead codes take theirs."""
        count, offers = rows.shape[0], min(rows.shape[0], self.num_codes)
        self.random.mul_(_MULTIPLIER).remainder_(_MODULUS)
        self.cursor.add_(offers).remainder_(self.num_codes)
        dead = self.idle >= PATIENCE * self.num_codes
        if _free_to_read(dead) and not (dead | self.placed).any():
            return
        # A small batch serves the codes in turns, so that no two land on one row.
        turn = (
            torch.arange(offers, offers + self.num_codes, device=rows.device) - self.cursor
        ) % self.num_codes
        start, stop = turn * count // offers, (turn + 1) * count // offers
        offered = rows.index_select(0, (start + self.random % (stop - start)).clamp(max=count - 1))
        offered = self._projected(offered).to(self.codebook.dtype)
        take = dead & (turn < offers) & offered.isfinite().all(1) & ~self.frozen

        # Each placement is made again in the next step. By then DistributedDataParallel has sent the first
        # rank's buffers to all, so ranks that saw different rows agree on the codebook.
        self.placements.copy_(torch.where(take[:, None], offered, self.placements))
        moving = take | self.placed | self.frozen
        self.codebook.copy_(torch.where(moving[:, None], self.placements, self.codebook))
        self.placed.copy_(take)
        self.idle.masked_fill_(take, 0)


def _free_to_read(state: Tensor) -> bool:
    """Whether Python may branch on `state`, which would make a GPU wait and a trace wrong."""
    return state.is_cpu and not (
        is_traced() or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    )


def _recomputing() -> bool:
    """Activation checkpointing runs forward again during backward, and must find the same codes."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
