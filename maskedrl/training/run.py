"""The run folder: config.json, run.json, weights.safetensors and results.json."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from maskedrl import __version__
from maskedrl.errors import UserError
from maskedrl.training.config import Config
from maskedrl.training.evaluation import Score, evaluate
from maskedrl.training.method import Method
from maskedrl.training.policy import Policy
from maskedrl.training.settings import METHODS, find_device, load_config, nearest
from maskedrl.training.tasks import TaskInfo

FORMAT = 1
MANIFEST, CONFIG, WEIGHTS, RESULTS = "run.json", "config.json", "weights.safetensors", "results.json"

Folder = str | os.PathLike[str]
Device = str | torch.device


@dataclass(frozen=True)
class Run:
    """A run on disk. Each call loads a model of its own, so policies never disturb one another."""

    folder: Path
    config: Config
    tasks: Sequence[TaskInfo]

    @classmethod
    def create(cls, folder: Folder, config: Config, tasks: Sequence[TaskInfo]) -> Self:
        run = cls(unused_folder(folder, config), config, tasks)
        with _writing(run.folder):
            run.folder.mkdir(parents=True, exist_ok=True)
            # Of two processes that both found the folder empty, only one can create this file.
            (run.folder / CONFIG).touch(exist_ok=False)
        run._write_json(CONFIG, config.model_dump(mode="json"))
        infos = [task.model_dump(mode="json") for task in tasks]
        run._write_json(MANIFEST, {"format": FORMAT, "maskedrl": __version__, "tasks": infos})
        return run

    @classmethod
    def open(cls, folder: Folder) -> Self:
        folder = Path(folder).expanduser()
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} is not a run: it has no {MANIFEST}. Give a folder that `train` wrote.")
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["format"]
            tasks = [TaskInfo(**task) for task in manifest["tasks"]] if version == FORMAT else []
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / MANIFEST} is damaged or unreadable: {error}") from error
        if version != FORMAT:
            raise UserError(f"{folder} has format {version}; this version reads {FORMAT}. Upgrade maskedrl.")
        config = load_config(folder / CONFIG)
        if [task.name for task in config.tasks] != [task.name for task in tasks]:
            raise UserError(f"{folder}: {CONFIG} and {MANIFEST} list different tasks. Undo the edit.")
        return cls(folder, config, tasks)

    def model(self, device: Device = "cpu") -> Method:
        """The model as of the last finished stage. `maskedrl.assemble` and `export` take it."""
        device = find_device(device)
        if not (self.folder / WEIGHTS).is_file():
            raise UserError(f"{self.folder} has no {WEIGHTS}: its first task has not finished.")
        method = METHODS[self.config.method](self.config, self.tasks)
        method.load(self.folder / WEIGHTS)
        return method.to(device).eval()

    def policy(self, task: str | int | None = None, device: Device = "cpu") -> Policy:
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
        return Policy(method, index)

    def evaluate(
        self,
        *,
        episodes: int | None = None,
        seed: int | None = None,
        device: Device = "cpu",
        progress: bool = False,
    ) -> dict[str, Score]:
        """Play each learned task that has an environment; by default as training did. Writes nothing."""
        changes = {key: value for key, value in (("episodes", episodes), ("seed", seed)) if value is not None}
        config = load_config(self.config, **changes)
        if not config.episodes:
            raise UserError("episodes is 0, so there is nothing to play. Ask for at least one.")
        if not (scores := evaluate(self.model(device), config, progress)):
            raise UserError(f"No learned task has an env to play in. Name one in {self.folder / CONFIG}.")
        return scores

    def save_weights(self, method: Method) -> None:
        with _replacing(self.folder / WEIGHTS) as draft:
            method.save(draft)

    def save_results(self, results: Any) -> None:
        self._write_json(RESULTS, results)

    def _write_json(self, name: str, value: Any) -> None:
        with _replacing(self.folder / name) as draft:
            draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def load_policy(run: Folder, task: str | int | None = None, *, device: Device = "cpu") -> Policy:
    """The policy of a task, by name or by number from 0. A run of one task needs neither."""
    return Run.open(run).policy(task, device)


def unused_folder(folder: Folder, config: Config) -> Path:
    """`folder`, if a new run can go there: it is new, or holds nothing but that run's data."""
    folder = Path(folder).expanduser()

    def is_data(entry: Path) -> bool:
        return any(Path(task.data).is_relative_to(entry.resolve()) for task in config.tasks)

    with _writing(folder):
        if folder.exists() and not (folder.is_dir() and all(map(is_data, folder.iterdir()))):
            raise UserError(f"{folder} already exists and is never overwritten. Choose a new folder.")
    return folder


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A path to write, which replaces `path` in one step once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.tmp")
    with _writing(path):
        try:
            draft.touch()
            usual = draft.stat().st_mode
            yield draft
            draft.chmod(usual)  # safetensors makes its files private, whatever the umask
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
