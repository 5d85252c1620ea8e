import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.kernels import conv1d_weight_grad
from maskedrl.masks import Layout
from maskedrl.models.unet import TemporalUNet
from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d, MaskedLinear
from maskedrl.ops import ConvSpec, packed_conv1d
from tests.kernels.reference import (
    TOLERANCES,
    assert_same_function,
    assert_same_layer,
    placed,
    random_weight,
)
from tests.ops.compare import MEMORY_ORDERS

FP32 = TOLERANCES[torch.float32]
SAME = ConvSpec(Layout((40, 70, 5)), padding=(2, 2))


def signal(device, *shape, order="contiguous", dtype=torch.float32):
    return placed(torch.randn(shape).to(dtype), order, device).requires_grad_()


def check(
    device, spec, x, density=0.25, spare=0, needs=(True, True, True), last=False, dy_order="contiguous"
):
    values, bits = random_weight(spec.layout, device, density, spare)
    inputs = x, values, torch.randn(spec.layout.outputs, device=device)
    return assert_same_function(
        lambda x, values, bias: packed_conv1d(x, values, bits.to(x.device), bias, spec, last),
        [tensor.requires_grad_(need) for tensor, need in zip(inputs, needs, strict=True)],
        FP32,
        dy_order,
    )


@settings(max_examples=settings().max_examples * 3 // 4)
@given(data=st.data())
def test_any_convolution(device, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    transposed, stride, padding = one_of(False, True), one_of(1, 2, 3), one_of(2, 0, 1, 6)
    spec = ConvSpec(
        Layout((one_of(17, 1, 64, 65), one_of(70, 3, 32, 33), one_of(3, 1, 2, 5)), transposed),
        stride,
        (padding, padding + (0 if transposed else one_of(0, 1))),
        one_of(1, 2, 3),
        output_padding=one_of(*range(stride)) if transposed else 0,
    )
    batch, length = one_of((3, 7), (1, 1), (2, 2), (1, 70), (37, 2), (16, 3))
    assume(spec.output_length(length) > 0)
    x = signal(device, batch, spec.layout.inputs, length, order=one_of(*MEMORY_ORDERS))
    needs = one_of((True, True, True), (False, True, False), (True, False, True))
    options = one_of(False, True), one_of(*MEMORY_ORDERS)
    check(device, spec, x, one_of(0.25, 0.03, 1, 0), one_of(1, 0, 3000), needs, *options)


@pytest.mark.parametrize(
    ("layer", "arguments", "shape", "order"),
    [
        (MaskedConv1d, (96, 72, 5, 1, 2), (32, 96, 2), "batch_last"),
        (MaskedConv1d, (67, 35, 3, 2, 1), (32, 67, 8), "batch_last"),
        (MaskedConv1d, (67, 35, 4, 1, "same", 2), (3, 67, 29), "contiguous"),
        (MaskedConv1d, (130, 20, 5, 1, 2), (2, 130, 4), "batch_last"),
        (MaskedConvTranspose1d, (70, 33, 4, 2, 1), (16, 70, 2), "batch_last"),
        (MaskedConvTranspose1d, (70, 33, 3, 3, 2, 1), (3, 70, 5), "channels_last"),
        (MaskedLinear, (150, 70), (5, 150), "contiguous"),
        (MaskedLinear, (65, 9), (7, 90, 65), "with_gaps"),
    ],
)
def test_layers(device, layer, arguments, shape, order):
    layer = layer(*arguments, num_tasks=3, batch_last=order == "batch_last")
    assert_same_layer(layer, [signal(device, *shape, order=order)], FP32, order)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(device, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    layer = MaskedConv1d(70, 40, 5, padding=2, num_tasks=2, dtype=stored)
    x = signal(device, 16, 70, 3, order="batch_last", dtype=stored)
    with torch.autocast(device.type, dtype, enabled=autocast):
        assert assert_same_layer(layer, [x], TOLERANCES[dtype]).dtype == dtype


def test_tf32(device, fp32_precision):
    fp32_precision(conv="tf32", matmul="tf32")
    assert_same_layer(MaskedConv1d(70, 40, 5, padding=2, num_tasks=2), [signal(device, 16, 70, 3)], 2e-3)


def test_a_whole_unet(device):
    net = TemporalUNet(features=5, base=16, mults=(1, 2), horizon=4, num_tasks=2)
    step, target = torch.tensor([3.0, 70.0, 9.0, 150.0]), torch.rand(4, 1)
    assert_same_layer(net, [signal(device, 4, 5, 4), step.to(device), target.to(device)], 1e-3)


def test_sums_over_many_columns_are_split(device, monkeypatch):
    added = []
    add_parts = conv1d_weight_grad.add_parts
    monkeypatch.setattr(conv1d_weight_grad, "add_parts", lambda *args: added.append(add_parts(*args)))
    check(device, ConvSpec(Layout((9, 11, 2))), signal(device, 3, 11, 300), spare=5)
    assert added


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr("maskedrl.kernels.device.INT32_REACH", 0)
    check(device, SAME, signal(device, 3, 70, 5))


@pytest.mark.gpu
def test_a_stride_beyond_32_bits(device):
    x = torch.empty(2**31 + 2**20, dtype=torch.float16, device=device).as_strided((3, 70, 5), (2**30, 5, 1))
    layer = MaskedConv1d(70, 40, 5, padding=2, num_tasks=2, dtype=torch.float16)
    assert_same_layer(layer, [x.normal_().requires_grad_()], TOLERANCES[torch.float16])


def test_taps_that_meet_only_padding_are_not_read(device):
    values, bits = random_weight(SAME.layout, device, density=1)
    by_tap = values.detach().view(5, -1)
    by_tap[[0, 4]] = torch.nan
    x = signal(device, 32, 70, 2, order="batch_last")
    y = packed_conv1d(x, values, bits, None, SAME, batch_last=True)
    y.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (y, x.grad, values.grad))
    assert not values.grad.view(5, -1)[[0, 4]].any()


def test_values_are_never_read_past_their_end(device):
    bits = torch.full((5, 2, 40), -1, device=device)
    memory = torch.full((bits.numel() * 64,), torch.nan, device=device)
    values = memory[:3000].normal_().requires_grad_()
    x = signal(device, 3, 70, 5)
    y = packed_conv1d(x, values, bits, None, SAME)
    y.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (y, x.grad, values.grad))


def test_results_repeat_to_the_bit(device):
    values, bits = random_weight(SAME.layout, device)
    x = signal(device, 32, 70, 2, order="batch_last")

    def run():
        y = packed_conv1d(x, values, bits, None, SAME, batch_last=True)
        return y, *torch.autograd.grad(y.square().sum(), (x, values))

    first = run()
    for _ in range(200 if device.type == "cuda" else 1):
        assert all(map(torch.equal, run(), first))


def test_wrong_shapes_are_refused(device):
    values, bits = random_weight(SAME.layout, device)
    x = signal(device, 3, 70, 5)
    with pytest.raises(UserError, match="bias of shape"):
        packed_conv1d(x, values, bits, torch.zeros(39, device=device), SAME)
    with pytest.raises(UserError, match="bits of shape"):
        packed_conv1d(x, values, bits[:, :1], None, SAME)
