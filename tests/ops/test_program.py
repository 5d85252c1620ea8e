import pytest
import torch

from maskedrl.masks import Layout
from maskedrl.ops import ConvSpec
from maskedrl.ops.program import Program, Shift
from tests.ops.compare import MEMORY_ORDERS, assert_matches
from tests.ops.test_conv1d import random_weight

pytestmark = pytest.mark.usefixtures("poisoned")


def build(width=24, batch_last=False):
    """Every kind of step, with results that are read once, twice and three times."""
    program, tensors = Program(width, 4, batch_last), []

    def conv(x, outputs, taps, stride=1, transposed=False):
        layout = Layout(
            (x.channels, outputs, taps) if transposed else (outputs, x.channels, taps), transposed
        )
        tensors.extend([*random_weight(layout, spare=1), torch.randn(outputs, requires_grad=True)])
        return program.conv(x, ConvSpec(layout, stride, (1, 1)))

    def norm(x, addend=None):
        tensors.extend(torch.randn(x.channels, requires_grad=True) for _ in range(2))
        return program.norm(x, 2, 1e-5, addend)

    first = norm(conv(program.mish(program.input), width, 3), program.input)
    second = norm(conv(first, width, 3), first)
    short = norm(conv(second, 80, 3, stride=2), Shift(3))
    long = norm(conv(short, 10, 4, stride=2, transposed=True))
    taken = conv(program.mish(program.take(Shift(70), 19)), 3, 6, transposed=True)
    gated = program.mish(program.join(long, taken), Shift(89))
    conv(program.join(program.join(gated, first), second), 5, 3)
    return program, tensors


def inputs(batch, width=24, order="contiguous"):
    x, shifts = torch.randn(batch, width, 4), torch.randn(batch, 90, 1)
    shifts[1::3, 89] = 0  # closes the gate
    return [MEMORY_ORDERS[order](tensor).requires_grad_() for tensor in (x, shifts)]


def check(program, tensors, arguments, order="contiguous", wrap=lambda function: function):
    places = [place for place, tensor in enumerate(tensors) if tensor.is_floating_point()]

    def calling(function):
        def call(x, shifts, *parameters):
            given = dict(zip(places, parameters, strict=True))
            return function(x, shifts, [given.get(place, tensor) for place, tensor in enumerate(tensors)])

        return wrap(call)

    reference = calling(lambda x, shifts, tensors: program.reference(x, shifts, *tensors))
    arguments = [*arguments, *(tensors[place] for place in places)]
    return assert_matches(calling(program), reference, arguments, order, tolerance=2e-5)


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (2, 2), (19, 1), (64, 3), (150, 1), (150, 2)])
def test_matches_float64(instruction_set, set_threads, batch, threads):
    set_threads(threads)
    (program, tensors), arguments = build(), inputs(batch)
    y = check(program, tensors, arguments)
    with torch.no_grad():
        assert torch.equal(program(*arguments, tensors), y)


@pytest.mark.parametrize("order", MEMORY_ORDERS)
@pytest.mark.parametrize("batch_last", [False, True])
def test_any_memory_order(order, batch_last):
    check(*build(batch_last=batch_last), inputs(70, order=order), order)


def test_a_large_network_shares_each_layer_among_threads(set_threads):
    set_threads(2)
    check(*build(560), inputs(66, 560))


def test_inputs_that_need_no_gradient():
    check(*build(), [tensor.detach() for tensor in inputs(5)])


def test_double_backward():
    def penalised(run):
        return lambda x, shifts, *rest: sum(
            grad.square().sum()
            for grad in torch.autograd.grad(
                run(x, shifts, *rest).tanh().sum(), (x, shifts), create_graph=True
            )
        )

    check(*build(), inputs(3), wrap=penalised)


def test_threads_repeat_to_the_bit(set_threads):
    set_threads(3)
    (program, tensors), arguments = build(), inputs(200)
    wanted = [tensor for tensor in (*arguments, *tensors) if tensor.requires_grad]
    runs = [torch.autograd.grad(program(*arguments, tensors).square().sum(), wanted) for _ in range(5)]
    assert all(torch.equal(*pair) for run in runs for pair in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("batch", [3, 150])
def test_refuses_what_does_not_fit(batch):
    (program, tensors), (x, shifts) = build(), inputs(batch)
    for arguments, complaint in [
        ((x, shifts, [tensors[0][:-2], *tensors[1:]]), "does not fit"),
        ((x, shifts[:, :82], tensors), "shifts has the wrong shape"),
        ((x, shifts[:, :89], tensors), "shifts has the wrong shape"),
        ((x, shifts[1:], tensors), "one batch size"),
        ((x[..., :3], shifts, tensors), "residual has the wrong shape"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            program(*arguments)
    program.join(*program.results[:2])
    with pytest.raises(ValueError, match="end in a convolution"):
        program(x, shifts, tensors)
