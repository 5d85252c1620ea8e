import copy

import pytest
import torch
from torch import nn, optim

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn.capacity import keep_tasks
from maskedrl.optim import MaskedAdam
from tests.nn.models import fit, mlp, outputs


def owners_of(model):
    return maskedrl.assemble(model)[1]["weight"]


@pytest.mark.parametrize(
    "amount", [{"fraction": 0.25}, {"threshold": 0.05}, {"fraction": 0}, {"fraction": 1}]
)
def test_release_takes_the_smallest_weights_and_says_so(amount):
    layer = maskedrl.convert(nn.Conv1d(70, 8, 3), 2)
    before = maskedrl.export(layer, 1).weight
    sizes = before[before != 0].abs().sort().values
    count = int(amount["fraction"] * 840 if "fraction" in amount else (sizes < 0.05).sum())
    report = maskedrl.release(layer, 1, **amount)
    largest = sizes[count - 1].item() if count else 0
    assert (report.total, report.owned, report.largest) == (count, {"weight": 840}, largest)
    assert torch.equal(maskedrl.export(layer, 1).weight, before * (before.abs() > largest))
    assert (owners_of(layer) == -1).sum() == count
    assert len(maskedrl.task_parameters(layer, 1)[0]) == 840 - count


@pytest.mark.parametrize("make", [MaskedAdam, optim.AdamW])
def test_training_goes_on_after_a_release_with_the_moments_of_what_remains(make):
    layer = maskedrl.convert(nn.Linear(12, 4), 2)
    optimizer, values = make(layer.parameters()), maskedrl.task_parameters(layer, 0)[0]
    losses = fit(layer, optimizer)  # these keep their graphs alive
    moments = optimizer.state[values]["exp_avg"][values.abs() >= 0.2]
    maskedrl.release(layer, 0, threshold=0.2)
    assert torch.equal(optimizer.state[values]["exp_avg"], moments)
    losses += fit(layer, optimizer)
    assert values.grad.shape == moments.shape


@pytest.mark.parametrize(("density", "count"), [(None, 200), (0.1, 80), (0.25, 200)])
def test_a_new_task_takes_released_positions(density, count):
    layer = maskedrl.convert(nn.Linear(40, 20), 2)
    maskedrl.release(layer, 0, fraction=0.5)
    free = owners_of(layer) == -1
    assert maskedrl.add_task(layer, density) == 2
    assert (owners_of(layer)[free] == 2).sum() == (owners_of(layer) == 2).sum() == count


def test_a_new_task_takes_reserved_positions_and_then_overlaps():
    stock = nn.Linear(40, 500, bias=False)
    x = torch.randn(64, 40)
    scale = stock(x).std().item()
    layer = maskedrl.convert(stock, 3, density=0.25)
    maskedrl.add_task(layer)
    assert ((owners_of(layer) == 3).sum(1) == 10).all()
    maskedrl.set_task(layer, maskedrl.add_task(layer))
    assert ((layer.weight != 0).sum(1) == 10).all()
    assert layer(x).std().item() == pytest.approx(scale, rel=0.1)
    with pytest.raises(UserError, match="task 4 overlaps"):
        maskedrl.assemble(layer)


def test_a_new_task_on_a_pretrained_model_starts_as_that_model():
    model = maskedrl.convert(mlp(), 1, pretrained=True, density=0.3)
    original = outputs(model, 0)
    fit(model, optim.AdamW(model.parameters()))
    assert torch.equal(outputs(model, maskedrl.add_task(model)), original)


@pytest.mark.parametrize("make", [MaskedAdam, optim.AdamW])
def test_an_optimiser_without_the_active_task_raises(make):
    model = maskedrl.convert(mlp(), 2)
    optimizer = make(model.parameters())
    fit(model, optimizer)
    maskedrl.set_task(model, maskedrl.add_task(model))
    with pytest.raises(UserError, match="lacks the parameters of the active task, 2"):
        fit(model, optimizer)
    with pytest.raises(UserError, match="lacks"):
        fit(model, MaskedAdam(maskedrl.task_parameters(model, 0)))


def test_new_parameters_join_their_groups_in_the_order_of_a_new_optimiser():
    def groups():
        named = list(model.named_parameters())
        return [{"params": [pair for pair in named if pair[0].endswith(end)]} for end in ("weight", "bias")]

    model = maskedrl.convert(mlp(), 2)
    optimizer = optim.AdamW(groups())
    maskedrl.add_task(model, optimizer=optimizer)
    assert optimizer.param_groups == optim.AdamW(groups()).param_groups
    assert dict(model.named_parameters()).keys() == dict(maskedrl.convert(mlp(), 3).named_parameters()).keys()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: maskedrl.release(model, 0),
        lambda model: maskedrl.release(model, 0, fraction=0.5, threshold=0.1),
        lambda model: maskedrl.release(model, 0, fraction=1.5),
        lambda model: maskedrl.release(model, 0, threshold=float("nan")),
        lambda model: maskedrl.release(model, 2, fraction=0.5),
        lambda model: maskedrl.add_task(model, density=0),
        lambda model: maskedrl.add_task(model, optimizer=optim.SGD(mlp().parameters())),
    ],
)
def test_bad_arguments_raise_and_change_nothing(call):
    model = maskedrl.convert(mlp(), 2)
    before = outputs(model, 0)
    with pytest.raises(UserError):
        call(model)
    assert maskedrl.count_tasks(model) == 2
    assert torch.equal(outputs(model, 0), before)


@pytest.mark.parametrize("make", [MaskedAdam, optim.AdamW])
def test_a_restored_optimiser_follows_releases_made_before_its_first_step(make):
    model = maskedrl.convert(mlp(), 2)
    optimizer = make(model.parameters())
    fit(model, optimizer)
    twin = copy.deepcopy(model)
    restored = make(twin.parameters())
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for module, used in ((model, optimizer), (twin, restored)):
        for fraction in (0.3, 0.5):
            maskedrl.release(module, 0, fraction=fraction)
        torch.manual_seed(0)
        fit(module, used)
    assert torch.equal(outputs(twin, 0), outputs(model, 0))


def test_several_optimisers_each_gain_their_part_of_a_new_task():
    model = maskedrl.convert(mlp(), 2)
    parts = model[:3], model[3]
    optimizers = [optim.AdamW(part.parameters()) for part in parts]
    maskedrl.add_task(model, optimizer=optimizers)
    for part, optimizer in zip(parts, optimizers, strict=True):
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, part.parameters()))


def test_a_dropped_task_leaves_its_positions_and_nothing_else_to_the_next():
    layer = maskedrl.convert(nn.Conv1d(70, 8, 3), 2, density=1 / 3)
    maskedrl.set_task(layer, maskedrl.add_task(layer))
    owners, bias = owners_of(layer), layer.bias.detach().clone()
    nn.init.ones_(layer.bias)
    keep_tasks(layer, 2)
    assert torch.equal(owners_of(layer), owners.where(owners < 2, -1))
    maskedrl.set_task(layer, maskedrl.add_task(layer))
    assert torch.equal(owners_of(layer), owners)
    assert torch.equal(layer.bias, bias)
