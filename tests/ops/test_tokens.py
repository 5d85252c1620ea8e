"""The transformer's operators, on activations (L, C, B)."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.ops import Dropout, attention, backend, dropout_add_norm, linear
from tests.ops.compare import MEMORY_ORDERS, assert_close, assert_matches

pytestmark = pytest.mark.usefixtures("poisoned")

batches = st.sampled_from([8, 16, 21, 64, 83])
orders = st.sampled_from(list(MEMORY_ORDERS))
rates = st.sampled_from([0, 0.3])


def mask(rate):
    return Dropout.draw(rate, 1, torch.Generator().manual_seed(7))[0]


DROPOUT = mask(0.3)


def leaves(*tensors, wanted=(True,) * 4):
    return [x if x is None else x.requires_grad_(need) for x, need in zip(tensors, wanted, strict=False)]


@given(
    shape=st.tuples(st.sampled_from([1, 3, 30]), st.sampled_from([1, 17, 64, 130]), batches),
    outputs=st.sampled_from([1, 7, 96]),
    relu=st.booleans(),
    wanted=st.tuples(*[st.booleans()] * 3).filter(any),
    order=st.tuples(orders, orders),
    threads=st.integers(1, 3),
)
def test_linear(instruction_set, set_threads, shape, outputs, relu, wanted, order, threads):
    def reference(x, weight, bias):
        y = weight @ x + bias[:, None]
        return y.relu() if relu else y

    set_threads(threads)
    torch.manual_seed(outputs)
    # Sums of sixteenths are exact, so no entry lies on the other side of the ReLU's kink in float64.
    x, weight, bias = (torch.randint(-32, 33, size) / 16 for size in (shape, (shape[1], outputs), (outputs,)))
    inputs = leaves(MEMORY_ORDERS[order[0]](x), weight.t(), bias, wanted=wanted)
    y = assert_matches(lambda *inputs: linear(*inputs, relu), reference, inputs, order[1], 2e-5)
    assert y.grad_fn.name().startswith("_Linear")


def check_norm(x, residual, rate=0, used=(0, 1), order="contiguous", tolerance=1e-5):
    def reference(x, residual, weight, bias):
        stream = mask(rate)(x) + (0 if residual is None else residual)
        return stream, F.layer_norm(stream.mT, weight.shape, weight, bias).mT

    def ours(*inputs):
        outputs = dropout_add_norm(*inputs, dropout=mask(rate))
        assert outputs[1].grad_fn.name().startswith("_DropoutAddNorm")
        return outputs

    def chosen(function):
        return lambda *inputs: torch.cat([y for i, y in enumerate(function(*inputs)) if i in used])

    inputs = leaves(x, residual, *torch.randn(2, x.shape[1]), wanted=(True, True, 1 in used, 1 in used))
    return assert_matches(chosen(ours), chosen(reference), inputs, order, tolerance)


@given(
    shape=st.tuples(st.sampled_from([1, 3, 30]), st.sampled_from([9, 64, 130]), batches),
    rate=rates,
    added=st.booleans(),
    used=st.sampled_from([(0,), (1,), (0, 1)]),
    order=st.tuples(orders, orders, orders),
    threads=st.integers(1, 3),
)
def test_dropout_add_norm(instruction_set, set_threads, shape, rate, added, used, order, threads):
    set_threads(threads)
    torch.manual_seed(shape[2])
    x, residual = (MEMORY_ORDERS[name](torch.randn(shape)) for name in order[:2])
    check_norm(x, residual if added else None, rate, used, order[2])


def test_the_norm_of_a_large_common_offset_and_of_a_constant():
    check_norm(1000 + torch.randn(2, 64, 9), None, used=(1,), tolerance=2e-4)
    check_norm(torch.full((2, 16, 9), 7.0), None)


def attention_reference(query, pairs, prompt, valid, heads, rows, dropout):
    """One query at a time."""
    length, _, batch = pairs.shape
    shared = 0 if prompt is None else len(prompt)
    pairs = pairs if prompt is None else torch.cat([prompt[..., None].expand(-1, -1, batch), pairs])
    keys, values = pairs.unflatten(1, (2, heads, -1)).unbind(1)
    factors = dropout(torch.ones(heads, len(query), len(pairs), batch, dtype=query.dtype))
    results = []
    for i, token in enumerate(range(length)[rows]):
        seen = torch.zeros(len(pairs), 1, batch, dtype=torch.bool)
        seen[: shared + token + 1] = True
        if valid is not None:
            seen[shared : shared + token, 0] = valid[:token]
        scores = (query[i].unflatten(0, (heads, -1)) * keys).sum(2) / keys.shape[2] ** 0.5
        weights = scores.masked_fill(~seen, -torch.inf).softmax(0) * factors[:, i].transpose(0, 1)
        results.append((weights[:, :, None] * values).sum(0).flatten(0, 1))
    return torch.stack(results)


def check_attention(length, heads, width, batch, shared, rows, valid, rate, order="contiguous", gain=1):
    options = torch.rand(length, batch) < valid if valid < 1 else None, heads, rows, mask(rate)
    query, pairs = (torch.randn(length, n * heads * width, batch) for n in (1, 2))
    prompt = None if shared is None else torch.randn(shared, 2 * heads * width)
    return assert_matches(
        lambda *inputs: attention(*inputs, *options),
        lambda *inputs: attention_reference(*inputs, *options),
        leaves(MEMORY_ORDERS[order](gain * query[rows]), MEMORY_ORDERS[order](pairs), prompt),
        order,
        5e-6 * gain,
    )


@given(
    length=st.sampled_from([2, 7, 18]),
    heads=st.sampled_from([1, 3]),
    width=st.sampled_from([1, 6, 37]),
    batch=st.sampled_from([3, 8, 16, 37]),
    shared=st.sampled_from([None, 0, 1, 6]),
    rows=st.sampled_from([slice(None), slice(1, None, 3), slice(-1, None), slice(0, 5, 2)]),
    valid=st.sampled_from([0, 0.6, 1]),
    rate=rates,
    order=orders,
    threads=st.integers(1, 3),
)
def test_attention(
    instruction_set, set_threads, length, heads, width, batch, shared, rows, valid, rate, order, threads
):
    set_threads(threads)
    torch.manual_seed(batch)
    y = check_attention(length, heads, width, batch, shared, rows, valid, rate, order)
    assert y.grad_fn.name().startswith("_Attention") == (batch >= 8)


def test_attention_with_extreme_scores(instruction_set):
    check_attention(9, 1, 16, 9, 2, slice(None), 0.6, 0, gain=200)


def test_attention_at_the_papers_size_on_two_threads(set_threads):
    set_threads(2)
    check_attention(60, 1, 128, 17, 20, slice(1, None, 3), 0.9, 0.1)


def test_a_nan_stays_in_its_sample():
    x, ones = torch.randn(5, 8, 9), torch.ones(8)
    x[0, 0, 2] = torch.nan
    y = linear(dropout_add_norm(x, None, ones, ones)[1], torch.randn(16, 8), torch.zeros(16), relu=True)
    y = attention(x, y)
    assert y[..., 2].isnan().all()
    assert y.isnan().sum() == 5 * 8


def block(x, weight, dropout=DROPOUT):
    """All three operators, for x (L, 8, B) and a weight (16, 8)."""
    stream, normed = dropout_add_norm(x, x.flip(0), weight[0], weight[1], dropout=dropout)
    return attention(stream, linear(normed, weight, weight[:, 0], relu=True), weight.t(), dropout=dropout)


def block_inputs():
    return leaves(torch.randn(5, 8, 9), torch.randn(16, 8) / 4)


def test_double_backward_through_a_block_used_twice():
    def slope(x, weight):
        y = block(block(x, weight), weight)
        return torch.autograd.grad(y.square().sum(), weight, create_graph=True)[0]

    assert_matches(slope, slope, block_inputs(), tolerance=1e-4)  # float64 takes the reference path


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_without_memory():
    inputs, dys = block_inputs(), torch.randn(2, 5, 8, 9)
    y = block(*inputs)
    together = torch.autograd.grad(y, inputs, dys, retain_graph=True, is_grads_batched=True)
    for batched, alone in zip(together, torch.autograd.grad(y, inputs, dys[1]), strict=True):
        assert_close(batched[1], alone, 1e-5)
    assert not any(grad.any() for grad in torch.autograd.grad(block(*inputs).sgn().sum(), inputs))


def test_compiles_as_one_graph():
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, block, block_inputs(), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_empty_batches_take_the_reference(dtype):
    x, weight = torch.randn(5, 8, 9).to(dtype), torch.randn(16, 8).to(dtype) / 4
    assert block(x, weight).dtype == dtype
    assert_close(block(x, weight), block(x.float(), weight.float()), 0.05)
    assert block(x[..., :0], weight).shape == (5, 8, 0)


def test_wrong_shapes_are_refused():
    x, pairs, ones = torch.randn(5, 8, 9), torch.randn(5, 16, 9), torch.ones(8)
    for call in [
        lambda: linear(x, torch.ones(8, 7), ones),
        lambda: dropout_add_norm(x, x[:1], ones, ones),
        lambda: dropout_add_norm(x, None, ones[:7], ones),
        lambda: attention(x, x),
        lambda: attention(x, pairs, torch.ones(2, 8)),
        lambda: attention(x, pairs, valid=torch.ones(9, 5, dtype=torch.bool)),
        lambda: attention(x, pairs, heads=3),
        lambda: attention(x, pairs, rows=slice(1, None)),
        lambda: attention(x, pairs, rows=slice(None, None, -1)),
    ]:
        with pytest.raises(UserError, match="expected"):
            call()
    with pytest.raises(ValueError, match="must stand at a token"):
        backend.launch("cpu", "attention_forward", x, pairs, None, None, 1, 1, 1, None, 0, x.clone())
