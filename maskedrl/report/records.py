"""What a report needs of a run's folder. No model is built, and the run's method need not be installed."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from maskedrl.errors import UserError
from maskedrl.paths import reachable, user_path
from maskedrl.training.storage.folder import MANIFEST, METRICS, RESULTS, Folder, check_format, reading_json
from maskedrl.training.storage.metrics import read_log


class Played(BaseModel):
    mean_return: float
    normalized_score: float | None = None
    success: float | None = None
    returns: list[float]


class PhaseCost(BaseModel):
    steps: int
    seconds: float
    cpu_seconds: float | None = None
    threads: int | None = None
    device: str | None = None
    peak_resident_bytes: int | None = None
    peak_gpu_bytes: int | None = None


class StageRecord(BaseModel):
    task: str
    phases: dict[str, PhaseCost]
    scores: dict[str, Played]


class Task(NamedTuple):
    name: str
    env: str | None
    env_kwargs: str  # as JSON
    data_digest: str
    data_return: float | None

    def matches(self, other: "Task") -> bool:
        """Whether the two have the same environment and data, whatever they are called."""
        return self._replace(name=other.name) == other


# By task, then by phase in the order of training, then by update.
Losses = dict[str, dict[str, dict[int, float]]]
Evaluations = dict[str, dict[str, dict[int, Played]]]


@dataclass(frozen=True, eq=False)
class Record:
    folder: Path
    seed: int
    settings: dict[str, Any]  # as trained
    tasks: list[Task]
    stages: list[StageRecord]
    parameters: int | None
    losses: Losses
    evaluations: Evaluations

    @property
    def finished(self) -> bool:
        return len(self.stages) == len(self.tasks)

    @property
    def joint(self) -> bool:
        """Whether its first stage learns all tasks at once, and the others only evaluate."""
        return self.settings.get("strategy") == "multitask"

    @property
    def episodes(self) -> set[int]:
        """How many lie behind its scores. The setting may change when a run is continued."""
        return {len(played.returns) for stage in self.stages for played in stage.scores.values()}

    def phase_steps(self, stage: int, phase: str) -> int:
        """The length of a phase. That of an unfinished task is not recorded, and is estimated."""
        if stage < len(self.stages) and phase in self.stages[stage].phases:
            return self.stages[stage].phases[phase].steps
        logged = self.losses.get(self.tasks[stage].name, {})
        reached = max(logged.get(phase, [1]))
        planned = self.settings["tasks"][stage]["steps"] or self.settings["steps"]
        return reached if phase in list(logged)[:-1] else max(reached, planned)


def read_run(folder: Folder) -> Record:
    """A run that is still being trained can be read too."""
    folder = user_path(folder)
    if not reachable(folder / MANIFEST).is_file():
        holds_runs = folder.is_dir() and any(folder.glob(f"*/{MANIFEST}"))
        hint = (
            f"For the runs in it, give {folder / '*'}" if holds_runs else "Give a folder that `train` wrote."
        )
        raise UserError(f"{folder} is not a run: it has no {MANIFEST}. {hint}")
    with reading_json(folder / MANIFEST) as manifest:
        check_format(manifest["format"], folder)
        settings = {"method": manifest["settings"]["method"], **manifest["settings"]}
        seed = int(settings["seed"])
        tasks = [_task(*pair) for pair in zip(settings["tasks"], manifest["tasks"], strict=True)]
    stages, parameters = _results(folder / RESULTS, tasks)
    return Record(folder, seed, settings, tasks, stages, parameters, *_curves(folder / METRICS))


def _task(settings: dict[str, Any], info: dict[str, Any]) -> Task:
    arguments = json.dumps(settings["env_kwargs"], sort_keys=True)
    fields = info["name"], settings["env"], arguments, info["data_digest"], info["data_return"]
    return TypeAdapter(Task).validate_python(fields)


def _results(path: Path, tasks: list[Task]) -> tuple[list[StageRecord], int | None]:
    if not reachable(path).exists():
        return [], None
    with reading_json(path) as results:
        stages = [StageRecord.model_validate(stage) for stage in results["stages"]]
        if [stage.task for stage in stages] != [task.name for task in tasks[: len(stages)]]:
            raise ValueError(f"its tasks are not those of {MANIFEST}")
        return stages, int(results["parameters"]) if results.get("parameters") else None


def _curves(path: Path) -> tuple[Losses, Evaluations]:
    losses: Losses = defaultdict(lambda: defaultdict(dict))
    evaluations: Evaluations = defaultdict(lambda: defaultdict(dict))
    try:
        for line in read_log(path):
            if line["event"] == "loss":
                losses[line["task"]][line["phase"]][int(line["step"])] = float(line["loss"])
            elif line["event"] == "evaluation":
                evaluations[line["task"]][line["phase"]][int(line["step"])] = Played.model_validate(line)
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error!r}") from error
    return dict(losses), dict(evaluations)
