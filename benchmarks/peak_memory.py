"""Prints the peak resident MB, above that after import, of training the paper's U-Net on four tasks.

python -m benchmarks.peak_memory maskedrl|baseline
"""

import re
import sys
from pathlib import Path

import torch
from torch.nn.utils import parametrize

import maskedrl
from benchmarks.stock_unet import StockUNet, TimesMask
from benchmarks.workloads import FEATURES, LR, masked_unet, random_batch, updater
from maskedrl.optim import MaskedAdam

TASKS, UPDATES = 4, 3


def packed() -> None:
    net = masked_unet(TASKS)
    optimizer = MaskedAdam(net.parameters(), lr=LR)
    for task in range(TASKS):
        optimizer.finish()
        maskedrl.set_task(net, task)
        for _ in range(UPDATES):
            updater(net, [optimizer], random_batch())()


def baseline() -> None:
    """At its leanest: one task's masks, as bools, and no checkpoints of the others."""
    net = StockUNet(FEATURES)
    for layer in list(net.modules()):
        if getattr(layer, "weight", torch.empty(0)).dim() > 1:
            mask = torch.empty_like(layer.weight, dtype=torch.bool).bernoulli_(1 / TASKS)
            parametrize.register_parametrization(layer, "weight", TimesMask(mask))
    update = updater(net, [torch.optim.Adam(net.parameters(), lr=LR)], random_batch())
    for _ in range(UPDATES):
        update()


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports more of torch
    after_import = resident_mb("VmRSS")
    {"maskedrl": packed, "baseline": baseline}[sys.argv[1]]()
    print(resident_mb("VmHWM") - after_import)
