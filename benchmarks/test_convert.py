"""Stock models converted with one call, against `mask * weight` and torch's Adam."""

import pytest
import torch
from torch import nn

import maskedrl
from benchmarks.stock_unet import StockUNet, times_mask
from benchmarks.workloads import FEATURES, LR, PAPER, random_batch, task_masks, updater
from maskedrl.optim import MaskedAdam

TASKS = 4


class PlusFrozen(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.register_buffer("frozen", frozen)

    def forward(self, weight):
        return self.frozen + weight


def baseline_of(model):
    """The last task as `mask * weight`, plus whatever frozen weights it reads."""
    maskedrl.set_task(model, TASKS - 1)
    stock, masks = maskedrl.export(model), task_masks(model, TASKS - 1)
    baseline = times_mask(stock, masks)
    for name, mask in masks.items():
        frozen = stock.get_parameter(name).detach() * ~mask
        if frozen.any():
            baseline.get_submodule(name.rpartition(".")[0]).parametrizations.weight.append(PlusFrozen(frozen))
    return baseline


def test_update_of_a_converted_unet(compare):
    model, batch = maskedrl.convert(StockUNet(FEATURES, **PAPER), TASKS), random_batch()
    baseline = baseline_of(model)
    ours = updater(model, [MaskedAdam(model.parameters(), LR, weight_decay=0)], batch)
    theirs = updater(baseline, [torch.optim.Adam(baseline.parameters(), LR)], batch)
    for _ in range(2):
        torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=0)
    compare(ours, {"mask * weight, torch.optim.Adam": theirs}, target=8, rounds=5)


LAYERS = {
    "conv2d": (lambda: nn.Conv2d(128, 128, 3, padding=1), (32, 128, 8, 8), {}),
    "depthwise2d": (lambda: nn.Conv2d(256, 256, 7, padding=3, groups=256), (32, 256, 8, 8), {}),
    "depthwise1d": (lambda: nn.Conv1d(256, 256, 15, padding=7, groups=256), (32, 256, 64), {}),
    "pretrained_linear": (lambda: nn.Linear(768, 3072), (128, 768), {"pretrained": True}),
    "pretrained_conv1d": (lambda: nn.Conv1d(256, 256, 5, padding=2), (32, 256, 8), {"pretrained": True}),
    "read_earlier_linear": (lambda: nn.Linear(768, 3072), (128, 768), {"read_earlier": True}),
    "read_earlier_conv2d": (
        lambda: nn.Conv2d(128, 128, 3, padding=1),
        (32, 128, 8, 8),
        {"read_earlier": True},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_forward_and_backward_of_layers_that_expand(name, compare):
    build, shape, options = LAYERS[name]
    model, x = (
        maskedrl.convert(nn.Sequential(build()), TASKS, **options),
        torch.randn(shape, requires_grad=True),
    )
    baseline = baseline_of(model)
    cotangent = torch.randn_like(model(x))

    def passes(module, parameters):
        return lambda: torch.autograd.grad(module(x), [x, *parameters], cotangent)[0]

    ours = passes(model, maskedrl.task_parameters(model, TASKS - 1))
    theirs = passes(baseline, list(baseline.parameters()))
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
    compare(ours, {"mask * weight": theirs}, target=1 / 1.15, turn=0.05)
