"""Causal attention over short sequences, with a prompt that the whole batch shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedrl.errors import UserError
from maskedrl.ops.backend import REFERENCE
from maskedrl.ops.dropout import NO_DROPOUT, Dropout
from maskedrl.ops.library import kernel, needs_reference, reference_grads
from maskedrl.ops.tokens import backend_for, in_order

EVERY_TOKEN = slice(None)


def attention(
    query: Tensor,
    pairs: Tensor,
    prompt: Tensor | None = None,
    valid: Tensor | None = None,
    heads: int = 1,
    rows: slice = EVERY_TOKEN,
    dropout: Dropout = NO_DROPOUT,
) -> Tensor:
    """dropout(softmax(q k / sqrt(C / heads))) v for the queries (Q, C, B) of the tokens `rows`.

    `pairs` (L, 2 C, B) holds each token's key and then its value, and `prompt` (P, 2 C) more of them. A query
    sees the prompt, its own token, and the earlier ones where the bool `valid` (L, B) is set. The pairs that
    it does not see must still be finite.
    """
    _check(query, pairs, prompt, valid, heads, rows)
    first, _, step = _indices(rows, pairs.shape[0])
    backend = backend_for("attention", query, pairs, prompt)
    if backend == REFERENCE:
        return _reference(query, pairs, prompt, valid, heads, first, step, *dropout)
    arguments = *map(in_order, (query, pairs, prompt, valid)), heads, first, step, *dropout
    if not torch.is_grad_enabled():
        return _forward(backend, *arguments)[0]
    return _Attention.apply(*arguments, backend)


def _indices(rows: slice, length: int) -> tuple[int, int, int]:
    """`rows.indices(length)` for rising rows, which torch 2.11 cannot compile."""
    ends = rows.start or 0, length if rows.stop is None else rows.stop
    first, stop = [max(end + length, 0) if end < 0 else min(end, length) for end in ends]
    return first, stop, 1 if rows.step is None else rows.step


def _check(
    query: Tensor, pairs: Tensor, prompt: Tensor | None, valid: Tensor | None, heads: int, rows: slice
) -> None:
    if query.dim() == pairs.dim() == 3:
        (queries, channels, batch), length = query.shape, pairs.shape[0]
        first, stop, step = _indices(rows, length)
        if (
            pairs.shape[1:] == (2 * channels, batch)
            and (prompt is None or prompt.shape[1:] == (2 * channels,))
            and (valid is None or (valid.shape == (length, batch) and valid.dtype == torch.bool))
            and min(heads, step) > 0
            and channels % heads == 0
            and queries == len(range(first, stop, step))
        ):
            return
    shapes = [None if tensor is None else tuple(tensor.shape) for tensor in (query, pairs, prompt, valid)]
    raise UserError(
        "expected a query (Q, C, B) for each of the rising `rows`, pairs (L, 2 C, B), a prompt (P, 2 C), "
        f"a bool valid (L, B) and heads that divide C; got {shapes}, {heads=} and {rows=}"
    )


def _reference(
    query: Tensor,
    pairs: Tensor,
    prompt: Tensor | None,
    valid: Tensor | None,
    heads: int,
    first: int,
    step: int,
    seed: Tensor | None,
    threshold: int,
) -> Tensor:
    order = torch.arange(pairs.shape[0], device=query.device)
    own = order[first::step][: query.shape[0], None]
    hidden = order > own if valid is None else ((order > own) | ~valid.t()[:, None, None]) & (order != own)
    pairs = pairs.permute(2, 0, 1)
    if prompt is not None:
        pairs = torch.cat([prompt.expand(pairs.shape[0], -1, -1), pairs], 1)
        hidden = F.pad(hidden, (prompt.shape[0], 0))
    q, k, v = (
        x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query.permute(2, 0, 1), *pairs.chunk(2, 2))
    )
    weights = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(hidden, -torch.inf).softmax(3)
    weights = Dropout(seed, threshold)(weights.movedim(0, 3)).movedim(3, 0)
    return (weights @ v).permute(2, 0, 1, 3).flatten(2).contiguous().mT


_ARGUMENTS = (
    "Tensor query, Tensor pairs, Tensor? prompt, Tensor? valid, int heads, SymInt first, int step, "
    "Tensor? seed, int threshold"
)


@kernel("attention_forward", _ARGUMENTS)
def _forward(query: Tensor, *_: Any) -> tuple[Tensor]:
    return (torch.empty_like(query),)


# The weights are computed again, so nothing of size Q x L is kept between the passes.
@kernel("attention_backward", f"Tensor dy, {_ARGUMENTS}")
def _backward(dy: Tensor, query: Tensor, pairs: Tensor, prompt: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    dprompt = dy.new_empty(0) if prompt is None else torch.empty_like(prompt)
    return torch.empty_like(query), torch.empty_like(pairs), dprompt


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        pairs: Tensor,
        prompt: Tensor | None,
        valid: Tensor | None,
        heads: int,
        first: int,
        step: int,
        seed: Tensor | None,
        threshold: int,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(query, pairs, prompt, valid, seed)
        ctx.arguments = heads, first, step, threshold, backend
        return _forward(backend, query, pairs, prompt, valid, heads, first, step, seed, threshold)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        query, pairs, prompt, valid, seed = ctx.saved_tensors
        heads, first, step, threshold, backend = ctx.arguments
        options, needed = (valid, heads, first, step, seed, threshold), ctx.needs_input_grad[:3]
        if needs_reference(dy):
            grads = reference_grads(
                lambda q, kv, p: _reference(q, kv, p, *options), dy, (query, pairs, prompt), needed
            )
        else:
            outputs = _backward(backend, in_order(dy), query, pairs, prompt, *options)
            grads = [grad if need else None for grad, need in zip(outputs, needed, strict=True)]
        return *grads, *[None] * 7
