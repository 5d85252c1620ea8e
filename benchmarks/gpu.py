"""The jobs of scripts/gpu_check.py, each run in a process of its own.

    python -m benchmarks.gpu check|update|compiled_update|action cuda|cpu paper|toy OUT.json

Both sides follow torch's default flags: TF32 in convolutions, and fp32 in Linear.
"""

import copy
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import workloads
from benchmarks.stock_unet import times_mask
from benchmarks.timing import time_in_turn
from benchmarks.workloads import FEATURES, HORIZON, LR, baked, masked_unet, random_batch, task_masks, updater
from maskedrl.models.diffusion import Diffusion, Sampler
from maskedrl.ops import backend
from maskedrl.ops.check import compare_all
from maskedrl.ops.graphs import WARM_UP_CALLS, Graphed
from maskedrl.optim import MaskedAdam

TASKS = 4
SIZES: dict[str, dict[str, Any]] = {"paper": workloads.PAPER, "toy": {"base": 16, "mults": (1, 2)}}
OURS, PLAIN = "maskedrl", "maskedrl on the plain route"
TIMED = ("conv1d", "group_norm_mish", "adam")
# TF32's rounding, carried through the whole net several times.
AGREEMENT = 3e-2

Call = Callable[[], Tensor]
Result = dict[str, Any]


class Jobs:
    def __init__(self, device: str, size: str) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.device, self.size, self.toy = device, SIZES[size], size == "toy"

    def check(self) -> Result:
        outcomes = {f"{device} {operator} {name}": found for device, operator, name, found in compare_all()}
        return {
            "versions": {name: [d.version for d in distributions(name=name)] for name in ("torch", "triton")},
            "backends": backend.describe(),
            "errors": {name: found.error for name, found in outcomes.items() if not found.fault},
            "faults": {name: found.fault for name, found in outcomes.items() if found.fault},
        }

    def update(self) -> Result:
        net, batch = masked_unet(TASKS, self.size), random_batch(device=self.device)
        ours = partial(self._our_update, net, batch)
        return self._race(
            {
                OURS: lambda: self._graphed(ours()),
                PLAIN: lambda: self._graphed(ours()),
                "maskedrl without a CUDA graph": ours,
                "mask * weight, Adam": partial(self._masked_update, net, batch, compiled=False),
            }
        )

    def compiled_update(self) -> Result:
        net, batch = masked_unet(TASKS, self.size), random_batch(device=self.device)
        return self._race(
            {
                OURS: lambda: self._graphed(self._our_update(net, batch)),
                "mask * weight, torch.compile, fused Adam, CUDA graph": lambda: self._graphed(
                    self._masked_update(net, batch, compiled=True)
                ),
            }
        )

    def action(self) -> Result:
        net, result = masked_unet(TASKS, self.size), {}
        dense = baked(net, self.size)
        for environments in (1, 16):
            plan = partial(self._planner, environments=environments)
            result[f"{environments} at once"] = self._race(
                {
                    OURS: partial(plan, net, graphed=True),
                    "masks baked in": partial(plan, dense, graphed=False),
                    "masks baked in, CUDA graph": partial(plan, dense, graphed=True),
                }
            )
        return result

    def _graphed(self, call: Call) -> Call:
        return Graphed(call, torch.Generator(self.device))

    def _our_update(self, net: torch.nn.Module, batch: workloads.Batch) -> Call:
        net = copy.deepcopy(net).to(self.device)
        return updater(net, [MaskedAdam(net.parameters(), lr=LR, weight_decay=0)], batch)

    def _masked_update(self, net: Any, batch: workloads.Batch, compiled: bool) -> Call:
        model = times_mask(baked(net, self.size), task_masks(net, TASKS - 1)).to(self.device)
        if not compiled:
            return updater(model, [torch.optim.Adam(model.parameters(), lr=LR)], batch)
        optimizer = torch.optim.Adam(model.parameters(), lr=LR, fused=True, capturable=self.device == "cuda")
        # On a CPU, generating code would take a minute even at toy size.
        return updater(torch.compile(model, backend="eager" if self.toy else "inductor"), [optimizer], batch)

    def _planner(self, net: Any, environments: int, graphed: bool) -> Call:
        net = copy.deepcopy(net).to(self.device)
        sampler = Sampler(Diffusion(target="clean").to(self.device), net, HORIZON, steps=10, ret=0.95)
        state = torch.linspace(-1, 1, environments * FEATURES, device=self.device).view(-1, FEATURES)
        generator = torch.Generator(self.device)
        plan = partial(sampler, generator=generator)
        run = Graphed(plan, generator) if graphed else plan

        def call() -> Tensor:
            generator.manual_seed(0)
            return run(state)

        return call

    def _race(self, builders: dict[str, Callable[[], Call]]) -> Result:
        """Times contenders that agree. Each one's memory is the peak above what the others already held."""
        on_gpu = self.device == "cuda"
        calls, outputs, peaks = {}, {}, {}
        for name, build in builders.items():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            # A graph keeps the route that it was captured on.
            route = mock.patch.object(sys.modules["maskedrl.ops.conv1d"], "packed_wins", return_value=False)
            with route if name == PLAIN else nullcontext():
                calls[name] = build()
                outputs[name] = torch.stack([calls[name]().clone() for _ in range(WARM_UP_CALLS + 3)])
            if on_gpu:
                peaks[name] = round((torch.cuda.max_memory_allocated() - held) / 2**20)
        if not on_gpu:
            calls.pop(PLAIN, None)
        gaps = {name: ((y - outputs[OURS]).norm() / y.norm()).item() for name, y in outputs.items()}
        if not all(gap <= AGREEMENT for gap in gaps.values()):
            raise AssertionError(f"the contenders disagree, by {gaps}")
        seconds = time_in_turn(calls, *((2, 0.01) if self.toy else (7, 0.1)), device=self.device)
        return {
            "median_ms": {name: round(1000 * time, 3) for name, time in seconds.items()},
            "ratio_to_maskedrl": {name: round(time / seconds[OURS], 2) for name, time in seconds.items()},
            "peak_mib": peaks,
            # A kernel that failed its first use has been timed as plain PyTorch.
            "backends": {operator: backend.select(operator, outputs[OURS].device) for operator in TIMED},
            "relative_gap": gaps,
        }


if __name__ == "__main__":
    job, device, size, out = sys.argv[1:]
    result = getattr(Jobs(device, size), job)()
    Path(out).write_text(json.dumps(result))
    sys.exit(bool(result.get("faults")))
