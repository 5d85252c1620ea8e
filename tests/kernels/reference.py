"""Comparing a layer on a device with its stock copy in float64 on the CPU."""

import copy

import torch

import maskedrl
from maskedrl.masks import pack_bits, pack_values
from maskedrl.ops import backend
from tests.ops.compare import MEMORY_ORDERS

TOLERANCES = {torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected).norm()
    assert error <= tolerance * expected.norm(), f"off by {error:.3g} in {expected.norm():.3g}"


def placed(x, order, device):
    """`x` on `device` with the strides of a memory order, gaps and all."""
    x = MEMORY_ORDERS[order](x) if x.dim() == 3 else x
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def exact(x):
    return x.detach().cpu().double().requires_grad_(x.requires_grad)


def assert_same_function(
    function, inputs, tolerance, dy_order="contiguous", reference=None, weights=((), ())
):
    """In values, and in the gradients of those inputs and pairs of weights that require one."""
    y = function(*inputs)
    dy = placed(torch.randn(y.shape).to(y.dtype), dy_order, y.device)
    exact_inputs = [exact(x) for x in inputs]
    with backend.using("reference"):
        expected = (reference or function)(*exact_inputs)
    assert_near(y, expected, tolerance)
    ours = [x for x in (*inputs, *weights[0]) if x.requires_grad]
    theirs = [x for x in (*exact_inputs, *weights[1]) if x.requires_grad]
    grads = torch.autograd.grad(y, ours, dy, allow_unused=True)
    exact_grads = torch.autograd.grad(expected, theirs, exact(dy), allow_unused=True)
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert (grad is None) == (exact_grad is None)
        if grad is not None:
            assert_near(grad, exact_grad, tolerance)
    return y


def assert_same_layer(layer, inputs, tolerance, dy_order="contiguous"):
    """On task 1, with the layer moved to its inputs' device."""
    maskedrl.set_task(layer, 1)
    twin = copy.deepcopy(layer).double()
    weights = list(layer.to(inputs[0].device).parameters()), list(twin.parameters())
    return assert_same_function(layer, inputs, tolerance, dy_order, twin, weights)


def random_weight(layout, device, density=0.25, spare=0):
    mask = torch.rand(layout.shape) < density
    values = torch.cat([pack_values(torch.randn(layout.shape), mask, layout), torch.randn(spare)])
    return values.to(device).requires_grad_(), pack_bits(mask, layout).to(device)
