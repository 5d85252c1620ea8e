import pytest
import torch

import maskedrl
from benchmarks.workloads import FEATURES, random_batch, updater
from maskedrl.errors import UserError
from maskedrl.models import MLPDenoiser, TemporalUNet
from maskedrl.models.unet import unet_weights
from maskedrl.optim import MaskedAdam

SIZES = [(20, 64, (1, 2), 4), (20, 16, (1, 4, 8), 8), (39, 32, (1,), 2), (5, 16, (2, 1, 3), 24)]


def count(net):
    return sum(parameter.numel() for parameter in net.parameters())


@pytest.mark.parametrize("size", SIZES)
def test_it_has_about_the_weights_of_the_unet(size):
    unet = TemporalUNet(*size)
    counted = [
        tensor.numel()
        for name, tensor in unet.named_parameters()
        if "weight" in name
        and "norm" not in name
        and not name.startswith(("conditioner.step", "conditioner.return"))
    ]
    assert unet_weights(*size) == sum(counted)
    assert count(MLPDenoiser(*size)) == pytest.approx(count(unet), rel=0.07)


@pytest.mark.parametrize(("batch", "horizon"), [(1, 3), (5, 8), (16, 2)])
def test_packed_kernels_compute_what_stock_layers_do(batch, horizon, program_runs):
    net = MLPDenoiser(6, 16, (1, 2), horizon, num_tasks=3)
    maskedrl.set_task(net, 1)
    x, ret = torch.randn(batch, 6, horizon, requires_grad=True), torch.rand(batch, 1)
    step = torch.randint(200, (batch,))

    y = net(x, step, ret)
    assert len(program_runs) == 1
    expected = maskedrl.export(net).double()(x.double(), step, ret.double()).float()
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)
    grads = (torch.autograd.grad(out.sum(), x) for out in (y, expected))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_training_a_task_leaves_the_others_alone():
    net, batch = MLPDenoiser(FEATURES, 16, (1,), num_tasks=2), random_batch(4)
    before = net(*batch[:3])
    maskedrl.set_task(net, 1)
    update = updater(net, [MaskedAdam(net.parameters(), lr=1e-2)], batch)
    assert update() > min(update() for _ in range(5))
    maskedrl.set_task(net, 0)
    assert torch.equal(net(*batch[:3]), before)


def test_bad_sizes_are_named():
    with pytest.raises(UserError, match="divisible by 8"):
        MLPDenoiser(4, 12)
    x, step, ret, _ = random_batch(2)
    with pytest.raises(UserError, match="horizon"):
        MLPDenoiser(FEATURES * 2, 8, (1,), horizon=4)(x, step, ret)
