import pytest
import torch

from maskedrl.errors import UserError
from maskedrl.models import DecisionTransformer
from maskedrl.ops import Dropout, dropout_add_norm
from tests.kernels.reference import TOLERANCES, assert_same_function, assert_same_layer, placed

SEED = torch.tensor([2**32 - 5, 123456789])


def check(device, shape, order, residual_order, rate, used=(0, 1), dy_order="contiguous", **options):
    def function(x, weight, bias, residual=None):
        dropout = Dropout(SEED.to(x.device), int(rate * 2**24))
        outputs = dropout_add_norm(x, residual, weight, bias, dropout=dropout)
        return torch.cat([outputs[i] for i in used])

    dtype = options.get("dtype", torch.float32)
    x = placed((torch.randn(shape) + options.get("mean", 0)).to(dtype), order, device)
    inputs = [x, *torch.randn(2, shape[1], device=device)]
    if residual_order:
        inputs.append(placed(torch.randn(shape), residual_order, device))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    return assert_same_function(function, inputs, options.get("tolerance", TOLERANCES[dtype]), dy_order)


@pytest.mark.parametrize(
    ("shape", "order", "residual_order", "rate", "used", "dy_order"),
    [
        ((6, 128, 7), "channels_last", "channels_last", 0.1, (0, 1), "channels_last"),
        ((5, 37, 19), "contiguous", "with_gaps", 0.5, (0, 1), "broadcast"),
        ((3, 9, 1), "with_gaps", None, 0.3, (1,), "with_gaps"),
        ((1, 1500, 2), "batch_last", "broadcast", 0, (1,), "contiguous"),
        ((4, 16, 3), "broadcast", None, 0, (0, 1), "batch_last"),
    ],
)
def test_shapes_and_memory_orders(device, shape, order, residual_order, rate, used, dy_order):
    check(device, shape, order, residual_order, rate, used, dy_order)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_joins_a_float32_stream(device, dtype):
    assert check(device, (4, 24, 5), "channels_last", None, 0.1, dtype=dtype).dtype == dtype
    assert check(device, (4, 24, 5), "channels_last", "contiguous", 0.1, dtype=dtype).dtype == torch.float32


def test_a_mean_far_from_zero(device):
    check(device, (2, 128, 3), "channels_last", None, 0, (1,), mean=1000, tolerance=3e-4)


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr("maskedrl.kernels.device.INT32_REACH", 0)
    check(device, (5, 12, 3), "channels_last", "contiguous", 0.3)


@pytest.mark.parametrize("masked", [False, True])
def test_the_transformer(device, masked):
    class Network(DecisionTransformer):
        def forward(self, returns_to_go, states, actions):
            timesteps = torch.arange(6, device=states.device).view(2, 3)
            return super().forward(returns_to_go, states, actions, timesteps, timesteps > 0)

    net = Network([2, 3], [1, 2], 8, 2, 16, 0, 1, 2, max_timestep=6, masked=masked).eval()
    inputs = [torch.randn(2, 3, *size, device=device) for size in ((), (3,), (2,))]
    assert_same_layer(net, inputs, 1e-4)


def test_tensors_on_another_device_are_refused(device):
    x, ones = torch.randn(2, 6, 3, device=device), torch.ones(6, device=device)
    with pytest.raises(UserError, match="expected residual on"):
        dropout_add_norm(x, x.to("meta"), ones, ones)
    with pytest.raises(UserError, match="expected seed"):
        dropout_add_norm(x, x, ones, ones, dropout=Dropout(SEED.to("meta"), 1))
