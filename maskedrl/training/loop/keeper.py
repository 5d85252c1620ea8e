"""The one writer of a run's folder.

A task goes through three durable steps: its checkpoint says `learned`; its changes enter the weights; its
stage enters the results, and the checkpoint is deleted. After a crash, the files say which step comes next.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace as replaced
from pathlib import Path

from maskedrl.errors import UserError
from maskedrl.paths import reachable, user_path
from maskedrl.training.core.config import Config
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.run import Run, no_results
from maskedrl.training.settings import METHODS
from maskedrl.training.storage.checkpoint import Checkpoint, apply
from maskedrl.training.storage.continuation import differences
from maskedrl.training.storage.folder import (
    MANIFEST,
    RESULTS,
    WEIGHTS,
    Folder,
    check_unused,
    checkpoint_name,
    replace,
    sole_writer,
    write_json,
    writing,
)
from maskedrl.training.storage.metrics import Line, Metrics, summary_writer
from maskedrl.training.storage.results import Results, Score, Stage


class Keeper(ExitStack):
    """Call `inspect`, which writes nothing, and then `begin`. `log`, `save` and `scored` suit any thread."""

    def __init__(self, out: Folder, config: Config, on_stage: Callable[[Results], object] | None) -> None:
        super().__init__()
        self.folder, self.config, self.on_stage = user_path(out), config, on_stage
        self.stored: Run | None = None
        self.results = no_results()
        self.progress: dict[int, Checkpoint] = {}  # without their tensors
        self.scores: dict[int, dict[str, Score]] = {}

    @property
    def pending(self) -> range:
        return range(len(self.results["stages"]), len(self.config.tasks))

    def inspect(self) -> None:
        """Refuse a folder that these settings can neither start nor continue."""
        if self.config.tensorboard:
            summary_writer()
        if not reachable(self.folder / MANIFEST).is_file():
            check_unused(self.folder, self.config)
            return
        Run.as_trained(self.folder)  # another program's run.json earns its folder no lock file
        self.enter_context(sole_writer(self.folder))
        self.stored = Run.as_trained(self.folder)
        if found := differences(self.stored.config, self.config):
            raise UserError(
                f"{self.folder} holds a run with other settings, which is never overwritten: "
                f"{'; '.join(found)}. Restore them to continue it, or choose a new folder."
            )
        appends = len(self.config.tasks) > len(self.stored.tasks)
        if appends and (reason := METHODS[self.config.method].closure(self.config)):
            raise UserError(
                f"{self.folder} has strategy = {self.config.strategy!r} and cannot be given more tasks: "
                f"{reason}. Choose a new folder."
            )
        self.results = self.stored.results()
        for task in self.pending:
            saved = self.progress[task] = replaced(Checkpoint.read(self._checkpoint(task)), tensors={})
            begun = self._checkpoint(task).exists() and not saved.learned
            if begun and saved.device != self.config.device.partition(":")[0]:
                raise UserError(
                    f"Task {self.config.tasks[task].name!r} was begun on {saved.device}, whose random "
                    f"numbers {self.config.device} cannot continue. Finish it with --device {saved.device}."
                )
        self._tidy()

    def begin(self, tasks: Sequence[TaskInfo]) -> None:
        """Start the run, or add the new tasks to it."""
        capacity = self.stored.capacity if self.stored else self.config.capacity or len(tasks)
        run = self.run = Run(self.folder, self.config, tasks, capacity)
        fresh = not reachable(self.folder / WEIGHTS).exists()
        if fresh and self.pending.start:
            raise UserError(f"{self.folder} has lost its {WEIGHTS}. Restore the file.")
        method = run.build(len(tasks)) if fresh else run.model()
        self.learned, grows = int(method.learned), len(method.tasks) < len(tasks)
        explained = all(self._is_learned(task) for task in range(self.pending.start, self.learned))
        if self.learned < self.pending.start or not explained:
            raise UserError(
                f"{self.folder}: {WEIGHTS} and {RESULTS} are from different stages. Restore them."
            )
        run.grow(method, len(tasks))

        if self.stored is None:
            self.enter_context(sole_writer(self.folder))
            check_unused(self.folder, self.config)
        run.save_settings()
        if fresh or grows:
            replace(self.folder / WEIGHTS, method.save)
        self.results["data_returns"] = {task.name: task.data_return for task in tasks}
        self.results["parameters"] = method.count_weights()
        write_json(self.folder / RESULTS, self.results)
        lines = {tasks[task].name: self.progress.get(task, Checkpoint()).lines for task in self.pending}
        self.metrics = Metrics(self.folder, lines, self.config.tensorboard)
        self.callback(self.metrics.close)

    def log(self, line: Line) -> None:
        self.metrics.write(line)

    def save(self, task: int, checkpoint: Checkpoint) -> None:
        checkpoint.lines = self.metrics.sync(self.config.tasks[task].name)
        replace(self._checkpoint(task), checkpoint.write)
        self.progress[task] = replaced(checkpoint, tensors={})

    def scored(self, task: int, scores: dict[str, Score]) -> None:
        self.scores[task] = scores

    def commit(self) -> None:
        """Take what has arrived into the weights and the results, in the order of the tasks."""
        while True:
            if self.pending.start < self.learned and self.pending.start in self.scores:
                self._record(self.pending.start)
            elif self._is_learned(self.learned):
                # Not the model in training, which may hold part of a later task.
                method = self.run.model()
                apply(method, Checkpoint.read(self._checkpoint(self.learned)).tensors)
                method.learned += 1
                replace(self.folder / WEIGHTS, method.save)
                self.results["parameters"] = method.count_weights()
                self.learned += 1
            else:
                return

    def _record(self, task: int) -> None:
        stages, name = self.results["stages"], self.config.tasks[task].name
        # A rank plays the tasks that it holds. Those of other ranks cannot have changed since their stage.
        scores = (stages[-1]["scores"] if stages and self.config.episodes else {}) | self.scores.pop(task)
        self.log({"event": "stage", "task": name, "stage": task + 1, "scores": scores, "time": time.time()})
        self.metrics.sync(name)
        stages.append(Stage(task=name, phases=self.progress[task].phases, scores=scores))
        write_json(self.folder / RESULTS, self.results)
        self._tidy()
        if self.on_stage is not None:
            self.on_stage(self.results)

    def _tidy(self) -> None:
        with writing(self.folder):
            for task in range(self.pending.start):
                self._checkpoint(task).unlink(missing_ok=True)

    def _is_learned(self, task: int) -> bool:
        return task in self.progress and self.progress[task].learned

    def _checkpoint(self, task: int) -> Path:
        return self.folder / checkpoint_name(task)
