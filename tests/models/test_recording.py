import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskedrl
from benchmarks.workloads import masked_unet, random_batch
from maskedrl.models.recording import unchanging
from maskedrl.nn import MaskedConv1d, task_parameters
from maskedrl.ops.backend import using


@pytest.fixture
def net():
    """Already recorded."""
    net = masked_unet(size={"base": 16, "mults": (1, 2)})
    net(*random_batch(2)[:3])
    return net


def assert_as_layers(net, run=None):
    batch = random_batch(3)[:3]
    wanted = [p for p in task_parameters(net, maskedrl.nn.active_task(net)) if p.requires_grad]
    y = (run or net)(*batch)
    with using("reference"):
        expected = net(*batch)
    results = [(out, *torch.autograd.grad(out.square().sum(), wanted)) for out in (y, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_one_recording_serves_every_task_and_any_change_of_masks(net, program_runs):
    assert_as_layers(net)
    maskedrl.set_task(net, 0)
    assert_as_layers(net)
    maskedrl.release(net, 0, fraction=0.5)
    assert_as_layers(net)
    assert len(program_runs) == 3
    assert len(set(program_runs)) == 1


def test_a_replaced_layer_and_a_changed_setting_are_recorded(net, program_runs):
    net.head.conv = MaskedConv1d(16, 16, 3, padding=1, num_tasks=4)
    maskedrl.set_task(net, 1)
    assert_as_layers(net)
    net.head.norm.eps = 1.0
    assert_as_layers(net)
    assert len(set(program_runs)) == 2


CHANGES = {
    "hook": lambda net: net.head.conv.register_forward_hook(lambda _, __, y: 2 * y),
    "hook on a block": lambda net: net.head.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "patch": lambda net: setattr(net.output, "forward", lambda x, run=net.output.forward: 2 * run(x)),
    "another module": lambda net: setattr(net, "head", nn.Sequential(net.head, nn.Tanh())),
    "padding mode": lambda net: setattr(net.head.conv, "padding_mode", "circular"),
    "frozen": lambda net: net.head.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_changes_run_layer_by_layer(net, program_runs, change):
    CHANGES[change](net)
    assert_as_layers(net)
    assert not program_runs


@pytest.mark.parametrize("batch", [1, 150])
def test_the_condition_is_a_program_too_until_a_layer_is_hooked(net, batch):
    step, ret = random_batch(batch)[1:3]
    keep, wanted = torch.arange(batch) % 3 > 0, [ret.requires_grad_(), *task_parameters(net.conditioner, 3)]
    recorded = net.condition(step, ret, keep)
    net.conditioner.shifts.register_forward_hook(lambda *_: None)
    layers = net.condition(step, ret, keep)
    assert recorded.grad_fn.next_functions[0][0].name() == "_ProgramBackward"
    assert layers.grad_fn.name() == "_PackedConv1dBackward"
    results = [(out, *torch.autograd.grad(out.square().sum(), wanted)) for out in (recorded, layers)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_global_hook_sees_every_layer_until_it_is_removed(net, program_runs):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        net(*random_batch(2)[:3])
    assert net.head.conv in seen
    net(*random_batch(2)[:3])
    assert len(program_runs) == 1


def test_checkpointing(net):
    assert_as_layers(net, lambda *batch: checkpoint(net, *batch, use_reentrant=False))


def test_a_copy_has_its_own_weights_and_can_be_freed(net):
    twin = copy.deepcopy(net)
    twin.output.reset_parameters()
    assert_as_layers(twin)
    layer = weakref.ref(twin.output)
    del twin
    gc.collect()
    assert layer() is None


@torch.no_grad()
@pytest.mark.parametrize("batch", [2, 32, 150])
def test_a_network_that_is_looked_over_once_gives_the_same_bits(net, batch):
    def outputs():
        for task, size in [(0, batch), (0, batch), (0, 5), (1, batch), (1, batch), (0, batch)]:
            if task != maskedrl.nn.active_task(net):
                maskedrl.set_task(net, task)
            yield net(*(tensor[:size] for tensor in inputs))

    inputs = random_batch(max(batch, 5))[:3]
    maskedrl.release(net, 1, fraction=0.5)
    expected = list(outputs())
    with unchanging():
        assert all(map(torch.equal, outputs(), expected))
