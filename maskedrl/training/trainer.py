"""The optimisation of one phase."""

import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from maskedrl.errors import UserError
from maskedrl.optim import MaskedAdam
from maskedrl.training.graphs import Graphed
from maskedrl.training.method import Phase

# Reading the loss waits for the device, so it is read once in this many updates.
REPORT_EVERY = 200


class Trainer:
    """Runs a phase with an optimiser and a generator of its own, so that nothing carries over to the next."""

    def __init__(self, phase: Phase, seed: int) -> None:
        device = phase.parameters[0].device
        self.phase = phase
        self.generator = torch.Generator(device).manual_seed(seed)
        groups: dict[float, list[Tensor]] = {}
        for parameter in phase.parameters:
            groups.setdefault(phase.own_lr.get(parameter, phase.lr), []).append(parameter)
        # By peak rate. They are device tensors, so that a captured update follows the schedule.
        self.rates = {peak: torch.tensor(peak, device=device) for peak in groups}
        self.optimizer = MaskedAdam(
            [{"params": group, "lr": self.rates[peak]} for peak, group in groups.items()],
            weight_decay=phase.weight_decay,
            max_grad_norm=phase.max_grad_norm,
            ema_decay=phase.ema_decay,
            ema_every=phase.ema_every,
            penalty=phase.penalty,
        )

    def update(self) -> Tensor:
        """One update, with no host sync. Returns the loss."""
        with torch.enable_grad():
            loss = self.phase.loss(self.generator)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.phase.after_update is not None:
            self.phase.after_update()
        return loss.detach()

    def run(self, label: str, progress: bool) -> float:
        """All the phase's updates. Returns the mean loss of the last few."""
        phase, update = self.phase, Graphed(self.update, self.generator)
        with tqdm(desc=label, total=phase.steps, leave=False, disable=None if progress else True) as bar:
            for start in range(0, phase.steps, REPORT_EVERY):
                steps = range(start, min(start + REPORT_EVERY, phase.steps))
                total = torch.zeros((), device=self.generator.device)
                for step in steps:
                    for peak, rate in self.rates.items():
                        rate.fill_(peak * phase.schedule(step))
                    total += update()
                loss = total.item() / len(steps)
                if not math.isfinite(loss):
                    raise UserError(
                        f"{label}: the loss is {loss} by update {steps.stop}; lower the learning rate"
                    )
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update(len(steps))
        self.optimizer.finish()
        return loss
