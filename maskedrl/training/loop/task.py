"""One task from wherever its checkpoint left it: phase after phase, with reports, saves and evaluations."""

import itertools
import math
import time
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from tqdm.auto import tqdm

from maskedrl.data import Episodes
from maskedrl.errors import UserError
from maskedrl.training.acting.evaluation import play
from maskedrl.training.core.config import Config
from maskedrl.training.core.method import Method, Phase
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.core.tensors import Tensors, nested, under
from maskedrl.training.loop.halt import Halt
from maskedrl.training.loop.memory import PeakMemory
from maskedrl.training.loop.trainer import Trainer
from maskedrl.training.storage.checkpoint import Changes, Checkpoint, apply
from maskedrl.training.storage.metrics import Line
from maskedrl.training.storage.results import PhaseResult, Score


class Sink(Protocol):
    """Where progress goes: the run's keeper, or on another rank its stand-in."""

    def log(self, line: Line) -> None: ...
    def save(self, task: int, checkpoint: Checkpoint) -> None: ...
    def scored(self, task: int, scores: dict[str, Score]) -> None: ...
    def commit(self) -> None: ...


@dataclass
class TaskLoop:
    method: Method
    config: Config
    task: int
    checkpoint: Checkpoint
    sink: Sink
    halt: Halt
    progress: bool

    def __post_init__(self) -> None:
        self.settings = self.config.tasks[self.task]
        self.checkpoint.device = self.method.device.type

    def learn(self, episodes: Episodes) -> None:
        """A method keeps its place in a generator, which cannot be saved. So to resume, the generator runs
        again from its start, and each finished phase is replaced by the changes that it made.
        """
        method, checkpoint = self.method.train(), self.checkpoint
        method.learned.fill_(self.task)
        whole = Changes(method)
        phases = method.phases(self.task, episodes, self.settings.steps or self.config.steps)
        for number in itertools.count():
            with self.halt.at_once():
                if (phase := next(phases, None)) is None:
                    break
            changes = Changes(method)
            apply(method, under(f"phase{number}", checkpoint.tensors))
            if phase.name not in checkpoint.phases:
                self._run(phase, f"phase{number}", changes)
        checkpoint.learned, checkpoint.tensors = True, whole()
        self.sink.save(self.task, checkpoint)

    def _run(self, phase: Phase, key: str, changes: Changes) -> None:
        config, checkpoint, label = self.config, self.checkpoint, f"{self.settings.name}: {phase.name}"
        memory = PeakMemory(self.method.device)
        trainer = Trainer(phase, derive_seed(config.seed, self.settings.name, phase.name))
        if state := under("trainer", checkpoint.tensors):
            trainer.load_state_dict(state)
        earlier = {k: v for k, v in checkpoint.tensors.items() if k.split("/")[0] not in (key, "trainer")}
        plays = config.eval_every and config.episodes and phase.playable and self.settings.env

        def diverged(what: str) -> UserError:
            return UserError(
                f"{label}: {what} by update {trainer.step}. The run keeps its last good state. Check this "
                "task's data (`maskedrl discard` lets it change), or lower the learning rate in a new run."
            )

        def save(state: Tensors) -> None:
            if not trainer.is_finite():
                raise diverged("the loss or a weight is NaN or infinite")
            checkpoint.tensors = earlier | nested(key, changes()) | nested("trainer", state)
            self.sink.save(self.task, checkpoint)
            checkpoint.tensors = earlier | nested(key, under(key, checkpoint.tensors))

        disable, due = None if self.progress else True, time.monotonic() + config.checkpoint_seconds
        with tqdm(desc=label, total=phase.steps, initial=trainer.step, leave=False, disable=disable) as bar:
            while trainer.step < phase.steps:
                evaluating = plays and trainer.step and trainer.step % config.eval_every == 0
                if evaluating or self.halt.reason is not None or time.monotonic() >= due:
                    with trainer.paused():
                        save(trainer.state_dict())
                        self.halt.check()
                        due = time.monotonic() + config.checkpoint_seconds
                        if evaluating:
                            self._log("evaluation", trainer, **self._play(trainer))
                if report := trainer.advance():
                    if not math.isfinite(report.loss):
                        raise diverged(f"the loss is {report.loss}")
                    memory.sample()
                    self._log("loss", trainer, **report._asdict())
                    bar.set_postfix(loss=f"{report.loss:.4f}", refresh=False)
                    bar.update(trainer.step - bar.n)
        assert report is not None
        trainer.optimizer.finish()
        checkpoint.phases[phase.name] = PhaseResult(
            steps=phase.steps,
            loss=report.loss,
            seconds=trainer.seconds,
            cpu_seconds=trainer.cpu_seconds,
            threads=torch.get_num_threads(),
            device=checkpoint.device,
            peak_resident_bytes=memory.resident,
            peak_gpu_bytes=memory.gpu,
        )
        save({})

    def _play(self, trainer: Trainer) -> Score:
        """The score of the weights that the phase would leave if it ended now."""
        modes = [(module, module.training) for module in self.method.modules()]
        with trainer.optimizer.averaged(), self.halt.at_once():
            score = play(self.method, self.config, self.task)
        for module, mode in modes:
            module.training = mode
        return score

    def _log(self, event: str, trainer: Trainer, **values: Any) -> None:
        place = {"task": self.settings.name, "phase": trainer.phase.name, "step": trainer.step}
        self.sink.log({"event": event, **place, **values, "time": time.time()})
