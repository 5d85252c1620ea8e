"""Single layers on stock tensors, forward plus both gradients, at 4 tasks."""

import pytest
import torch
import torch.nn.functional as F

import maskedrl
from benchmarks.stock_unet import times_mask
from benchmarks.workloads import task_masks
from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d, MaskedLinear
from maskedrl.ops import masked_conv1d

CASES = {
    "conv-1024-length-2": (MaskedConv1d, (1024, 1024, 5, 1, 2), (32, 1024, 2)),
    "conv-512-length-4": (MaskedConv1d, (512, 512, 5, 1, 2), (32, 512, 4)),
    "conv-256-length-8": (MaskedConv1d, (256, 256, 5, 1, 2), (32, 256, 8)),
    "conv-128-length-2000": (MaskedConv1d, (128, 128, 3, 1, 1), (4, 128, 2000)),
    "conv-16-length-50": (MaskedConv1d, (16, 16, 3, 1, 1), (8, 16, 50)),
    "transposed-512-length-4": (MaskedConvTranspose1d, (512, 512, 4, 2, 1), (32, 512, 4)),
    "linear-2048-batch-1": (MaskedLinear, (2048, 2048), (1, 2048)),
    "linear-512-batch-4096": (MaskedLinear, (512, 512), (4096, 512)),
}


@pytest.mark.parametrize("case", CASES)
def test_layer(compare, case):
    cls, arguments, shape = CASES[case]
    layer = cls(*arguments, num_tasks=4)
    dense = maskedrl.export(layer)
    x = torch.randn(shape, requires_grad=True)
    dy = torch.randn_like(dense(x))

    def passes(module):
        wanted = [x, *module.parameters()]
        return lambda: torch.autograd.grad(module(x), wanted, dy, allow_unused=True)[0]

    ours, paper = passes(layer), passes(times_mask(dense, task_masks(layer, 0)))
    torch.testing.assert_close(ours(), paper(), rtol=0, atol=1e-4)
    compare(ours, {"mask * weight": paper, "no mask": passes(dense)})


@pytest.mark.parametrize(("channels", "length"), [(1024, 2), (256, 8), (128, 500), (32, 50)])
def test_masked_conv1d(compare, channels, length):
    """The function takes a dense weight, and so pays for packing it on every call."""
    x = torch.randn(32, channels, length, requires_grad=True)
    weight = (torch.randn(channels, channels, 5) / channels).requires_grad_()
    mask, dy = torch.rand_like(weight) < 0.25, torch.randn_like(x)
    factor = mask.float()

    def ours():
        return torch.autograd.grad(masked_conv1d(x, weight, mask, padding=2), (x, weight), dy)

    def paper():
        return torch.autograd.grad(F.conv1d(x, factor * weight, padding=2), (x, weight), dy)

    torch.testing.assert_close(ours(), paper(), rtol=1e-4, atol=1e-2)
    compare(ours, {"mask * weight": paper})
