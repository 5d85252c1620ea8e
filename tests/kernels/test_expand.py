import pytest
import torch

from maskedrl.masks import Layout
from maskedrl.nn import MaskedConv2d
from maskedrl.ops import expand
from tests.kernels.reference import TOLERANCES, assert_same_function, assert_same_layer, random_weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "layout",
    [Layout((9, 70, 3)), Layout((130, 5, 4), transposed=True), Layout((1, 33)), Layout((4, 64, 2, 3))],
)
def test_values_are_moved_exactly(device, layout, dtype):
    values, bits = random_weight(layout, device, spare=5)
    values = values.detach().to(dtype).requires_grad_()
    assert_same_function(lambda values: expand(values, bits.to(values.device), layout), [values], 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_base_is_added(device, dtype):
    layout = Layout((9, 70, 3))
    values, bits = random_weight(layout, device)
    inputs = [x.detach().to(dtype).requires_grad_() for x in (values, torch.randn(9, 70, 3, device=device))]
    assert_same_function(
        lambda v, base: expand(v, bits.to(v.device), layout, base), inputs, TOLERANCES[dtype]
    )


def test_a_layer_on_the_plain_route(device):
    x = torch.randn(2, 20, 5, 5, device=device, requires_grad=True)
    assert_same_layer(MaskedConv2d(20, 6, 3, num_tasks=2), [x], TOLERANCES[torch.float32])


def test_values_are_never_read_past_their_end(device):
    values = torch.full((128,), torch.nan, device=device)[:70].fill_(1)
    dense = expand(values, torch.full((1, 1, 2), -1, device=device), Layout((2, 64)))
    assert dense.flatten().tolist() == [1] * 70 + [0] * 58
