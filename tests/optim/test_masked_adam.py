import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import AdamW, lr_scheduler
from torch.testing import assert_close

from maskedrl.errors import UserError
from maskedrl.optim import MaskedAdam
from tests.backends import each_route, thread_counts  # noqa: F401


def parameters(*shapes, device="cpu", dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def twins(params, dtype=torch.float64):
    return [nn.Parameter(p.detach().to(dtype, copy=True)) for p in params]


def step_together(*optimizers, steps=1):
    """Gives all optimisers' parameters the same random gradients, and steps."""
    lists = [[p for group in opt.param_groups for p in group["params"]] for opt in optimizers]
    for _ in range(steps):
        for params in zip(*lists, strict=True):
            grad = torch.randn(params[0].shape).to(params[0].dtype)
            for p in params:
                p.grad = grad.to(p, copy=True)
        for opt in optimizers:
            opt.step()


def assert_match(ours, exact, tolerance=2e-6):
    assert_close(ours, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_same_bits(a, b):
    assert_close(a, b, rtol=0, atol=0)


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 16, 65, 2048, 2049, 9001]), min_size=1, max_size=4),
    density=st.sampled_from([None, 0.0, 0.3, 1.0]),
    limit=st.sampled_from([None, 0.5, 1e4]),
    options=st.fixed_dictionaries(
        {
            "lr": st.sampled_from([0.0, 1e-3, 0.1]),
            "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
            "eps": st.sampled_from([1e-8, 1e-2]),
            "weight_decay": st.sampled_from([0.0, 0.1]),
            "amsgrad": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
)
def test_equals_float64_adamw_on_owned_weights_and_leaves_the_rest(device, sizes, density, limit, options):
    torch.manual_seed(sum(sizes))
    params = parameters(*sizes, device=device)
    start = twins(params, torch.float32)
    owned = [torch.rand(size).to(device) < (1 if density is None else density) for size in sizes]
    exact = twins([p[mask] for p, mask in zip(params, owned, strict=True)])
    masks = None if density is None else dict(zip(params, owned, strict=True))
    ours, theirs = MaskedAdam(params, **options, masks=masks, max_grad_norm=limit), AdamW(exact, **options)
    for _ in range(4):
        for p, mask, twin in zip(params, owned, exact, strict=True):
            p.grad = torch.randn_like(p).where(mask, math.nan)
            twin.grad = p.grad[mask].double()
        nn.utils.clip_grad_norm_(exact, limit or math.inf)
        ours.step()
        theirs.step()
    for p, mask, twin, before in zip(params, owned, exact, start, strict=True):
        assert_match(p[mask], twin)
        assert_same_bits(p[~mask], before[~mask])
        for name, cancelled in [("exp_avg", 1e-7), ("exp_avg_sq", 0)]:
            expected = theirs.state[twin][name]
            assert ours.state[p][name].shape == expected.shape
            assert (ours.state[p][name] - expected).norm() <= 1e-5 * expected.norm() + cancelled


def test_many_tensors_in_groups_of_mixed_dtypes_share_one_norm(device):
    params = parameters(*range(1, 130), (), (3, 4, 5), device=device)
    params += parameters(50, device=device, dtype=torch.float64)
    exact = twins(params)

    def groups(ps):
        return [{"params": ps[:70], "lr": 0.05}, {"params": ps[70:], "weight_decay": 0.5}]

    ours, theirs = MaskedAdam(groups(params), eps=0.01, max_grad_norm=1), AdamW(groups(exact), eps=0.01)
    theirs.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(exact, 1) and None)
    step_together(ours, theirs, steps=3)
    assert_match(params, exact)


def test_a_later_task_starts_afresh_and_cannot_reach_an_earlier_one(device):
    first, second = parameters(100, 100, device=device)
    opt = MaskedAdam([first, second], lr=0.01, max_grad_norm=1, ema_decay=0.9)
    for _ in range(30):
        first.grad = torch.randn_like(first)
        opt.step()
    assert second not in opt.state
    opt.zero_grad()
    before, start = copy.deepcopy((first, opt.state[first])), second.detach().clone()
    second.grad = torch.ones_like(second)
    opt.step()
    assert_match(second, start * (1 - 1e-4) - 0.01)
    second.grad.fill_(math.nan)
    opt.step()
    assert_same_bits((first, opt.state[first]), before)


def test_the_thread_count_does_not_change_a_bit(at_threads):
    results = []
    for threads in (1, 2, 3):
        at_threads(threads)
        torch.manual_seed(0)
        results.append(parameters(5, 70_001, 3, 20_000))
        step_together(MaskedAdam(results[-1], eps=0.1, max_grad_norm=1), steps=2)
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_stay_finite_under_tiny_zero_and_huge_gradients(device, dtype):
    (p,) = parameters(6, device=device, dtype=dtype)
    (exact,) = twins([p])
    p.grad = torch.tensor([0, 1e-7, 1e-4, -1, 6e4, -6e4]).to(p)
    exact.grad = p.grad.double()
    MaskedAdam([p], lr=0.25).step()
    AdamW([exact], lr=0.25).step()
    assert_close(p, exact.to(dtype))


def test_float64_keeps_its_precision(device):
    params = parameters(40, device=device, dtype=torch.float64)
    exact = twins(params)
    step_together(MaskedAdam(params), AdamW(exact), steps=5)
    assert_match(params, exact, 1e-14)


@pytest.mark.parametrize("masked", [False, True])
def test_any_strides_of_parameter_and_gradient(device, masked):
    values, grad = torch.randn(2, 6, 5, device=device)
    mask = torch.rand(6, 5) < (0.5 if masked else 1)
    layouts = [torch.clone, lambda t: t.T.contiguous().T, lambda t: t.repeat_interleave(2, 1)[:, ::2]]
    results = []
    for param_layout in layouts:
        for grad_layout in layouts:
            p = nn.Parameter(param_layout(values))
            p.grad = grad_layout(grad)
            opt = MaskedAdam([p], lr=0.1, masks={p: mask} if masked else None, ema_decay=0.5)
            opt.step()
            opt.step()
            opt.finish()
            results.append(p)
            assert_match(p, results[0])
    assert torch.equal((results[0] != values).cpu(), mask)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_follows_a_scheduler_that_moves_rate_and_momentum(device, tensor_lr):
    params = parameters(30, device=device)
    exact = twins(params)
    pair = MaskedAdam(params, lr=torch.tensor(0.1, device=device) if tensor_lr else 0.1), AdamW(exact)
    schedules = [lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10) for opt in pair]
    for _ in range(8):
        step_together(*pair)
        for schedule in schedules:
            schedule.step()
    assert_match(params, exact)


def test_grad_scaler_unscales_and_skips_an_overflow(device):
    (p,) = parameters(8, device=device)
    (exact,) = twins([p])
    opt, scaler = MaskedAdam([p], eps=1.0), torch.amp.GradScaler(device)
    for factor in (math.inf, 3.0):
        opt.zero_grad()
        scaler.scale((p * factor).sum()).backward()
        scaler.step(opt)
        scaler.update()
    exact.grad = torch.full_like(exact, 3.0)
    AdamW([exact], eps=1.0).step()
    assert_match(p, exact)


@pytest.mark.parametrize(("steps", "every"), [(6, 1), (11, 3), (2, 5)])
def test_the_average_weighs_samples_by_age_and_swaps_in_and_out(device, steps, every):
    params = _, masked = parameters(2100, (5, 7), device=device)
    masks = {masked: torch.rand(5, 7) < 0.5}
    opt = MaskedAdam(params, lr=0.1, masks=masks, ema_decay=0.8, ema_every=every)
    history = []
    for _ in range(steps):
        step_together(opt)
        history.append(nn.utils.parameters_to_vector(params).detach())
    samples = torch.stack(history[every - 1 :: every] or history[-1:]).double()
    ages = 0.8 ** torch.arange(len(samples), device=device).flip(0).double()
    expected = ages @ samples / ages.sum()
    with opt.averaged():
        assert_match(nn.utils.parameters_to_vector(params), expected)
        for action in (opt.step, opt.finish):
            with pytest.raises(UserError, match="averaged"):
                action()
    assert_same_bits(nn.utils.parameters_to_vector(params), history[-1])
    opt.finish([masked])
    assert masked not in opt.state
    assert_same_bits(params[0], history[-1][:2100])
    opt.finish()
    opt.step()
    assert not opt.state
    assert_match(nn.utils.parameters_to_vector(params), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reloaded_or_copied_optimiser_continues_to_the_bit(device, dtype):
    mask = torch.rand(9, 9) < 0.4

    def make(params, lr):
        return MaskedAdam(params, lr, amsgrad=True, masks={params[0]: mask}, ema_decay=0.9, max_grad_norm=1)

    params = parameters((9, 9), 20, device=device, dtype=dtype)
    opt = make(params, 0.125)
    step_together(opt, steps=3)
    torch.save(opt.state_dict(), file := io.BytesIO())
    file.seek(0)
    rate = torch.tensor(1.0, device=device)
    from_file, from_memory = make(twins(params, dtype), rate), make(twins(params, dtype), 1.0)
    from_file.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    from_memory.load_state_dict(opt.state_dict())
    assert from_file.param_groups[0]["lr"] is rate
    assert rate == 0.125
    assert_same_bits(from_file.state_dict()["state"], opt.state_dict()["state"])
    others = from_memory, copy.deepcopy(opt)
    step_together(opt, *others, steps=2)
    for other in others:
        assert_same_bits(other.param_groups[0]["params"], params)
        assert_same_bits(other.state_dict()["state"], opt.state_dict()["state"])


def test_takes_over_from_adamw(device):
    exact = parameters((4, 5), device=device)
    theirs = AdamW(exact, lr=0.02)
    step_together(theirs, steps=3)
    params = twins(exact, torch.float32)
    ours = MaskedAdam(params)
    ours.load_state_dict(theirs.state_dict())
    step_together(ours, theirs, steps=3)
    assert_match(params, exact)


def test_refuses_a_state_saved_under_other_masks_or_shapes():
    p, q = parameters(4, 5)
    mask = torch.tensor([True, False, True, False])
    for saved, target, complaint in [
        (MaskedAdam([p], masks={p: mask}), MaskedAdam([p], masks={p: ~mask}), "other masks"),
        (MaskedAdam([p]), MaskedAdam([q]), "shape"),
    ]:
        step_together(saved)
        with pytest.raises(UserError, match=complaint):
            target.load_state_dict(saved.state_dict())
        assert not target.state


def test_backward_through_stale_weights_is_caught(device):
    params = parameters(5, device=device)
    loss = params[0].square().sum()
    step_together(MaskedAdam(params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_closure_runs_with_gradients_and_a_repeated_parameter_steps_once():
    p = nn.Parameter(torch.ones(3))
    with pytest.warns(UserWarning, match="duplicate"):
        opt = MaskedAdam([p, p], lr=0.5, weight_decay=0)
    with torch.no_grad():
        assert opt.step(lambda: p.sum().backward() or "loss") == "loss"
    assert_match(p, torch.full((3,), 0.5))


def test_a_parameter_resized_behind_its_state_is_an_error(monkeypatch):
    monkeypatch.setenv("MASKEDRL_BACKEND", "cpu")
    (p,) = parameters(5)
    opt = MaskedAdam([p])
    step_together(opt)
    p.grad, p.data = None, torch.zeros(5000)
    with pytest.raises(ValueError, match="does not fit its parameter"):
        step_together(opt)


def test_a_step_reads_no_value_on_the_host():
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    params = parameters(4, 5, device="meta")
    masks = {params[0]: torch.tensor([True, False, True, True])}
    lr = torch.tensor(0.1, device="meta")
    step_together(MaskedAdam(params, lr, amsgrad=True, masks=masks, max_grad_norm=1, ema_decay=0.9), steps=2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["", "reference"])
def test_replays_as_a_cuda_graph_with_a_changing_rate(backend, monkeypatch):
    monkeypatch.setenv("MASKEDRL_BACKEND", backend)
    params = parameters(*range(1, 6000, 97), device="cuda")
    eager = twins(params, torch.float32)
    lr, graph = torch.tensor(0.1, device="cuda"), torch.cuda.CUDAGraph()
    pair = [MaskedAdam(ps, lr, max_grad_norm=1, ema_decay=0.9, ema_every=2) for ps in (params, eager)]
    step_together(*pair)
    with torch.cuda.graph(graph):
        pair[0].step()
    for _ in range(4):
        lr.mul_(0.5)
        graph.replay()
        pair[1].step()
    assert_same_bits(params, eager)
    assert_same_bits(*(opt.state_dict()["state"] for opt in pair))


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1)},
        {"eps": -1},
        {"weight_decay": -1},
        {"max_grad_norm": 0},
        {"ema_decay": 1},
        {"ema_every": 0},
        {"differentiable": True},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        MaskedAdam(parameters(3), **option)


def test_bad_masks_and_sparse_gradients_are_refused_before_any_update():
    p, stranger = parameters(3, 3)
    for masks in ({p: torch.ones(4) > 0}, {p: torch.rand(3)}, {stranger: p > 0}, {"weight": p > 0}):
        with pytest.raises(UserError, match="mask"):
            MaskedAdam([p], masks=masks)
    table, before = nn.Embedding(4, 2, sparse=True), p.detach().clone()
    (table(torch.tensor([1])).sum() + p.sum()).backward()
    with pytest.raises(UserError, match="sparse=False"):
        MaskedAdam([{"params": [p]}, {"params": table.parameters()}]).step()
    assert_same_bits(p, before)
