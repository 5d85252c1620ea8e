import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.ops import group_norm_mish
from maskedrl.ops.group_norm_mish import mish
from tests.ops.compare import MEMORY_ORDERS, assert_matches, batch_last

pytestmark = pytest.mark.usefixtures("poisoned")


def check(x, groups, addend=None, order="batch_last", gain=1.0, wrap=lambda f: f, tolerance=1e-5):
    def reference(x, weight, bias, addend):
        y = F.mish(F.group_norm(x.contiguous(), groups, weight, bias))
        return y if addend is None else y + addend

    weight, bias = gain * torch.randn(2, x.shape[1], dtype=x.dtype)
    return assert_matches(
        wrap(lambda x, weight, bias, addend: group_norm_mish(x, groups, weight, bias, addend=addend)),
        reference,
        [
            None if tensor is None else tensor.requires_grad_()
            for tensor in (batch_last(x), weight, bias, addend)
        ],
        order,
        tolerance,
    )


@given(
    batch=st.sampled_from([1, 2, 7, 16, 35]),
    groups=st.sampled_from([1, 3, 8]),
    width=st.sampled_from([4, 9, 64]),
    length=st.sampled_from([1, 2, 8, 21]),
    added=st.sampled_from([None, "shift", "residual"]),
    orders=st.tuples(*[st.sampled_from(list(MEMORY_ORDERS))] * 2),
    threads=st.integers(1, 3),
)
def test_matches_float64(instruction_set, set_threads, batch, groups, width, length, added, orders, threads):
    set_threads(threads)
    torch.manual_seed(batch)
    x = torch.randn(batch, groups * width, length)
    addend = added and MEMORY_ORDERS[orders[0]](torch.randn(*x.shape[:2], 1 if added == "shift" else length))
    y = check(x, groups, addend, orders[1])
    assert y.grad_fn.name().startswith("_GroupNormMish")


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 4), (2, 2), (2, 8), (4, 2), (8, 1)])
@pytest.mark.parametrize("added", [None, "shift", "residual"])
def test_tiny_batches(instruction_set, batch, length, added):
    x = 10 + torch.randn(batch, 3 * 80, length)
    check(x, 3, added and batch_last(torch.randn(batch, 3 * 80, 1 if added == "shift" else length)))


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (700, 128)])
def test_mish_alone(instruction_set, shape):
    def slope(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    x = (10 * torch.randn(shape)).t().requires_grad_()
    assert assert_matches(mish, F.mish, [x]).grad_fn.name().startswith("_Mish")
    assert_matches(slope(mish), slope(F.mish), [x], tolerance=1e-5)


def test_extreme_activations(instruction_set):
    check(torch.randn(5, 64, 4), 8, gain=100.0)


def test_a_large_common_offset_keeps_its_digits():
    check(1000 + torch.randn(5, 64, 4), 8, tolerance=2e-4)


def test_a_constant_input():
    check(torch.full((3, 16, 4), 7.0), 2)


def test_half_precision():
    x = torch.randn(5, 16, 4, dtype=torch.bfloat16)
    assert check(x, 2, torch.randn_like(x), tolerance=2e-2).dtype == torch.bfloat16


def test_parameters_with_gaps():
    x, (weight, bias) = batch_last(torch.randn(5, 16, 4)), torch.randn(16, 2).requires_grad_().unbind(1)

    def norm(x, weight, bias):
        return group_norm_mish(x, 2, weight, bias)

    assert_matches(norm, norm, [x, weight, bias], tolerance=1e-5)  # float64 takes the reference path


def test_compiles_as_one_graph():
    check(
        torch.randn(5, 16, 4),
        2,
        torch.randn(5, 16, 1),
        wrap=torch.compile(fullgraph=True, backend="aot_eager"),
    )


def test_double_backward():
    x, weight, bias = (
        tensor.requires_grad_() for tensor in (batch_last(torch.randn(3, 8, 4)), *torch.randn(2, 8))
    )

    def slope(x, weight, bias):
        return torch.autograd.grad(group_norm_mish(x, 2, weight, bias).square().sum(), x, create_graph=True)[
            0
        ]

    assert_matches(slope, slope, [x, weight, bias], tolerance=1e-4)  # float64 takes the reference path


def test_a_nan_stays_in_its_sample():
    x = batch_last(torch.randn(4, 16, 4))
    x[1, 0, 0] = torch.nan
    y = group_norm_mish(x, 1, torch.ones(16), torch.zeros(16))
    assert y[1].isnan().all()
    assert y[[0, 2, 3]].isfinite().all()
