"""One step of `MaskedAdam` against AdamW, fused when eager, on the same parameters."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.sweep.cases import MOST_FLOATS, Call, Case, size
from maskedrl.optim import MaskedAdam


def adam(rng: Random) -> Case | None:
    largest = size(rng, 1, MOST_FLOATS)
    values = [torch.randn(size(rng, 1, largest)) for _ in range(size(rng, 1, 200))]
    if (total := sum(map(len, values))) > MOST_FLOATS:
        return None
    clip, tasks = rng.choice([None, 1.0]), rng.choice([1, size(rng, 2, 50)])
    grads = [torch.randn_like(value) for value in values]
    masks = [torch.rand_like(value) < 1 / tasks for value in values] if tasks > 1 else []
    options: dict[str, Any] = {"lr": 0.1, "weight_decay": 0}  # AdamW's decay would ignore the masks

    def parameters() -> list[Tensor]:
        params = [nn.Parameter(value.clone()) for value in values]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        return list(params)

    def plain(wrap: Callable[[Any], Any]) -> Call:
        params, factors = parameters(), [mask.float() for mask in masks]
        optimizer = torch.optim.AdamW(params, **options, fused=True)

        def step() -> list[Tensor]:
            if factors:
                torch._foreach_mul_([param.grad for param in params], factors)
            if clip:
                nn.utils.clip_grad_norm_(params, clip, foreach=True)
            optimizer.step()
            return params

        return wrap(step)

    params = parameters()
    optimizer = MaskedAdam(
        params, **options, max_grad_norm=clip, masks=dict(zip(params, masks, strict=False))
    )
    label = f"{total} weights in {len(values)} tensors" + ", clipped" * bool(clip)
    return Case(label + f", masks of 1/{tasks}" * bool(masks), lambda: optimizer.step() or params, plain)
