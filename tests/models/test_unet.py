import pytest
import torch
import torch.nn.functional as F

import maskedrl
from benchmarks.stock_unet import StockUNet, times_mask
from benchmarks.workloads import baked, masked_unet, random_batch, task_masks, updater
from maskedrl.errors import UserError
from maskedrl.models import TemporalUNet
from maskedrl.optim import MaskedAdam

SIZE = {"base": 16, "mults": (1, 2, 4)}


def test_the_papers_size():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in StockUNet().parameters()) == 59_740_564


@pytest.mark.parametrize(("mults", "horizon"), [((1,), 1), ((1, 2), 2), ((1, 2, 4), 4), ((2, 1, 3), 24)])
@pytest.mark.parametrize("batch", [1, 5])
def test_matches_the_stock_unet_in_float64(mults, horizon, batch):
    net = TemporalUNet(6, 16, mults, horizon, num_tasks=3)
    maskedrl.set_task(net, 1)
    stock = StockUNet(6, 16, mults)
    stock.load_state_dict(maskedrl.export(net).state_dict())
    x, ret = torch.randn(batch, 6, horizon, requires_grad=True), torch.rand(batch, 1)
    step, keep = torch.randint(200, (batch,)), torch.arange(batch) % 2 == 0

    y = net(x, step, ret, keep)
    expected = stock.double()(x.double(), step.double(), ret.double(), keep).float()

    assert y.is_contiguous()
    torch.testing.assert_close(y, expected, rtol=0, atol=2e-3 if horizon == 1 else 1e-4)
    torch.testing.assert_close(maskedrl.export(net)(x, step, ret, keep), y, rtol=0, atol=2e-3)
    if horizon > 1:  # a group of two numbers has almost no slope
        torch.testing.assert_close(
            *(torch.autograd.grad(out.sum(), x) for out in (y, expected)), rtol=1e-3, atol=1e-3
        )


def test_only_taps_that_meet_padding_are_left_out():
    owners = maskedrl.assemble(masked_unet(size=SIZE))[1]
    unowned = {
        name: (owner < 0).any(0).any(0).tolist() for name, owner in owners.items() if (owner < 0).any()
    }
    assert {name.split(".first")[0].split(".second")[0] for name in unowned} == {"down.2", "middle", "up.0"}
    assert all(taps == [True, False, False, False, True] for taps in unowned.values())


def test_200_updates_match_dense_then_assemble():
    net = masked_unet(size=SIZE)
    paper = times_mask(baked(net, SIZE), task_masks(net, 3))
    ours, theirs = (
        MaskedAdam(net.parameters(), lr=3e-4, weight_decay=0),
        torch.optim.Adam(paper.parameters(), lr=3e-4),
    )
    losses = []
    for _ in range(200):
        noisy, step, ret, _ = random_batch(16)
        batch = noisy, step, ret, noisy / 2
        losses.append([updater(net, [ours], batch)(), updater(paper, [theirs], batch)()])
    packed, dense = torch.tensor(losses).t()
    assert packed[-1] < 0.8 * packed[0]
    torch.testing.assert_close(packed, dense, rtol=2e-5, atol=0)


def test_training_a_task_leaves_the_others_alone():
    net, batch = masked_unet(size=SIZE), random_batch(4)
    before = net(*batch[:3])
    maskedrl.set_task(net, 0)
    update = updater(net, [MaskedAdam(net.parameters(), lr=1e-2)], batch)
    assert update() > min(update() for _ in range(5))
    maskedrl.set_task(net, 3)
    assert torch.equal(net(*batch[:3]), before)


def test_a_dropped_return_has_no_effect():
    net, (x, step, ret, _) = masked_unet(size=SIZE), random_batch(2)
    first, second = (net(x, step, value, torch.tensor([False, True])) for value in (ret, ret + 1))
    assert torch.equal(first[0], second[0])
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("mode", ["autocast", "compile", "double", "bfloat16"])
def test_other_ways_to_run(mode):
    net, (x, step, ret, noise) = masked_unet(size=SIZE), random_batch(4)
    expected = net(x, step, ret)
    if mode in ("double", "bfloat16"):
        net, x, ret = (getattr(item, mode)() for item in (net, x, ret))
    run = torch.compile(net, fullgraph=True, backend="aot_eager") if mode == "compile" else net
    with torch.autocast("cpu", enabled=mode == "autocast"):
        y = run(x, step, ret).float()
    F.mse_loss(y, noise).backward()
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-4 if mode in ("double", "compile") else 0.1)
    assert all(parameter.grad.isfinite().all() for parameter in maskedrl.nn.task_parameters(net, 3))


def test_bad_sizes_are_named():
    with pytest.raises(UserError, match="horizon divisible by 4"):
        TemporalUNet(4, 16, (1, 2, 4), horizon=6)
    with pytest.raises(UserError, match="divisible by 8"):
        TemporalUNet(4, 12)
    net, (x, step, ret, _) = masked_unet(size=SIZE), random_batch(2)
    with pytest.raises(UserError, match="horizon"):
        net(torch.cat([x, x], 2), step, ret)
    with pytest.raises(UserError, match=r"returns \(B, 1\)"):
        net(x, step, ret[:, 0])
