"""One optimiser step on the last task of a U-Net with 4 tasks."""

import pytest
import torch
from torch import nn

from benchmarks.workloads import PAPER, masked_unet
from maskedrl.nn import task_parameters
from maskedrl.optim import MaskedAdam


def twins(params):
    """Two lists of parameters with equal values and equal random gradients."""
    ours, theirs = ([nn.Parameter(p.detach().clone()) for p in params] for _ in range(2))
    for p, twin in zip(ours, theirs, strict=True):
        p.grad = torch.randn_like(p)
        twin.grad = p.grad.clone()
    return ours, theirs


@pytest.mark.parametrize("clip", [None, 1.0], ids=["plain", "clipped"])
@pytest.mark.parametrize("size", [PAPER, {"base": 32, "mults": (1, 2, 4)}], ids=["paper", "base-32"])
def test_packed_step(compare, report, size, clip):
    ours, theirs = twins(task_parameters(masked_unet(size=size), 3))
    report(f"{sum(p.numel() for p in ours):,} weights in {len(ours)} tensors")

    def stock(optimizer):
        def step():
            if clip:
                nn.utils.clip_grad_norm_(theirs, clip, foreach=True)
            optimizer.step()

        return step

    step, fused = MaskedAdam(ours, max_grad_norm=clip).step, stock(torch.optim.AdamW(theirs, fused=True))
    step(), fused()
    torch.testing.assert_close(ours, theirs)
    compare(
        step, {"fused AdamW on the packed weights": fused, "default AdamW": stock(torch.optim.AdamW(theirs))}
    )


def test_dense_parameter_with_a_mask(compare):
    (ours,), (theirs,) = twins([torch.randn(2048, 4096)])
    mask = torch.rand(ours.shape) < 0.25
    optimizer = torch.optim.AdamW([theirs], weight_decay=0, fused=True)

    def stock():
        theirs.grad.mul_(mask)
        optimizer.step()

    step = MaskedAdam([ours], weight_decay=0, masks={ours: mask}).step
    step(), stock()
    torch.testing.assert_close(ours, theirs)
    compare(step, {"mask * gradient, fused AdamW": stock})
