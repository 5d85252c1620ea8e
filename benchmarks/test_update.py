"""One update of the diffuser, against the paper's dense-then-assemble way and against the machine's limit."""

import pytest
import torch

from benchmarks.floor import ADAM_BYTES, machine_rates, useful_flops
from benchmarks.stock_unet import StockUNet, times_mask
from benchmarks.timing import time_in_turn
from benchmarks.workloads import (
    FEATURES,
    LR,
    baked,
    masked_unet,
    random_batch,
    sparse_adam,
    task_masks,
    trainers,
    updater,
)
from maskedrl.nn import task_parameters
from maskedrl.optim import MaskedAdam

QUARTER = "no masks, a quarter of the weights, fused Adam"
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
        baselines[QUARTER] = updater(narrow, adam(narrow, fused=True), batch)
        report(TABLE_6)
    ratios = compare(ours, baselines, target=16 if tasks == 4 else None, turn=0.4)
    assert tasks != 4 or ratios[QUARTER] >= 2.5


def test_floor(report):
    """The update as a multiple of its useful arithmetic plus Adam's memory traffic, at the best rates."""
    net, batch = masked_unet(), random_batch()
    flops, weights = useful_flops(net, batch), sum(map(torch.numel, task_parameters(net, 3)))
    rates, jobs = machine_rates()
    jobs["update"] = updater(net, [MaskedAdam(net.parameters(), lr=LR, weight_decay=0)], batch)
    seconds = time_in_turn(jobs, turn=0.15)
    flop_rate, byte_rate = (max(work / seconds[name] for name, work in kind.items()) for kind in rates)
    arithmetic, adam = flops / flop_rate, ADAM_BYTES * weights / byte_rate
    report(f"{flops / 1e9:.2f} GFLOP at {flop_rate / 1e9:.0f} GFLOP/s: {1000 * arithmetic:.1f} ms")
    report(f"Adam over {weights / 1e6:.1f}M weights at {byte_rate / 1e9:.0f} GB/s: {1000 * adam:.1f} ms")
    multiple = seconds["update"] / (arithmetic + adam)
    report(f"an update takes {1000 * seconds['update']:.1f} ms, {multiple:.2f} times this floor")
    assert multiple > 1


def test_trainer(report):
    """VQ-CD trains each module in a phase of its own, so a step of the run is an update of each."""
    phases = trainers("paper")
    net = masked_unet()
    bare = updater(net, [MaskedAdam(net.parameters(), lr=LR, weight_decay=0)], random_batch())

    def whole():
        phases["inverse dynamics"].advance()
        phases["diffuser"].advance()

    # Each call spans one sample of the average, which a median of single updates would leave out.
    every = phases["diffuser"].phase.ema_every
    seconds = time_in_turn({"whole": repeated(whole, every), "bare": repeated(bare, every)}, rounds=11)
    report(f"{'the diffuser and inverse dynamics':<52}{1000 * seconds['whole'] / every:>10.3f} ms")
    ratio = seconds["whole"] / seconds["bare"]
    report(f"{'the bare U-Net':<52}{1000 * seconds['bare'] / every:>10.3f} ms{ratio:>8.2f}x")
    assert ratio <= 1.15


def test_small_preset(compare):
    ours, paper = (trainers("small", strategy)["diffuser"] for strategy in ("masks", "dense-assemble"))
    assert_same_losses([ours.update, paper.update])
    compare(ours.advance, {"dense-then-assemble": paper.advance}, target=6, turn=0.3)


def repeated(call, times):
    return lambda: [call() for _ in range(times)]
