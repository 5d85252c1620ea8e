"""The jobs that are timed, written once for maskedrl's U-Net and for the baselines."""

from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maskedrl
from benchmarks.stock_unet import StockUNet
from maskedrl.models import Diffusion, Sampler, TemporalUNet
from maskedrl.training import METHODS, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.trainer import Trainer

FEATURES, HORIZON, BATCH, LR = 20, 8, 32, 3e-4
PAPER: dict[str, Any] = {"base": 128, "mults": (1, 4, 8)}

Batch = tuple[Tensor, Tensor, Tensor, Tensor]


def masked_unet(tasks: int = 4, size: dict[str, Any] = PAPER) -> TemporalUNet:
    """With the last task active."""
    net = TemporalUNet(FEATURES, horizon=HORIZON, num_tasks=tasks, **size)
    maskedrl.set_task(net, tasks - 1)
    return net


def baked(net: TemporalUNet, size: dict[str, Any] = PAPER) -> StockUNet:
    """The stock U-Net with the active task's weights, and zeros for the others'."""
    stock = StockUNet(FEATURES, **size).to(next(net.parameters()).device)
    stock.load_state_dict(maskedrl.export(net).state_dict())
    return stock


def task_masks(model: nn.Module, task: int) -> dict[str, Tensor]:
    return {name: owners == task for name, owners in maskedrl.assemble(model)[1].items()}


def random_batch(size: int = BATCH, device: str = "cpu") -> Batch:
    """Noisy sequences, their diffusion steps, their returns, and the noise to predict."""
    noisy, noise = torch.randn(2, size, FEATURES, HORIZON, device=device)
    return noisy, torch.randint(200, (size,), device=device), torch.rand(size, 1, device=device), noise


def updater(net: Callable[..., Tensor], optimizers: Sequence[Any], batch: Batch) -> Callable[[], Tensor]:
    """A whole update, which returns its loss: forward, backward and the optimisers' steps."""

    def update() -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = F.mse_loss(net(*batch[:3]), batch[3])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return update


def trainers(preset: str, strategy: str = "masks") -> dict[str, Trainer]:
    """By name, each phase of the first of four VQ-CD tasks, on random data of Walker2d's sizes."""
    rng, steps = np.random.default_rng(0), 20_000
    arrays = {"observations": rng.normal(size=(steps, 17)), "actions": rng.uniform(-1, 1, (steps, 6))}
    with TemporaryDirectory() as folder:
        data = f"{folder}/data.npz"
        np.savez(data, **arrays, rewards=rng.random(steps), timeouts=np.arange(steps) % 1000 == 999)
        tasks = [{"name": name, "data": data} for name in "abcd"]
        config = load_config({"method": "vqcd", "preset": preset, "strategy": strategy, "tasks": tasks})
        infos, datasets = zip(*map(open_task, config.tasks), strict=True)
    phases, found = METHODS["vqcd"](config, infos).phases(0, datasets[0], config.steps), {}
    while "diffuser" not in found:
        phase = next(phases)
        found[phase.name] = Trainer(phase, seed=0)
    found["diffuser"].phases = phases  # closing the generator would end what the strategy has set up
    return found


def sparse_adam(model: nn.Module, masks: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
    """Like Table 6's sparse optimiser, for a `times_mask` model: SparseAdam on the owned entries."""
    patterns = {}
    for name, mask in masks.items():
        module, _, tensor = name.rpartition(".")
        patterns[model.get_parameter(f"{module}.parametrizations.{tensor}.original")] = (
            mask.float().to_sparse()
        )

    def sparsify(*_: object) -> None:
        for weight, pattern in patterns.items():
            weight.grad = weight.grad.sparse_mask(pattern)

    sparse = torch.optim.SparseAdam(list(patterns), lr=LR)
    sparse.register_step_pre_hook(sparsify)
    return [sparse, torch.optim.Adam([p for p in model.parameters() if p not in patterns], lr=LR)]


def planner(net: Any, environments: int, device: str = "cpu") -> Callable[[], Tensor]:
    """The diffuser's part of one action: 10 guided DDIM steps, from the same noise on each call."""
    sampler = Sampler(Diffusion(target="clean").to(device), net, HORIZON, steps=10, ret=0.95, guidance=1.2)
    state = torch.linspace(-1, 1, environments * FEATURES, device=device).view(environments, FEATURES)
    generator = torch.Generator(device)
    return lambda: sampler(state, generator.manual_seed(0))
