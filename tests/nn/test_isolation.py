"""Each way in which training one task is known to change another."""

import copy
import pickle
import threading
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn, update_bn
from torch.utils.checkpoint import checkpoint

import maskedrl
from maskedrl.errors import UserError
from maskedrl.optim import MaskedAdam
from tests.nn.models import fit, mlp, normed_mlp, outputs

OPTIMIZERS = {
    "masked_adam": partial(MaskedAdam, lr=1e-2, weight_decay=0.1, max_grad_norm=1.0, ema_decay=0.9),
    "adamw": partial(optim.AdamW, lr=1e-2, weight_decay=0.1),
    "fused_adamw": partial(optim.AdamW, lr=1e-2, fused=True),
    "adam_l2": partial(optim.Adam, lr=1e-2, weight_decay=0.1, foreach=True),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.9),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "asgd": optim.ASGD,
    "lbfgs": partial(optim.LBFGS, max_iter=3),
    "lbfgs_wolfe": partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
}


@pytest.fixture
def model():
    return maskedrl.convert(normed_mlp(), 3)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_optimiser_serves_every_task(model, name, set_to_none):
    optimizer, learned = OPTIMIZERS[name](model.parameters()), []
    for task in range(4):
        if task == 3:
            maskedrl.add_task(model, optimizer=optimizer)
        maskedrl.set_task(model, task)
        losses = fit(model, optimizer, set_to_none=set_to_none)
        assert losses[-1] < losses[0]
        learned.append(outputs(model, task))
    for task, expected in enumerate(learned):
        assert torch.equal(outputs(model, task), expected)


@given(st.lists(st.tuples(st.sampled_from(["fit", "release", "add", "copy"]), st.integers(0, 9)), max_size=8))
def test_any_sequence_of_calls_changes_only_the_task_named(calls):
    model = maskedrl.convert(normed_mlp(), 2, density=0.4)
    optimizer = MaskedAdam(model.parameters(), lr=0.01, ema_decay=0.5)
    for call, number in calls:
        before = [outputs(model, task) for task in range(maskedrl.count_tasks(model))]
        task = number % len(before)
        maskedrl.set_task(model, task)
        if call == "fit":
            fit(model, optimizer, steps=1, set_to_none=False)
        elif call == "release":
            maskedrl.release(model, task, fraction=number / 9)
        elif call == "add":
            task = maskedrl.add_task(model, number / 9 or None, optimizer)
        else:
            model, optimizer, task = *copy.deepcopy((model, optimizer)), None
        assert all(torch.equal(outputs(model, other), y) for other, y in enumerate(before) if other != task)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("name", ["masked_adam", "adamw", "lbfgs"])
def test_a_nan_stays_in_its_task(model, name, clip):
    optimizer = OPTIMIZERS[name](model.parameters())
    fit(model, optimizer)
    before = outputs(model, 0)
    maskedrl.set_task(model, 1)
    x = torch.randn(16, 12)
    x[0, 0] = torch.nan
    model.train()(x).sum().backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    fit(model, optimizer, x=x, set_to_none=False)
    assert outputs(model, 1).isnan().all()
    assert torch.equal(outputs(model, 0), before)


def test_adamw_in_half_precision_and_muon_leave_other_tasks():
    half = maskedrl.convert(mlp(), 2).half()
    # Muon takes matrices only, so it serves the weights that are kept whole.
    whole = maskedrl.convert(mlp(), 2, per_task="0")
    muon = optim.Muon([parameter for parameter in whole.parameters() if parameter.dim() == 2])
    for model, optimizer in ((half, optim.AdamW(half.parameters())), (whole, muon)):
        before = outputs(model, 0), outputs(model, 1)
        fit(model, optimizer)
        assert not torch.equal(outputs(model, 1), before[1])
        assert torch.equal(outputs(model, 0), before[0])


@pytest.mark.parametrize("name", ["masked_adam", "adamw", "momentum", "lbfgs"])
def test_a_new_task_trains_as_with_a_new_optimiser(model, name):
    optimizer = OPTIMIZERS[name](model.parameters())
    fit(model, optimizer, steps=5)
    maskedrl.set_task(model, 1)
    twin = copy.deepcopy(model)
    for module, used in ((model, optimizer), (twin, OPTIMIZERS[name](twin.parameters()))):
        torch.manual_seed(1)
        fit(module, used)
    assert torch.equal(outputs(model, 1), outputs(twin, 1))


def test_zeros_left_by_a_loss_over_two_tasks_move_nothing(model):
    optimizer, x = optim.AdamW(model.parameters()), torch.randn(8, 12)
    loss = model(x).square().sum()
    maskedrl.set_task(model, 1, jointly=True)
    (loss + model(x).square().sum()).backward()
    optimizer.step()
    before = [parameter.clone() for parameter in maskedrl.task_parameters(model, 0)]
    fit(model, optimizer, set_to_none=False)
    assert all(map(torch.equal, maskedrl.task_parameters(model, 0), before))


@pytest.mark.parametrize("name", ["masked_adam", "momentum"])
@pytest.mark.parametrize("options", [{"num_tasks": 2}, {"num_tasks": 1, "pretrained": True}])
def test_a_penalty_on_all_parameters_raises_before_it_moves_any(name, options):
    model = maskedrl.convert(mlp(), **options).requires_grad_(True)
    optimizer, before = OPTIMIZERS[name](model.parameters()), copy.deepcopy(model.state_dict())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    with pytest.raises(UserError, match="task_parameters"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_tasks_train_jointly_when_asked_and_the_rest_stay(model):
    optimizer, before = MaskedAdam(model.parameters()), [outputs(model, task) for task in range(3)]
    for task in (0, 1):
        maskedrl.set_task(model, task, jointly=True)
        model(torch.randn(8, 12)).square().sum().backward()
    optimizer.step()
    assert [torch.equal(outputs(model, task), before[task]) for task in range(3)] == [False, False, True]
    with pytest.raises(UserError, match="in order"):
        maskedrl.set_task(maskedrl.convert(mlp(), 2, read_earlier=True), 1, jointly=True)


def test_a_switch_inside_a_closure_is_seen():
    model = maskedrl.convert(mlp(), 2, read_earlier=True)

    def closure(task):
        maskedrl.set_task(model, task)
        loss = model(torch.randn(8, 12)).square().mean()
        loss.backward()
        return loss

    with pytest.raises(UserError, match="outside the closure"):
        optim.LBFGS(model.parameters()).step(partial(closure, 1))
    optimizer = optim.AdamW(model.parameters())
    optimizer.step(closure=partial(closure, 1))
    with pytest.raises(UserError, match="in order"):
        optimizer.step(closure=partial(closure, 0))


def test_a_switch_before_backward_sends_gradients_to_the_task_that_ran(model):
    loss = model(torch.randn(8, 12)).square().sum()
    maskedrl.set_task(model, 1)
    loss.backward()
    assert {p for p in model.parameters() if p.grad is not None} == set(maskedrl.task_parameters(model, 0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_works_across_switches_and_refuses_one_before_backward(model, reentrant):
    x = torch.randn(8, 12, requires_grad=True)
    for task in (0, 1, 0):
        maskedrl.set_task(model, task)
        model.zero_grad()
        own = maskedrl.task_parameters(model, task)
        expected = torch.autograd.grad(model(x).square().sum(), own)
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        assert all(map(torch.equal, (parameter.grad for parameter in own), expected))
    loss = checkpoint(model, x, use_reentrant=reentrant).sum()
    maskedrl.set_task(model, 2)
    with pytest.raises(UserError, match="backward"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_task_may_consult_another_before_backward(model, reentrant):
    x, own = torch.randn(8, 12, requires_grad=True), maskedrl.task_parameters(model, 1)
    for _ in range(40):  # more switches than are remembered
        outputs(model, 0), outputs(model, 1)
    expected = torch.autograd.grad(model(x).square().sum(), own)
    loss = checkpoint(model, x, use_reentrant=reentrant).square().sum()
    outputs(model, 0), outputs(model, 1)
    loss.backward()
    assert all(map(torch.equal, (parameter.grad for parameter in own), expected))


def test_checkpointing_works_on_another_thread_than_the_switch(model):
    maskedrl.set_task(model, 1)
    x = torch.randn(8, 12)
    thread = threading.Thread(target=lambda: checkpoint(model, x, use_reentrant=False).sum().backward())
    thread.start()
    thread.join()
    assert all(parameter.grad is not None for parameter in maskedrl.task_parameters(model, 1))


@pytest.mark.parametrize("name", ["adamw", "lbfgs"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent_and_keeps_its_protection(model, clone, name):
    fit(model, optim.AdamW(model.parameters()))
    before = [outputs(model, task) for task in range(2)]
    twin = clone(model)
    optimizer = OPTIMIZERS[name](twin.parameters())
    fit(twin, optimizer)
    learned = outputs(twin, 1)
    maskedrl.set_task(twin, 2)
    fit(twin, optimizer)
    assert torch.equal(outputs(twin, 0), before[0])
    assert torch.equal(outputs(twin, 1), learned)
    assert torch.equal(outputs(model, 1), before[1])


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "rule", [{}, {"avg_fn": get_ema_avg_fn(0.7)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.7)}]
)
@pytest.mark.parametrize("pretrained", [False, True])
def test_one_averaged_model_averages_each_task_as_a_new_one_would(rule, use_buffers, pretrained):
    stock = normed_mlp()
    stock[0].bias.requires_grad_(False)
    model = maskedrl.convert(stock, 2, pretrained=pretrained)
    averaged = AveragedModel(model, use_buffers=use_buffers, **rule)
    optimizer, learned = optim.AdamW(model.parameters(), lr=0.01), []
    for task in range(3):
        if task == 2:
            maskedrl.add_task(model, optimizer=optimizer)
            averaged = copy.deepcopy(averaged)
        maskedrl.set_task(model, task)
        reference = AveragedModel(maskedrl.export(model), use_buffers=use_buffers, **rule)
        for _ in range(3):
            fit(model, optimizer, steps=1)
            averaged.update_parameters(model)
            reference.update_parameters(maskedrl.export(model))
        torch.testing.assert_close(
            maskedrl.export(averaged.module).state_dict(), reference.module.state_dict()
        )
        update_bn([torch.randn(8, 12)], averaged)
        learned.append(outputs(averaged, task))
    for task, expected in enumerate(learned):
        assert torch.equal(outputs(averaged, task), expected)


def test_an_average_follows_a_release(model):
    averaged = AveragedModel(model)
    averaged.update_parameters(model)
    maskedrl.release(model, 0, fraction=0.5)
    averaged.update_parameters(model)
    assert torch.equal(outputs(averaged, 0), outputs(model, 0))


def test_passes_in_train_mode_change_only_the_active_tasks_statistics(model):
    before = outputs(model, 0), outputs(model, 1)
    model.train()(torch.randn(8, 12) + 3).sum().backward()
    assert not torch.equal(outputs(model, 1), before[1])
    assert torch.equal(outputs(model, 0), before[0])


def test_unfreezing_a_shared_parameter_raises_before_it_trains():
    model = maskedrl.convert(mlp(), 2, pretrained=True, include="3").requires_grad_(True)
    before = outputs(model, 0)
    maskedrl.set_task(model, 1)
    with pytest.raises(UserError, match="frozen"):
        fit(model, optim.AdamW(model.parameters()))
    model[0].weight.requires_grad_(False)
    fit(model, optim.AdamW(model.parameters()))
    assert torch.equal(outputs(model, 0), before)


def test_a_task_that_others_read_cannot_change(tmp_path):
    model, twin = (maskedrl.convert(mlp(), 3, read_earlier=True) for _ in range(2))
    optimizer = MaskedAdam(model.parameters())
    outputs(model, 2)  # looking ahead binds nothing
    for task in range(2):
        maskedrl.set_task(model, task)
        fit(model, optimizer)
    maskedrl.save(model, tmp_path / "model")
    maskedrl.load(twin, tmp_path / "model")
    before = outputs(model, 1)
    for module in (model, twin):
        maskedrl.set_task(module, 0)
        with pytest.raises(UserError, match="in order"):
            fit(module, optim.SGD(module.parameters(), lr=0.1))
        with pytest.raises(UserError, match="before training the next"):
            maskedrl.release(module, 0, fraction=0.5)
        assert torch.equal(outputs(module, 1), before)
