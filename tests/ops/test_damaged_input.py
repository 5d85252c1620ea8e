"""Whatever a mask or a file holds, the kernels raise or stay in bounds. `make sanitize` checks the bounds."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskedrl
from maskedrl.errors import UserError
from maskedrl.masks import Layout, pack_bits, unpack_bits
from maskedrl.nn import MaskedConv1d, MaskedLinear
from maskedrl.ops import ConvSpec, expand, packed_conv1d
from maskedrl.ops.backend import launch

sizes = st.sampled_from([1, 2, 17, 64, 65, 130])


@given(
    shape=st.tuples(sizes, sizes, st.integers(1, 4)),
    transposed=st.booleans(),
    batch=st.sampled_from([1, 2, 19]),
    spare=st.sampled_from([0, -1, 3, -1000]),
    flips=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 63)), max_size=3),
)
def test_a_damaged_mask_is_refused_exactly_when_it_does_not_fit(
    instruction_set, shape, transposed, batch, spare, flips
):
    layout = Layout(shape, transposed)
    mask = torch.rand(shape) < 0.4
    bits, values = pack_bits(mask, layout), torch.randn(max(0, int(mask.sum()) + spare), requires_grad=True)
    for word, bit in flips:
        bits.view(-1)[word % bits.numel()] ^= torch.tensor(1) << bit
    kept = unpack_bits(bits, layout)
    fits = torch.equal(pack_bits(kept, layout), bits) and kept.sum() <= len(values)
    x = torch.randn(batch, layout.inputs, 4, requires_grad=True)

    for operator in (
        lambda: packed_conv1d(x, values, bits, None, ConvSpec(layout)),
        lambda: expand(values, bits, layout),
    ):
        with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="does not fit"):
            operator().sum().backward()
            assert values.grad.isfinite().all()


@given(data=st.data())
def test_the_bindings_take_any_shapes_and_geometry(instruction_set, data):
    """Each size is usually right and sometimes not, and the geometry need not lead to the output's length."""

    def near(size):
        return max(0, size + data.draw(st.sampled_from([0] * 30 + [-1, 1])))

    batch, inputs, outputs, length, new_length = (data.draw(st.sampled_from([1, 3, 8, 70])) for _ in range(5))
    geometry = [data.draw(st.sampled_from(choices)) for choices in ([1, 2, 99], [0, 2, -3, 999], [1, 7, 999])]
    geometry += [data.draw(st.booleans()), False]
    layout = Layout((near(outputs) or 1, near(inputs) or 1, 3))
    bits, values = pack_bits(torch.rand(layout.shape) < 0.3, layout), torch.randn(layout.numel)
    x, bias = torch.randn(near(batch), inputs, length), torch.randn(near(outputs))
    y = torch.full((near(batch), near(outputs), new_length), torch.nan)
    grads = [torch.full(list(map(near, shape)), torch.nan) for shape in (x.shape, values.shape, (outputs,))]

    with contextlib.suppress(ValueError):
        launch("cpu", "conv1d_forward", x, values, bits, bias, *geometry, new_length, False, y)
        assert y.isfinite().all()
        launch("cpu", "conv1d_backward", x, values, bits, y, *geometry, None, *grads)
        assert all(grad.isfinite().all() for grad in grads)


@given(places=st.lists(st.floats(0, 0.9999), min_size=1, max_size=8), byte=st.integers(0, 255))
def test_a_damaged_file_is_refused_or_runs(tmp_path, places, byte):
    def build():
        return torch.nn.Sequential(MaskedConv1d(9, 3, 3, num_tasks=2), MaskedLinear(5, 4, num_tasks=2))

    path, model, x = tmp_path / "model.safetensors", build(), torch.randn(2, 9, 7)
    path.unlink(missing_ok=True)
    maskedrl.save(build(), path)
    content = bytearray(path.read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    for place in places:  # mostly in the tensors: damage to the header seldom gets past the parser
        content[
            int(header * place * 10) if place < 0.1 else header + int((len(content) - header) * place)
        ] = byte
    path.write_bytes(content)
    before = model(x)

    try:
        maskedrl.load(model, path)
    except UserError:
        assert torch.equal(model(x), before)
    for task in range(2):
        maskedrl.set_task(model, task)
        model(x).sum().backward()
