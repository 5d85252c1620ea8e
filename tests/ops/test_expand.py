import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.masks import Layout, pack_bits, pack_values
from maskedrl.ops import expand
from maskedrl.ops.expand import pack

pytestmark = pytest.mark.usefixtures("poisoned")

sizes = st.sampled_from([1, 5, 64, 70, 200])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@given(
    channels=st.tuples(sizes, sizes),
    kernel=st.sampled_from([(), (5,), (3, 3)]),
    transposed=st.booleans(),
    based=st.booleans(),
    threads=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_values_land_in_their_places(
    monkeypatch, set_threads, backend, channels, kernel, transposed, based, threads, dtype
):
    monkeypatch.setenv("MASKEDRL_BACKEND", backend)
    set_threads(threads)
    layout = Layout((*channels, *kernel), transposed)
    weight, base, grad = torch.randn(3, *layout.shape, dtype=dtype)
    mask, spare = torch.rand(layout.shape) < 0.3, torch.ones(2, dtype=dtype)
    values = torch.cat([pack_values(weight, mask, layout), spare]).requires_grad_()

    dense = expand(values, pack_bits(mask, layout), layout, base.requires_grad_() if based else None)
    dense.backward(grad)

    assert torch.equal(dense, weight * mask + based * base)
    assert torch.equal(values.grad, torch.cat([pack_values(grad, mask, layout), 0 * spare]))
    assert not based or torch.equal(base.grad, grad)


@given(channels=st.tuples(sizes, sizes), taps=st.integers(1, 9), transposed=st.booleans())
def test_packing_by_kernel(instruction_set, channels, taps, transposed):
    layout = Layout((*channels, taps), transposed)
    weight, mask = torch.randn(layout.shape), torch.rand(layout.shape) < 0.3
    values, bits = pack(weight, mask, layout)
    assert torch.equal(values, pack_values(weight, mask, layout))
    assert torch.equal(bits, pack_bits(mask, layout))


def test_second_derivatives_and_compilation():
    layout = Layout((3, 5, 2))
    mask = torch.rand(layout.shape) < 0.5
    bits, values = (
        pack_bits(mask, layout),
        torch.randn(int(mask.sum()), dtype=torch.float64, requires_grad=True),
    )

    def cubed(values):
        return expand(values, bits, layout) ** 3

    assert torch.autograd.gradgradcheck(cubed, values)
    torch.compile(cubed, fullgraph=True, backend="aot_eager")(values).sum().backward()
    torch.testing.assert_close(values.grad, 3 * values**2)
