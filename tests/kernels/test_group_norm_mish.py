import pytest
import torch

from maskedrl.errors import UserError
from maskedrl.ops import group_norm_mish
from tests.kernels.reference import TOLERANCES, assert_same_function, placed


def check(device, shape, groups, order, addend_length=None, dy_order="contiguous", **options):
    dtype, mean, gain = options.get("dtype", torch.float32), options.get("mean", 0), options.get("gain", 1)
    batch, channels, _ = shape
    inputs = [
        placed((torch.randn(shape) + mean).to(dtype), order, device),
        gain * torch.randn(channels, device=device),
        torch.randn(channels, device=device),
    ]
    if addend_length:
        inputs.append(placed(torch.randn(batch, channels, addend_length).to(dtype), dy_order, device))
    y = assert_same_function(
        lambda x, weight, bias, addend=None: group_norm_mish(x, groups, weight, bias, addend=addend),
        [tensor.requires_grad_() for tensor in inputs],
        options.get("tolerance", TOLERANCES[dtype]),
        dy_order,
    )
    assert y.dtype == dtype


@pytest.mark.parametrize(
    ("shape", "groups", "order", "addend_length", "dy_order"),
    [
        ((16, 256, 2), 2, "batch_last", 1, "batch_last"),
        ((7, 30, 5), 3, "batch_last", 5, "contiguous"),
        ((2, 32, 8), 2, "batch_last", None, "broadcast"),
        ((3, 14, 1), 2, "contiguous", 1, "with_gaps"),
        ((1, 6, 1500), 2, "contiguous", 1, "contiguous"),
        ((5, 150, 7), 1, "batch_last", 1, "channels_last"),
        ((3, 6, 9), 6, "with_gaps", 9, "broadcast"),
        ((38, 4, 3), 1, "batch_last", None, "batch_last"),
        ((2, 12, 4), 2, "broadcast", None, "contiguous"),
    ],
)
def test_shapes_and_memory_orders(device, shape, groups, order, addend_length, dy_order):
    check(device, shape, groups, order, addend_length, dy_order)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(device, dtype):
    check(device, (6, 24, 4), 2, "batch_last", 1, dtype=dtype)


def test_a_mean_far_from_zero(device):
    check(device, (2, 6, 700), 2, "contiguous", mean=1000, tolerance=3e-4)


def test_both_tails_of_mish(device):
    check(device, (2, 24, 9), 2, "contiguous", gain=100, tolerance=2e-5)


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr("maskedrl.kernels.device.INT32_REACH", 0)
    check(device, (5, 12, 3), 2, "batch_last", 1)


def test_a_nan_stays_within_its_sample_and_group(device):
    x = placed(torch.randn(4, 6, 3), "batch_last", device)
    x[1, 4, 2] = torch.nan
    y = group_norm_mish(x, 2, torch.ones(6, device=device), torch.zeros(6, device=device))
    assert y[1, 3:].isnan().all()
    assert y.isnan().sum() == 9


def test_wrong_shapes_are_refused(device):
    x, ones = torch.randn(2, 6, 3, device=device), torch.ones(6, device=device)
    with pytest.raises(UserError, match="4 equal groups"):
        group_norm_mish(x, 4, ones, ones)
    with pytest.raises(UserError, match="weight of shape"):
        group_norm_mish(x, 2, ones[:5], ones)
