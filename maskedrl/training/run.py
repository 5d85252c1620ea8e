"""A run on disk, and the models and policies that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from maskedrl import __version__
from maskedrl.errors import UserError
from maskedrl.nn.archive import check_readable
from maskedrl.nn.capacity import Released
from maskedrl.paths import reachable, user_path
from maskedrl.training.acting.evaluation import evaluate
from maskedrl.training.acting.policy import Policy
from maskedrl.training.acting.video import record
from maskedrl.training.core.config import Config, nearest
from maskedrl.training.core.method import Method
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.settings import METHODS, find_device, load_config, stored_config
from maskedrl.training.storage.continuation import unfit_edits, without_tasks
from maskedrl.training.storage.folder import (
    CONFIG,
    FORMAT,
    MANIFEST,
    RESULTS,
    WEIGHTS,
    Folder,
    check_format,
    checkpoint_name,
    reading_json,
    replace,
    sole_writer,
    write_json,
    writing,
)
from maskedrl.training.storage.results import Results, Score
from maskedrl.training.trust import check_envs

Device = str | torch.device


@dataclass(frozen=True)
class Run:
    """Each call loads a model of its own, so policies never disturb one another."""

    folder: Path
    config: Config
    tasks: Sequence[TaskInfo]
    capacity: int  # the number of shares that the masked weights were first split into

    @classmethod
    def open(cls, folder: Folder) -> Self:
        """The run with the settings of its config.json, in which those for acting may have been edited."""
        run = cls.as_trained(folder)
        if not reachable(run.folder / CONFIG).exists():
            return run
        config = stored_config(run.folder / CONFIG)
        if any(given.name != task.name for given, task in zip(config.tasks, run.tasks, strict=False)):
            raise UserError(f"{run.folder}: {CONFIG} and {MANIFEST} list different tasks. Undo the edit.")
        if found := unfit_edits(run.config, config):
            raise UserError(
                f"{run.folder / CONFIG}: {'; '.join(found)}. Only settings for acting can change after "
                "training. Undo the edit."
            )
        return cls(run.folder, config, run.tasks, run.capacity)

    @classmethod
    def as_trained(cls, folder: Folder) -> Self:
        folder = user_path(folder)
        if not reachable(folder / MANIFEST).is_file():
            raise UserError(f"{folder} is not a run: it has no {MANIFEST}. Give a folder that `train` wrote.")
        with reading_json(folder / MANIFEST) as manifest:
            check_format(manifest["format"], folder)
            tasks = [TaskInfo(**task) for task in manifest["tasks"]]
            config = stored_config(manifest["settings"], str(folder))
            if len(config.tasks) != len(tasks) or manifest["capacity"] not in range(1, 2**15):
                raise ValueError("its numbers of tasks disagree")
            return cls(folder, config, tasks, manifest["capacity"])

    def results(self) -> Results:
        if not reachable(self.folder / RESULTS).exists():
            return no_results()
        with reading_json(self.folder / RESULTS) as results:
            names = [stage["task"] for stage in results["stages"]]
            if names != [task.name for task in self.tasks[: len(names)]]:
                raise ValueError(f"its tasks are not those of {MANIFEST}")
            return results

    def model(self, device: Device = "cpu") -> Method:
        """The model as of the last learned task. `maskedrl.assemble` and `export` take it."""
        device, path = find_device(device), self.folder / WEIGHTS
        if not reachable(path).is_file():
            raise UserError(f"{self.folder} has no {WEIGHTS}: its first task has not finished.")
        check_readable(path)
        try:
            with safe_open(path, "pt") as file:
                count = int(file.get_tensor("task_count"))
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} is damaged: {error}") from error
        method = self.build(max(1, count))
        method.load(path)
        return method.to(device).eval()

    def build(self, count: int) -> Method:
        """An untrained model of the first `count` tasks."""
        first = self.tasks[: min(count, self.capacity)]
        spare = [first[-1]] * (self.capacity - len(first))
        method = METHODS[self.config.method](self.config, [*first, *spare])
        if spare:
            method.keep_tasks(len(first))
        self.grow(method, count)
        return method

    def grow(self, method: Method, count: int) -> None:
        for task in self.tasks[len(method.tasks) : count]:
            with seeded(derive_seed(self.config.seed, task.name, "added")):
                method.add_task(task)

    def policy(self, task: str | int | None = None, device: Device = "cpu") -> Policy:
        index, method = self._find(task, device)
        return Policy(method, index)

    def evaluate(
        self,
        *,
        episodes: int | None = None,
        seed: int | None = None,
        device: Device = "cpu",
        progress: bool = False,
        video: Folder | None = None,
    ) -> dict[str, Score]:
        """Play each learned task that has an environment; by default as training did.

        With `video`, that folder gains a film of each task's first episode. Nothing else is written.
        """
        changes = {key: value for key, value in (("episodes", episodes), ("seed", seed)) if value is not None}
        config = load_config(self.config, **changes)
        if not config.episodes:
            raise UserError("episodes is 0, so there is nothing to play. Ask for at least one.")
        check_envs(config, self.folder)
        method = self.model(device)
        if not method.learned:
            raise UserError(f"{self.folder} has no task to play: its first task has not finished.")
        camera = None if video is None else record(user_path(video), config, int(method.learned))
        if not (scores := evaluate(method, config, progress, camera=camera)):
            raise UserError(f"No learned task has an env to play in. Name one in {self.folder / CONFIG}.")
        return scores

    def release(
        self, task: str | int, fraction: float | None = None, threshold: float | None = None
    ) -> Released:
        """Free a task's smallest weights, for good, for tasks added later. See `maskedrl.release`."""
        with sole_writer(self.folder):
            run = self.as_trained(self.folder)
            if len(run.results()["stages"]) < len(run.tasks):
                raise UserError(f"{self.folder} has unfinished tasks. Finish its training first.")
            index, method = run._find(task, "cpu")
            released = method.release(index, fraction, threshold)
            replace(self.folder / WEIGHTS, method.save)
        return released

    def discard_unfinished(self) -> list[str]:
        """Forget the tasks not yet learned, so that others can take their place. Returns their names."""
        with sole_writer(self.folder):
            run = self.as_trained(self.folder)
            method, results = run.model(), run.results()
            if not (count := int(method.learned)):
                raise UserError(f"{self.folder} has learned no task. Start again in a new folder.")
            names = [task.name for task in run.tasks[count:]]
            # In this order, a crash leaves a run whose unfinished tasks merely start again.
            with writing(self.folder):
                for task in range(count, len(run.tasks)):
                    (self.folder / checkpoint_name(task)).unlink(missing_ok=True)
            method.keep_tasks(count)
            replace(self.folder / WEIGHTS, method.save)
            results["data_returns"] = {task.name: task.data_return for task in run.tasks[:count]}
            results["parameters"] = method.count_weights()
            write_json(self.folder / RESULTS, results)
            config = load_config(without_tasks(run.config.model_dump(mode="json"), names))
            Run(self.folder, config, run.tasks[:count], run.capacity).save_settings(names)
        return names

    def save_settings(self, dropped: Sequence[str] = ()) -> None:
        """Write run.json, which makes the folder a run, and bring config.json up to date."""
        settings: dict[str, Any] = self.config.model_dump(mode="json")
        editable = settings
        if reachable(self.folder / CONFIG).exists():
            with reading_json(self.folder / CONFIG) as edited:
                editable = _with_edits(settings, without_tasks(edited, dropped))
        tasks = [task.model_dump(mode="json") for task in self.tasks]
        manifest = {"format": FORMAT, "maskedrl": __version__, "capacity": self.capacity, "tasks": tasks}
        write_json(self.folder / MANIFEST, manifest | {"settings": settings})
        write_json(self.folder / CONFIG, editable)

    def _find(self, task: str | int | None, device: Device) -> tuple[int, Method]:
        names = [info.name for info in self.tasks]
        if task is None and len(names) > 1:
            raise UserError(f"{self.folder} has the tasks {', '.join(names)}. Name one with task=.")
        if isinstance(task, str) and task in names:
            task = names.index(task)
        if task not in (None, *range(len(names))):
            raise UserError(f"{self.folder} has no task {task!r}.{nearest(str(task), names)}")
        index, method = int(task or 0), self.model(device)
        if index >= method.learned:
            raise UserError(f"{self.folder} has not learned {names[index]!r}: training has not finished it.")
        return index, method


def load_policy(run: Folder, task: str | int | None = None, *, device: Device = "cpu") -> Policy:
    """The policy of a task, by name or by number from 0. A run of one task needs neither."""
    return Run.open(run).policy(task, device)


def no_results() -> Results:
    return Results(format=FORMAT, data_returns={}, stages=[])


def _with_edits(settings: dict[str, Any], edited: dict[str, Any]) -> dict[str, Any]:
    """`edited`, with the tasks, table entries and data paths that `settings` brings."""
    tables = {key: value | edited.get(key, {}) for key, value in settings.items() if isinstance(value, dict)}
    known = {task["name"]: task for task in edited["tasks"]}
    tasks = [known.get(task["name"], task) | {"data": task["data"]} for task in settings["tasks"]]
    return settings | edited | tables | {"tasks": tasks}
