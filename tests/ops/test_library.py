"""Each operator under the parts of PyTorch that cannot see into a kernel."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from maskedrl.masks import Layout, pack_bits
from maskedrl.ops import ConvSpec, expand, group_norm_mish, masked_conv1d, packed_conv1d
from tests.ops.compare import assert_close, assert_matches, batch_last

LAYOUT = Layout((40, 40, 3))
MASK = torch.rand(LAYOUT.shape, generator=torch.Generator().manual_seed(0)) < 0.25
BITS, OWNED = pack_bits(MASK, LAYOUT), int(MASK.sum())

# Each maps an x (2, 40, 3) and a weight of the given shape to x's shape.
OPERATORS = {
    "packed": (lambda x, w: packed_conv1d(x, w, BITS, None, ConvSpec(LAYOUT, padding=(1, 1))), (OWNED,)),
    "masked": (lambda x, w: masked_conv1d(x, w, MASK, padding=1), LAYOUT.shape),
    "expand": (lambda x, w: x * expand(w, BITS, LAYOUT)[:2], (OWNED,)),
    "norm": (lambda x, w: group_norm_mish(batch_last(x), 2, w, w, addend=x), (40,)),
}


@pytest.fixture(params=OPERATORS)
def case(request):
    operator, shape = OPERATORS[request.param]
    return operator, [torch.randn(2, 40, 3).requires_grad_(), (torch.randn(shape) / 4).requires_grad_()]


def test_create_graph_counts_a_reused_weight_once_for_each_use(case):
    operator, inputs = case

    def slope(x, w):
        return torch.autograd.grad(operator(operator(x, w), w).square().sum(), w, create_graph=True)[0]

    x, w = inputs
    assert_close(slope(x, w), torch.autograd.grad(operator(operator(x, w), w).square().sum(), w)[0], 1e-5)
    assert_matches(slope, slope, inputs, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("by", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(case, by):
    operator, inputs = case
    y, dys = operator(*inputs), torch.randn(4, 2, 40, 3)

    def grads(dy, **options):
        return torch.autograd.grad(y, inputs, dy, retain_graph=True, **options)

    batched = torch.vmap(grads)(dys) if by == "vmap" else grads(dys, is_grads_batched=True)
    for together, *apart in zip(batched, *map(grads, dys), strict=True):
        assert_close(together, torch.stack(apart), 1e-5)


def test_a_gradient_that_is_zero_by_a_flag(case):
    operator, inputs = case
    assert not any(grad.any() for grad in torch.autograd.grad(operator(*inputs).sgn().sum(), inputs))


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_traced_graph_holds_the_kernels(case, mode):
    operator, inputs = case

    def both_ways(x, w):
        y = operator(x, w)
        return y, *torch.autograd.grad(y.square().sum(), (x, w))

    graph = make_fx(both_ways, tracing_mode=mode, _allow_non_fake_inputs=True)(*inputs)
    others = [torch.randn_like(tensor).requires_grad_() for tensor in inputs]
    with torch.no_grad():
        results = graph(*others)
    for result, expected in zip(results, both_ways(*others), strict=True):
        assert_close(result, expected, 1e-5)
