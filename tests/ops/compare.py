"""Comparing an operator, in values and gradients, with a float64 reference."""

import torch


def batch_last(x):
    return x.permute(1, 2, 0).contiguous().permute(2, 0, 1)


def with_gaps(x):
    padded = torch.full([2 * size + 1 for size in x.shape], torch.nan, dtype=x.dtype)
    return padded[1::2, 1::2, 1::2].copy_(x)


MEMORY_ORDERS = {
    "contiguous": lambda x: x,
    "batch_last": batch_last,
    "channels_last": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "with_gaps": with_gaps,
    "negated_by_flag": lambda x: torch.complex(x, -x).conj().imag,
    "broadcast": lambda x: x[:1].expand(x.shape),
}


def assert_close(actual, expected, tolerance=2e-6):
    """The largest error is small beside the largest expected entry (or beside 1)."""
    assert actual.shape == expected.shape
    if expected.numel():
        error = (actual.double() - expected).abs().max()
        assert error <= tolerance * expected.abs().max().clamp(min=1), f"off by {error:.3g}"


def assert_matches(operator, reference, inputs, order="contiguous", tolerance=2e-6):
    """Inputs that require grad are differentiated, from an output gradient in the given memory order."""
    exact = [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    y, expected = operator(*inputs), reference(*exact)
    assert_close(y, expected, tolerance)
    dy = torch.randn(y.shape, dtype=y.dtype)
    dy = MEMORY_ORDERS[order](dy) if y.dim() == 3 else dy
    wanted = [i for i, x in enumerate(inputs) if x is not None and x.requires_grad]
    if wanted:
        grads = torch.autograd.grad(y, [inputs[i] for i in wanted], dy)
        exact_grads = torch.autograd.grad(expected, [exact[i] for i in wanted], dy.double())
        for grad, exact_grad in zip(grads, exact_grads, strict=True):
            assert_close(grad, exact_grad, tolerance)
    return y
