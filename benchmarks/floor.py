"""The least time that an update could take: the work that it needs, and the machine's best rates."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import maskedrl
from benchmarks.workloads import Batch
from maskedrl.ops import linear
from maskedrl.optim import MaskedAdam

# A weight, its gradient and its two moments are read, and all but the gradient written.
ADAM_BYTES = 28

Work = dict[str, float]


@torch.no_grad()
def useful_flops(net: nn.Module, batch: Batch) -> float:
    """Of the output and both gradients, counting only products of an owned weight with a real input."""
    plain, products = maskedrl.export(net), []

    def count(layer: nn.Module, inputs: tuple[Tensor], _: Tensor) -> None:
        owned = {"weight": (layer.weight != 0).float(), "bias": torch.zeros_like(layer.bias)}
        hooks.pop(layer).remove()
        products.append(torch.func.functional_call(layer, owned, torch.ones_like(inputs[0])).double().sum())

    layers = [m for m in plain.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.ConvTranspose1d)]
    hooks = {layer: layer.register_forward_hook(count) for layer in layers}
    plain(*batch[:3])
    return 3 * 2 * float(sum(products))


def machine_rates() -> tuple[tuple[Work, Work], dict[str, Callable[[], object]]]:
    """The FLOPs of some matrix products, the bytes of some passes over memory, and these jobs by name."""
    size, floats = 1024, 10_000_000
    a, b = torch.randn(2, size, size)
    columns, bias = torch.randn(16, size, size // 16), torch.zeros(size)
    source, target, weights = torch.ones(3 * floats), torch.ones(3 * floats), torch.ones(floats)
    weights.grad = torch.ones(floats)
    products = {
        "torch.mm": lambda: a @ b,
        "oneDNN": partial(nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()),
        "maskedrl.ops.linear": lambda: linear(columns, a, bias),
    }
    passes = {"copy": lambda: target.copy_(source), "MaskedAdam": MaskedAdam([weights], weight_decay=0).step}
    work = dict.fromkeys(products, 2.0 * size**3), {"copy": 24.0 * floats, "MaskedAdam": ADAM_BYTES * floats}
    return work, products | passes
