"""The optimisation of one phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from maskedrl.ops.graphs import Graphed
from maskedrl.optim import MaskedAdam
from maskedrl.training.core.method import Loss, Phase
from maskedrl.training.core.tensors import Tensors, nested, snapshot, under

# Reading the loss waits for the device, so it is read once in this many updates.
REPORT_EVERY = 200


class Report(NamedTuple):
    loss: float
    updates_per_second: float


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
        self.step, self.total = 0, torch.zeros((), device=device)
        self._graphs: dict[Loss, Graphed] = {}
        self._start, self._reported = time.perf_counter(), 0.0
        self._cpu_start = time.process_time()

    def update(self) -> Tensor:
        """One update, with no host sync. Returns the loss."""
        with torch.enable_grad():
            loss = self.phase.loss_at(self.step)(self.generator)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.phase.after_update is not None:
            self.phase.after_update()
        return loss.detach()

    def advance(self) -> Report | None:
        """The next update. Every `REPORT_EVERY`, and at the end, it reports the mean since last time."""
        for peak, rate in self.rates.items():
            rate.fill_(peak * self.phase.schedule(self.step))
        if (turn := self.phase.loss_at(self.step)) not in self._graphs:
            # A reference cycle would keep a finished phase's data and graph until the next collection.
            self._graphs[turn] = Graphed(partial(Trainer.update, proxy(self)), self.generator)
        self.total += self._graphs[turn]()
        self.step += 1
        if self.step % REPORT_EVERY and self.step < self.phase.steps:
            return None
        count = (self.step - 1) % REPORT_EVERY + 1
        loss, since = self.total.item() / count, self._reported
        self.total.zero_()
        self._reported = self.seconds
        return Report(loss, count / (self._reported - since))

    def run(self) -> float:
        """The rest of the phase, with nothing saved or shown. Returns the last reported loss."""
        while (report := self.advance()) is None or self.step < self.phase.steps:
            pass
        self.optimizer.finish()
        return report.loss

    @property
    def seconds(self) -> float:
        """The time spent on updates."""
        return time.perf_counter() - self._start

    @property
    def cpu_seconds(self) -> float:
        return time.process_time() - self._cpu_start

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.total.item()  # the device's queued updates still count
        clocks = self.seconds, self.cpu_seconds
        yield
        self._set_clocks(*clocks)

    def _set_clocks(self, seconds: float, cpu_seconds: float) -> None:
        self._start, self._cpu_start = time.perf_counter() - seconds, time.process_time() - cpu_seconds

    def is_finite(self) -> bool:
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return all(tensor.isfinite().all() for tensor in (self.total, *self.phase.parameters, *moments))

    def state_dict(self) -> Tensors:
        """A copy of all that the next update depends on, apart from the model."""
        state = {"step": torch.tensor(self.step), "total": self.total, "random": self.generator.get_state()}
        state["seconds"] = torch.tensor([self.seconds, self.cpu_seconds, self._reported], dtype=torch.float64)
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= nested(f"adam{index}", moments)
        return {key: snapshot(tensor) for key, tensor in state.items()}

    def load_state_dict(self, state: Tensors) -> None:
        self.step = int(state["step"])
        self.total.copy_(state["total"])
        self.generator.set_state(state["random"])
        *clocks, self._reported = state["seconds"].tolist()
        self._set_clocks(*clocks)
        moments = {index: under(f"adam{index}", state) for index in range(len(self.phase.parameters))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
