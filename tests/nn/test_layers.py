import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn import (
    MaskedConv1d,
    MaskedConv2d,
    MaskedConvTranspose1d,
    MaskedLinear,
    per_task,
    task_parameters,
)


def assert_matches_export(layer, x, **kwargs):
    """Outputs and both gradients equal those of the stock layer in float64."""
    plain = maskedrl.export(layer).double()
    assert type(plain) is layer._stock_class
    x, x64 = x.clone().requires_grad_(), x.double().requires_grad_()
    y, expected = layer(x, **kwargs), plain(x64, **kwargs)
    cotangent = torch.randn_like(y)
    y.backward(cotangent)
    expected.backward(cotangent.double())
    pairs = (y, expected), (x.grad, x64.grad), (layer.weight.grad, plain.weight.grad * (plain.weight != 0))
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4, rtol=1e-4)


@given(
    channels=st.sampled_from([2, 6, 70]),
    kernel=st.integers(1, 5),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    padding=st.sampled_from([0, 2, "same", "valid"]),
    mode=st.sampled_from(["zeros", "reflect", "circular", "replicate"]),
    tasks=st.integers(1, 5),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv1d_takes_every_stock_argument(channels, kernel, stride, dilation, groups, padding, mode, tasks):
    stride = 1 if padding == "same" else stride
    layer = MaskedConv1d(channels, 4, kernel, stride, padding, dilation, groups, True, mode, num_tasks=tasks)
    maskedrl.set_task(layer, tasks - 1)
    assert_matches_export(layer, torch.randn(3, channels, 11))


@pytest.mark.parametrize(
    ("make", "shape", "kwargs"),
    [
        (lambda: MaskedLinear(70, 5, num_tasks=3), (2, 3, 70), {}),
        (lambda: MaskedLinear(1, 5, bias=False, num_tasks=3), (4, 1), {}),
        (lambda: MaskedConv2d(4, 6, 3, padding=1, groups=2, num_tasks=3), (2, 4, 5, 5), {}),
        (lambda: MaskedConvTranspose1d(8, 6, 4, 2, 1, num_tasks=3), (2, 8, 5), {}),
        (lambda: MaskedConvTranspose1d(8, 6, 4, 2, 1, groups=2, num_tasks=3), (2, 8, 5), {}),
        (lambda: MaskedConvTranspose1d(8, 6, 3, 2, num_tasks=3), (2, 8, 5), {"output_size": [12]}),
        (lambda: MaskedConv1d(8, 6, 3, num_tasks=3, batch_last=True), (4, 8, 5), {}),
    ],
)
def test_layers_match_their_stock_export(make, shape, kwargs):
    layer = make()
    maskedrl.set_task(layer, 1)
    assert_matches_export(layer, torch.randn(shape), **kwargs)


def test_assembled_weights_are_the_tasks_own_and_dead_taps_have_no_owner():
    layer = MaskedConv1d(16, 8, 5, padding=2, num_tasks=4, live_taps=range(1, 4))
    weights, owners = maskedrl.assemble(layer)
    assert (owners["weight"][..., [0, 4]] == -1).all()
    for task in range(4):
        mask = owners["weight"] == task
        assert (mask[..., 1:4].sum(1) == 4).all()
        assert torch.equal(maskedrl.export(layer, task).weight, weights["weight"] * mask)


def test_every_unit_has_inputs_and_outputs_keep_their_scale():
    layer, stock = MaskedLinear(11, 2000, False, num_tasks=10), nn.Linear(11, 2000, False)
    x = torch.randn(64, 11)
    for task in range(10):
        maskedrl.set_task(layer, task)
        assert (layer.weight != 0).any(1).all()
        assert (layer(x).std() / stock(x).std()).item() == pytest.approx(1, abs=0.1)
    layer.reset_parameters()
    assert (layer(x).std() / stock(x).std()).item() == pytest.approx(1, abs=0.1)


def test_masks_come_from_the_seed_alone():
    def owners(global_seed, seed):
        torch.manual_seed(global_seed)
        return maskedrl.assemble(MaskedLinear(32, 8, num_tasks=4, seed=seed))[1]["weight"]

    assert torch.equal(owners(1, 0), owners(2, 0))
    assert not torch.equal(owners(1, 0), owners(1, 1))


def set_rows(weight):
    with torch.no_grad():
        weight[2:] = 3.0


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.zeros_,
        nn.init.eye_,
        nn.init.orthogonal_,
        nn.init.trunc_normal_,
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        lambda weight: weight.data.normal_().mul_(2),
        lambda weight: weight.data[1].zero_(),
        lambda weight: weight.detach().view(-1).add_(1),
        lambda weight: setattr(weight, "data", torch.ones(8, 12)),
        set_rows,
    ],
)
def test_writes_to_the_weight_reach_the_active_task_alone(initialise):
    layer = MaskedLinear(12, 8, num_tasks=3)
    maskedrl.set_task(layer, 1)
    stock, other = maskedrl.export(layer), maskedrl.export(layer, 0).weight
    for module in (layer, stock):
        torch.manual_seed(1)
        initialise(module.weight)
    assert torch.equal(layer.weight, stock.weight * (maskedrl.assemble(layer)[1]["weight"] == 1))
    assert torch.equal(maskedrl.export(layer, 0).weight, other)


def test_the_weight_can_be_frozen_but_not_replaced():
    layer = MaskedLinear(12, 8, num_tasks=3)
    layer.weight.requires_grad = False
    layer.weight *= 0
    assert not layer.weight.any()
    assert not layer.weight.requires_grad
    with pytest.raises(UserError, match="cannot be replaced"):
        layer.weight = nn.Parameter(torch.zeros(8, 12))


def test_per_task_modules_copy_pickle_and_export():
    norm = per_task(nn.GroupNorm(2, 4), 3)
    maskedrl.set_task(norm, 2)
    nn.init.constant_(norm.weight, 5)
    assert [id(p) for p in task_parameters(norm, 2)] == [id(norm.weight), id(norm.bias)]
    for twin in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert (twin.weight == 5).all()
        maskedrl.set_task(twin, 0)
        assert (twin.weight == 1).all()
    plain = maskedrl.export(norm, 2)
    assert type(plain) is nn.GroupNorm
    assert vars(plain).keys() == vars(nn.GroupNorm(2, 4)).keys()
    assert list(plain.state_dict()) == ["weight", "bias"]


def test_save_and_load_carry_masks_and_the_active_task(tmp_path):
    def build(seed):
        return nn.Sequential(MaskedLinear(9, 4, num_tasks=3, seed=seed), per_task(nn.BatchNorm1d(4), 3))

    model, other, x = build(0), build(1), torch.randn(5, 9)
    maskedrl.set_task(model, 2)
    model(x)
    maskedrl.save(model, tmp_path / "model.safetensors")
    maskedrl.load(other, tmp_path / "model.safetensors")
    assert torch.equal(other.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    "arguments", [{"num_tasks": 0}, {"num_tasks": 2.5}, {"seed": -1}, {"live_taps": [3]}, {"live_taps": []}]
)
def test_bad_arguments_raise(arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        MaskedConv1d(4, 4, 3, **{"num_tasks": 2, **arguments})


@pytest.mark.parametrize("task", [-1, 3, 1.0, "a", None, True])
def test_an_unknown_task_raises(task):
    with pytest.raises(UserError, match="tasks 0 to 2"):
        maskedrl.set_task(MaskedLinear(4, 4, num_tasks=3), task)


def test_a_subclass_with_its_own_forward_is_not_exported_as_something_else():
    class Doubled(MaskedLinear):
        def forward(self, input):
            return 2 * super().forward(input)

    with pytest.raises(UserError, match="forward of its own"):
        maskedrl.export(Doubled(4, 4, num_tasks=2))


def test_one_task_can_drop_its_bias():
    layer = MaskedLinear(4, 4, num_tasks=2)
    layer.bias = None
    for task in (1, 0):
        maskedrl.set_task(layer, task)
        assert bool(layer(torch.zeros(4)).any()) == (task == 1)
