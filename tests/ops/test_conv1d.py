from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.masks import Layout, pack_bits, pack_values
from maskedrl.ops import ConvSpec, masked_conv1d, packed_conv1d, packed_linear
from maskedrl.ops.expand import expand_reference
from tests.ops.compare import MEMORY_ORDERS, assert_close, assert_matches, batch_last

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture(autouse=True)
def _always_packed(monkeypatch):
    for rule in ("packed_wins", "packing_wins"):
        monkeypatch.setattr(import_module("maskedrl.ops.conv1d"), rule, lambda *_: True)


def random_weight(layout, density=0.25, spare=0):
    mask = torch.rand(layout.shape) < density
    values = pack_values(torch.randn(layout.shape) / layout.inputs**0.5, mask, layout)
    return torch.cat([values, torch.randn(spare)]).requires_grad_(), pack_bits(mask, layout)


def check(
    spec, batch, length, density=0.25, order="contiguous", dy_order="contiguous", last=False, needs=(1, 1, 1)
):
    layout, padding = spec.layout, spec.padding[0]
    values, bits = random_weight(layout, density, spare=batch % 3)
    x = MEMORY_ORDERS[order](torch.randn(batch, layout.inputs, length))
    tensors = (x, values, torch.randn(layout.outputs))

    def reference(x, values, bias):
        weight = expand_reference(values, bits, layout)
        if layout.transposed:
            return F.conv_transpose1d(
                x, weight, bias, spec.stride, padding, spec.output_padding, 1, spec.dilation
            )
        return F.conv1d(F.pad(x, spec.padding), weight, bias, spec.stride, 0, spec.dilation)

    y = assert_matches(
        lambda x, values, bias: packed_conv1d(x, values, bits, bias, spec, last),
        reference,
        [tensor.requires_grad_(bool(need)) for tensor, need in zip(tensors, needs, strict=True)],
        dy_order,
        tolerance=5e-6,
    )
    assert (y.permute(1, 2, 0) if last else y).is_contiguous()


@given(data=st.data())
def test_any_convolution_matches_float64(instruction_set, set_threads, data):
    def integer(low, high):
        return data.draw(st.integers(low, high))

    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(integer(0, 1000))
    set_threads(one_of(1, 2, 3))
    transposed, stride, padding = one_of(False, True), integer(1, 4), integer(0, 6)
    channels = [one_of(1, 3, 17, 64, 65, 150) for _ in range(2)]
    spec = ConvSpec(
        Layout((*channels, integer(1, 6)), transposed),
        stride,
        (padding, padding + (0 if transposed else integer(0, 1))),
        integer(1, 3),
        output_padding=integer(0, stride - 1) if transposed else 0,
    )
    length = one_of(1, 2, 3, 8, 13, 70, 115)
    assume(spec.output_length(length) > 0)
    orders = one_of(*MEMORY_ORDERS), one_of(*MEMORY_ORDERS)
    needs = one_of((1, 1, 1), (0, 1, 1), (1, 0, 0), (0, 0, 1), (0, 1, 0))
    check(
        spec,
        one_of(1, 2, 5, 16, 32, 37, 131 if length < 20 else 3),
        length,
        one_of(0.25, 0.03, 1, 0),
        *orders,
        one_of(False, True),
        needs,
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("shape", "transposed", "stride", "padding", "batch", "length"),
    [
        ((256, 320, 5), False, 1, 2, 32, 2),
        ((128, 128, 3), False, 2, 1, 32, 8),
        ((128, 128, 4), True, 2, 1, 32, 4),
        ((300, 200, 5), False, 1, 2, 2, 4),
        ((2100, 40, 1), False, 1, 0, 70, 1),
        ((70, 130, 1), False, 1, 0, 2570, 1),
        ((333, 410, 5), False, 1, 2, 2, 2),
        ((130, 90, 3), False, 2, 1, 2, 7),
        ((130, 90, 4), True, 2, 1, 1, 3),
        ((24, 30, 7), False, 1, 3, 3, 900),
    ],
)
def test_threaded_sizes(
    instruction_set, set_threads, threads, shape, transposed, stride, padding, batch, length
):
    set_threads(threads)
    spec = ConvSpec(Layout(shape, transposed), stride, (padding, padding))
    check(spec, batch, length, order="batch_last", dy_order="batch_last", last=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("order", ["contiguous", "broadcast"])
@pytest.mark.parametrize("threads", [1, 3])
def test_long_sequences(instruction_set, set_threads, threads, order, transposed):
    set_threads(threads)
    spec = ConvSpec(Layout((70, 30, 3), transposed), padding=(5, 5), dilation=40)
    check(spec, 5, 203, order=order, dy_order=order)


@pytest.mark.parametrize("needs", [(1, 1, 1), (0, 1, 0), (1, 0, 1)])
@pytest.mark.parametrize(
    ("shape", "transposed", "stride", "batch", "length"),
    [
        ((9, 20, 3), False, 1, 203, 11),
        ((9, 20, 2), False, 3, 70, 41),
        ((9, 20, 3), False, 2, 11, 301),
        ((20, 9, 3), True, 3, 11, 100),
        ((5, 7, 4), True, 4, 1, 131),
        ((5, 7, 2), False, 7, 3, 705),
        ((3, 77, 1), False, 1, 2503, 1),
        ((21, 32, 1), False, 1, 1030, 1),
        ((150, 130, 1), False, 1, 1030, 1),
    ],
)
def test_large_activations_in_stock_order(
    instruction_set, set_threads, shape, transposed, stride, batch, length, needs
):
    """These go a slab at a time or, for a thin linear layer, by rows."""
    set_threads(sum(needs))
    check(ConvSpec(Layout(shape, transposed), stride), batch, length, needs=needs)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("leading", [(), (1,), (33,), (4, 5), (0,)])
def test_linear(leading, transposed):
    layout = Layout((70, 90), transposed)
    values, bits = random_weight(layout)

    def reference(x, values):
        weight = expand_reference(values, bits, layout)
        return x @ (weight if transposed else weight.t())

    x = torch.randn(*leading, layout.inputs, requires_grad=True)
    y = assert_matches(
        lambda x, values: packed_linear(x, values, bits, None, ConvSpec(layout)), reference, [x, values]
    )
    assert y.is_contiguous()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [(3, 12, 9), (12, 9), (0, 12, 9)])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"padding": "same"},
        {"padding": "valid", "stride": (2,)},
        {"groups": 3, "padding": [2], "dilation": 2},
    ],
)
def test_masked_conv1d_ignores_what_is_masked_out(monkeypatch, backend, shape, arguments):
    monkeypatch.setenv("MASKEDRL_BACKEND", backend)
    mask = torch.rand(6, 12 // arguments.get("groups", 1), 4) < 0.3
    weight = torch.randn(mask.shape).masked_fill(~mask, torch.nan)
    assert_matches(
        lambda x, weight, bias: masked_conv1d(x, weight, mask, bias, **arguments),
        lambda x, weight, bias: F.conv1d(x, weight.masked_fill(~mask, 0), bias, **arguments),
        [tensor.requires_grad_() for tensor in (torch.randn(shape), weight, torch.randn(6))],
    )


@pytest.fixture
def case():
    spec = ConvSpec(Layout((20, 70, 3)), padding=(1, 1))
    values, bits = random_weight(spec.layout)
    inputs = [torch.randn(5, 70, 6, requires_grad=True), values, torch.randn(20, requires_grad=True)]
    return (
        lambda x, values, bias: packed_conv1d(x, values, bits, bias, spec),
        lambda x, values, bias: F.conv1d(x, expand_reference(values, bits, spec.layout), bias, padding=1),
        inputs,
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]
)
def test_other_dtypes(case, dtype, tolerance):
    operator, reference, inputs = case
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    assert assert_matches(operator, reference, inputs, tolerance=tolerance).dtype == dtype


def test_parameters_with_gaps(case):
    operator, reference, (x, values, _) = case
    spaced = torch.randn(2 * len(values))[::2], torch.randn(1).expand(20)
    assert_matches(operator, reference, [x, *(tensor.requires_grad_() for tensor in spaced)])


def test_linear_takes_jagged_and_sparse_inputs():
    layout, x = Layout((6, 70)), torch.randn(5, 70)
    values, bits = random_weight(layout)
    expected = packed_linear(x, values, bits, None, ConvSpec(layout))
    jagged = torch.nested.nested_tensor(list(x.split(3)), layout=torch.jagged)
    assert_close(packed_linear(jagged, values, bits, None, ConvSpec(layout)).values(), expected, 1e-5)
    assert_close(packed_linear(x.to_sparse(), values, bits, None, ConvSpec(layout)), expected, 1e-5)


def test_autocast(case):
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_matches(*case, tolerance=1e-2).dtype == torch.bfloat16


def test_double_backward(case):
    def penalised(conv):
        return lambda x, *rest: torch.autograd.grad(conv(x, *rest).tanh().sum(), x, create_graph=True)[0]

    assert_matches(penalised(case[0]), penalised(case[1]), case[2], tolerance=1e-5)


def test_function_transforms(case):
    operator, reference, (x, *rest) = case
    per_sample = [
        torch.func.vmap(torch.func.grad(lambda x, f=f: f(x, *rest).tanh().sum()))(x) for f in case[:2]
    ]
    assert_close(*per_sample)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        assert_close(
            *(torch.autograd.forward_ad.unpack_dual(f(dual, *rest)).tangent for f in (operator, reference))
        )


def test_compiles_as_one_graph(case):
    operator, reference, (x, *rest) = case
    compiled = torch.compile(operator, fullgraph=True, backend="aot_eager")
    for batch in (5, 3, 4):
        assert_matches(compiled, reference, [x[:batch].detach().requires_grad_(), *rest])


def test_opcheck():
    values, bits = random_weight(Layout((20, 70, 3)))
    common, geometry = ("cpu", torch.randn(5, 70, 6), values.detach(), bits), (1, 1, 1, False, False)
    torch.library.opcheck(torch.ops.maskedrl.conv1d_forward, (*common, None, *geometry, 6, True))
    torch.library.opcheck(
        torch.ops.maskedrl.conv1d_backward, (*common, torch.randn(5, 20, 6), *geometry, [True] * 3)
    )


def test_threads_repeat_to_the_bit(set_threads):
    set_threads(4)
    spec = ConvSpec(Layout((96, 100, 3)), padding=(1, 1))
    values, bits = random_weight(spec.layout)
    x = torch.randn(20, 100, 30, requires_grad=True)

    def run():
        y = packed_conv1d(x, values, bits, None, spec)
        return torch.cat(
            [part.flatten() for part in (y, *torch.autograd.grad(y.square().sum(), (x, values)))]
        )

    first = run()
    assert all(torch.equal(run(), first) for _ in range(20))


def test_a_nan_stays_in_its_sample(case):
    operator, _, (x, *rest) = case
    spoiled = batch_last(x.detach())
    spoiled[2] = torch.nan
    others = [0, 1, 3, 4]
    assert torch.equal(operator(spoiled, *rest)[others], operator(x, *rest)[others])


def test_refuses_a_mask_that_does_not_fit():
    spec = ConvSpec(Layout((4, 10, 1)))
    values, bits = random_weight(spec.layout, density=0.5)
    x = torch.randn(2, 10, 3)
    for bad_values, bad_bits in [(values[:-1], bits), (torch.randn(999), bits | 1 << 10)]:
        with pytest.raises(ValueError, match="does not fit"):
            packed_conv1d(x, bad_values, bad_bits, None, spec)


def test_bad_arguments_are_named():
    x, weight, mask = torch.randn(2, 4, 5), torch.randn(3, 4, 3), torch.ones(3, 4, 3, dtype=torch.bool)
    with pytest.raises(UserError, match="bool mask"):
        masked_conv1d(x, weight, mask.float())
    with pytest.raises(UserError, match="stride"):
        masked_conv1d(x, weight, mask, stride=0)
    with pytest.raises(UserError, match="stride"):
        masked_conv1d(x, weight, mask, stride=1.5)
    spec = ConvSpec(Layout((4, 3, 3), transposed=True), output_padding=1)
    with pytest.raises(RuntimeError, match="output padding"):
        packed_conv1d(x, *random_weight(spec.layout), None, spec)
    with pytest.raises(UserError, match="'same' at stride 1"):
        masked_conv1d(x, weight, mask, stride=2, padding="same")
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        masked_conv1d(x[:, :3], weight, mask)
    with pytest.raises(RuntimeError, match="Kernel size"):
        masked_conv1d(x[..., :2], weight, mask)
