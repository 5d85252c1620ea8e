import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import maskedrl
from benchmarks.stock_transformer import StockTransformer
from maskedrl.errors import UserError
from maskedrl.models import DecisionTransformer
from maskedrl.ops import backend
from maskedrl.optim import MaskedAdam

OBS_DIMS, ACT_DIMS, CONTEXT = (3, 7, 5), (2, 4, 1), 6
SMALL = {"width": 16, "heads": 2, "hidden": 24, "general_blocks": 1, "expert_blocks": 2, "prompt_length": 3}

# A small batch runs in plain PyTorch, and a larger one on the kernels.
each_batch = pytest.mark.parametrize("size", [2, 19])
each_kind = pytest.mark.parametrize("masked", [False, True])


def network(task=1, tasks=3, **options):
    net = DecisionTransformer(OBS_DIMS[:tasks], ACT_DIMS[:tasks], max_timestep=50, **SMALL | options)
    maskedrl.set_task(net, task)
    return net.eval()


def window(size, task=1):
    states, actions = (torch.randn(size, CONTEXT, dims[task]) for dims in (OBS_DIMS, ACT_DIMS))
    return [torch.rand(size, CONTEXT), states, actions, torch.randint(50, (size, CONTEXT))]


def padding(size):
    """On either side, or both, leaving at least one step."""
    first, last = torch.randint(CONTEXT, (2, size, 1)).sort(0).values
    return (first <= torch.arange(CONTEXT)) & (torch.arange(CONTEXT) <= last)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def train(net, task, steps=3):
    maskedrl.set_task(net, task)
    optimizer = MaskedAdam(net.train().parameters(), lr=0.01)
    for step in range(steps):
        net(*window(8, task), generator=seeded(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    net.eval()


@settings(max_examples=settings().max_examples // 2)
@given(
    size=st.sampled_from([1, 8, 19, 64]),
    masked=st.booleans(),
    tasks=st.sampled_from([1, 3]),
    prompt_length=st.sampled_from([0, 3, 9]),
    blocks=st.sampled_from([(0, 1), (1, 0), (1, 2)]),
)
def test_matches_plain_pytorch_in_float64(size, masked, tasks, prompt_length, blocks):
    torch.manual_seed(size)
    task, counts = tasks // 2, dict(zip(("general_blocks", "expert_blocks"), blocks, strict=True))
    net = network(task, tasks, masked=masked, prompt_length=prompt_length, **counts)
    stock = StockTransformer(net).double().eval()
    steps, valid = window(size, task), padding(size)
    ours = net(*steps, valid)[valid]
    exact = stock(*(x.double() for x in steps[:3]), steps[3], valid)[valid]
    assert_close(ours.double(), exact, rtol=0, atol=2e-5)
    dy = torch.randn_like(ours)
    ours.backward(dy)
    exact.backward(dy.double())
    for name, weight in stock.named_parameters():
        module, _, tensor = name.rpartition(".")
        grad = getattr(net.get_submodule(module), tensor).grad
        expected = weight.grad * (weight != 0) if masked and weight.dim() == 2 else weight.grad
        assert (grad - expected).norm() <= 1e-4 * expected.norm() + 1e-5, name


@each_batch
@each_kind
@pytest.mark.parametrize("training", [False, True])
def test_an_action_depends_on_its_past_alone(size, masked, training):
    net, steps = network(masked=masked).train(training), window(size)
    before = net(*steps, generator=seeded(0))
    for t in range(CONTEXT):
        changed = [x.clone() for x in steps]
        for kind, (x, other) in enumerate(zip(changed, window(size), strict=True)):
            start = t if kind == 2 else t + 1  # its own label too
            x[:, start:] = other[:, start:]
        after = net(*changed, generator=seeded(0))
        assert torch.equal(after[:, : t + 1], before[:, : t + 1])
        assert (after[:, t + 1 :] != before[:, t + 1 :]).any(2).all()


@each_batch
def test_every_earlier_token_and_the_prompts_count(size):
    net, steps = network(), window(size)
    inputs = [x.requires_grad_() for x in steps[:3]]
    returns, states, actions = torch.autograd.grad(net(*steps)[:, -1].sum(), inputs)
    assert all(grad.all() for grad in (returns, states, actions[:, :-1]))
    net(*steps)[:, 0].sum().backward()
    assert all(block.prompt.tokens.grad.all() for block in net.blocks[1:])


@each_batch
@each_kind
def test_padding_may_hold_anything_on_either_side(size, masked):
    net, steps, valid = network(masked=masked), window(size), padding(size)
    clean = net(*steps, valid)
    for x in steps:
        x[~valid] = torch.nan if x.is_floating_point() else -(10**9)
    dirty = net(*steps, valid)
    assert torch.equal(dirty, clean)
    dirty[valid].sum().backward()
    assert all(p.grad.isfinite().all() for p in net.task_parameters(1))
    last = net.act(*steps, valid)
    for sample, kept in enumerate(valid):
        alone = net(*(x[sample, kept][None] for x in steps))[0]
        assert_close(dirty[sample, kept], alone)
        assert_close(last[sample], alone[-1])


@each_batch
def test_acting_has_no_dropout_and_late_timesteps_share_an_embedding(size):
    net, steps = network(), window(size)
    expected = net(*steps[:3], torch.full_like(steps[3], 49))[:, -1]
    assert_close(net.train().act(*steps[:3], steps[3] + 49), expected)


@each_batch
def test_dropout_draws_from_the_generator_alone_and_alike_on_every_back_end(size):
    net, steps, generator = network().train(), window(size), seeded(3)
    state = torch.get_rng_state()
    first, second = net(*steps, generator=generator), net(*steps, generator=generator)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(net(*steps, generator=seeded(3)), first)
    assert (first != second).all()
    with backend.using("reference"):
        assert_close(net(*steps, generator=seeded(3)), first)
    with pytest.raises(UserError, match="generator="):
        net(*steps)


def test_with_masks_later_tasks_change_no_bit():
    net, steps = network(masked=True), window(64, 0)
    assert not net.shared_parameters()
    train(net, 0)
    before = net(*steps)
    train(net, 1)
    train(net, net.add_task(OBS_DIMS[2], ACT_DIMS[2]) - 1)
    maskedrl.set_task(net, 0)
    assert torch.equal(net(*steps), before)


def test_adding_a_task_changes_no_bit_of_a_lone_one():
    net, steps = network(0, tasks=1, masked=True), window(64, 0)
    before = net(*steps)
    net.add_task(2, 2)
    assert torch.equal(net(*steps), before)


@pytest.mark.parametrize(("shared_experts", "blocks"), [(True, 3), (False, 1)])
def test_a_task_trains_its_own_and_the_shared_parameters(shared_experts, blocks):
    net = network(shared_experts=shared_experts)
    before = {p: p.detach().clone() for p in net.parameters()}
    train(net, 1)
    moved = {p for p, old in before.items() if not torch.equal(p, old)}
    assert moved == {*net.shared_parameters(), *net.task_parameters(1)}
    assert len(net.shared_parameters()) == 14 * blocks


def test_prompts_start_from_the_previous_tasks():
    net = network()
    train(net, 0)
    net.inherit_prompts(0)
    net.inherit_prompts(1)
    for prompt in (block.prompt for block in net.blocks[1:]):
        assert torch.equal(prompt.task1_tokens, prompt.task0_tokens)
        assert not torch.equal(prompt.task2_tokens, prompt.task0_tokens)


@each_kind
def test_an_added_task_trains_and_survives_files_copies_and_export(masked, tmp_path):
    net, twin = network(tasks=2, masked=masked), network(masked=masked)
    assert net.add_task(OBS_DIMS[2], ACT_DIMS[2]) == 2
    train(net, 2)
    maskedrl.save(net, tmp_path / "net.safetensors")
    maskedrl.load(twin, tmp_path / "net.safetensors")
    steps = window(9, 2)
    for other in (twin, copy.deepcopy(net), maskedrl.export(net)):
        assert_close(other(*steps), net(*steps))


@each_kind
def test_compiles_as_one_graph(masked):
    net, steps, valid = network(masked=masked), window(64), padding(64)
    y = torch.compile(net, fullgraph=True, backend="aot_eager")(*steps, valid)
    y.sum().backward()
    assert_close(y, net(*steps, valid))


@each_kind
def test_autocast(masked):
    net, steps = network(masked=masked), window(8)
    with torch.autocast("cpu", torch.bfloat16):
        y = net(*steps)
    y.sum().backward()
    assert_close(y.float(), net(*steps), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    "options",
    [{"heads": 3}, {"dropout": 1}, {"prompt_length": -1}, {"general_blocks": 0, "expert_blocks": 0}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        network(**options)


def test_bad_inputs_are_refused():
    net, steps = network(), window(2)
    with pytest.raises(UserError, match="each task needs"):
        DecisionTransformer([3, 4], [2])
    with pytest.raises(UserError, match=r"states \(B, K, 7\)"):
        net(*window(2, task=0))
    with pytest.raises(UserError, match="integers"):
        net.act(*steps[:3], steps[3].float())
    with pytest.raises(UserError, match="valid must be bool"):
        net(*steps, torch.ones(2, CONTEXT))
    with pytest.raises(UserError, match="no task 3"):
        net.inherit_prompts(3)
