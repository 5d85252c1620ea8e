import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import AdamW

from maskedrl.errors import UserError
from maskedrl.optim import MaskedAdam, fold_penalty
from tests.backends import each_route  # noqa: F401
from tests.optim.test_masked_adam import assert_match, assert_same_bits, parameters, step_together, twins


@settings(max_examples=settings().max_examples // 4)
@given(
    tasks=st.integers(1, 4),
    size=st.sampled_from([1, 37, 5000]),
    limit=st.sampled_from([None, 0.25]),
    masked=st.booleans(),
)
def test_matches_an_autograd_penalty_over_past_tasks(device, tasks, size, limit, masked):
    torch.manual_seed(size)
    ours = parameters(size, (3, 5), 7, device=device)  # the last has no penalty
    penalty, past = None, []
    for _ in range(tasks):
        fisher = {p: torch.rand_like(p) * (torch.rand_like(p) < 0.7) for p in ours[:2]}
        penalty = fold_penalty(penalty, fisher)
        past += [(i, fisher[p].double(), p.detach().double()) for i, p in enumerate(ours[:2])]
        for p in ours:
            p.data.normal_()
    mask = torch.rand(size, device=device) < (0.5 if masked else 2)
    exact, options = twins(ours), {"lr": 0.1, "weight_decay": 0, "eps": 1e-2}
    fused = MaskedAdam(
        ours, penalty=penalty, max_grad_norm=limit, masks={ours[0]: mask} if masked else None, **options
    )
    plain = AdamW(exact, **options)
    for _ in range(4):
        for p, twin in zip(ours, exact, strict=True):
            p.grad = torch.randn_like(p)
            twin.grad = p.grad.double()
        sum((fisher * (exact[i] - then) ** 2).sum() / 2 for i, fisher, then in past).backward()
        exact[0].grad *= mask
        if limit:
            torch.nn.utils.clip_grad_norm_(exact, limit)
        grad = ours[0].grad.clone()
        fused.step()
        plain.step()
        assert_same_bits(ours[0].grad, grad)
    assert_match(ours, exact, 1e-5)


def test_folding_changes_neither_its_input_nor_follows_the_weights():
    (p,) = parameters(6)
    start = p.detach().clone()
    first = fold_penalty(None, {p: torch.ones(6)})
    p.data += 4
    second = fold_penalty(first, {p: torch.full((6,), 3.0)})
    assert_same_bits(first[p], (torch.ones(6), start))
    assert_match(second[p], (torch.full((6,), 4.0), start + 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_weights_settle_on_the_anchor(dtype):
    (p,) = parameters(5, dtype=dtype)
    optimizer = MaskedAdam([p], lr=0.05, weight_decay=0, penalty={p: (torch.ones(5), torch.full((5,), 0.5))})
    p.grad = torch.zeros_like(p)
    for _ in range(200):
        optimizer.step()
    assert_match(p, torch.full((5,), 0.5), 0.02)


def test_a_copy_keeps_the_penalty():
    (p,) = parameters(9)
    optimizer = MaskedAdam([p], penalty={p: (torch.full((9,), 50.0), torch.zeros(9))})
    twin, copied = copy.deepcopy((p, optimizer))
    step_together(optimizer, copied, steps=3)
    assert_same_bits(p, twin)


def test_a_gradient_that_is_zero_by_a_flag_leaves_the_penalty():
    (p,) = parameters(4)
    start = p.detach().clone()
    p.sgn().sum().backward()
    MaskedAdam([p], lr=0.1, weight_decay=0, penalty={p: (torch.ones(4), start + 1)}).step()
    assert_match(p, start + 0.1)


def test_bad_penalties_are_refused():
    p, stranger = parameters(3, 3)
    ones = torch.ones(3)
    for penalty, message in [
        ({"p": (ones, ones)}, "not its name"),
        ({stranger: (ones, ones)}, "not among"),
        ({p: (ones[:2], ones)}, "parameter's"),
        ({p: (-ones, ones)}, "0 or more"),
        ({p: (ones, ones * torch.nan)}, "finite anchors"),
    ]:
        with pytest.raises(UserError, match=message):
            MaskedAdam([p], penalty=penalty)
    with pytest.raises(UserError, match="negate the loss"):
        MaskedAdam([p], maximize=True, penalty={p: (ones, ones)})
