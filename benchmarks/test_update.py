"""One update of the paper-sized U-Net at batch 32, against the paper's dense-then-assemble way."""

import pytest
import torch

from benchmarks.stock_unet import StockUNet, times_mask
from benchmarks.workloads import (
    FEATURES,
    LR,
    baked,
    masked_unet,
    random_batch,
    sparse_adam,
    task_masks,
    updater,
)
from maskedrl.optim import MaskedAdam

TABLE_6 = "the paper's Table 6, on an RTX 3090 or A10: 61-96 ms with dense Adam, 195-239 ms with sparse"


def adam(model, **options):
    return [torch.optim.Adam(model.parameters(), lr=LR, **options)]


def assert_same_losses(updates):
    """The second and third losses also show that the gradients and steps agree."""
    losses = [torch.stack([update() for _ in range(3)]) for update in updates]
    for other in losses[1:]:
        torch.testing.assert_close(other, losses[0], rtol=1e-3, atol=0)


@pytest.mark.parametrize("tasks", [4, 3, 6, 10])
def test_update(compare, report, tasks):
    net, batch = masked_unet(tasks), random_batch()
    dense, masks = baked(net), task_masks(net, tasks - 1)
    ours = updater(net, [MaskedAdam(net.parameters(), lr=LR, weight_decay=0)], batch)
    paper = times_mask(dense, masks)
    baselines = {"mask * weight, Adam (the paper's way)": updater(paper, adam(paper), batch)}
    if tasks == 4:
        compiled, sparse = times_mask(dense, masks), times_mask(dense, masks)
        baselines["the same, torch.compile and fused Adam"] = updater(
            torch.compile(compiled), adam(compiled, fused=True), batch
        )
        baselines["the same, sparse-tensor Adam"] = updater(sparse, sparse_adam(sparse, masks), batch)
    assert_same_losses([ours, *baselines.values()])
    if tasks == 4:
        narrow = StockUNet(FEATURES, base=64)
        baselines["no masks, fused Adam"] = updater(dense, adam(dense, fused=True), batch)
        baselines["no masks, a quarter of the weights, fused Adam"] = updater(
            narrow, adam(narrow, fused=True), batch
        )
        report(TABLE_6)
    compare(ours, baselines, target=10 if tasks == 4 else None, turn=0.4)
