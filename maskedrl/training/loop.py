"""The continual loop: learn a task, save, and evaluate every task learned so far."""

import time
from collections.abc import Callable
from typing import TypedDict

from maskedrl.data import Episodes
from maskedrl.errors import UserError
from maskedrl.training.config import Config
from maskedrl.training.evaluation import Score, evaluate
from maskedrl.training.method import Method
from maskedrl.training.run import FORMAT, Folder, Run, unused_folder
from maskedrl.training.seeds import derive_seed
from maskedrl.training.settings import METHODS, ConfigSource, find_device, load_config
from maskedrl.training.tasks import TaskInfo, open_task
from maskedrl.training.trainer import Trainer


class PhaseResult(TypedDict):
    steps: int
    loss: float
    seconds: float


class Stage(TypedDict):
    task: str
    phases: dict[str, PhaseResult]
    scores: dict[str, Score]


class Results(TypedDict):
    """The contents of results.json."""

    format: int
    data_returns: dict[str, float | None]
    stages: list[Stage]


def train(
    config: ConfigSource,
    out: Folder,
    *,
    progress: bool = True,
    on_stage: Callable[[Results], object] | None = None,
) -> Results:
    """Learn the tasks of `config` (a TOML file, a mapping or a `Config`) in turn, in the new folder `out`.

    Nothing is written until all settings, data and environments have been checked. `progress` shows bars
    if standard error is a terminal. `on_stage` is given the results so far after each task.
    """
    config = load_config(config)
    device, out = find_device(config.device), unused_folder(out, config)
    tasks, datasets = _open_tasks(config)
    method = METHODS[config.method](config, tasks).to(device)
    run = Run.create(out, config, tasks)

    results = Results(format=FORMAT, data_returns={task.name: task.data_return for task in tasks}, stages=[])
    for index, task in enumerate(tasks):
        stage = Stage(
            task=task.name, phases=_learn(method, config, index, datasets.pop(0), progress), scores={}
        )
        # Saved first, so that a failing simulator costs no training.
        run.save_weights(method)
        stage["scores"] = evaluate(method, config, progress)
        results["stages"].append(stage)
        run.save_results(results)
        if on_stage is not None:
            on_stage(results)
    return results


def _open_tasks(config: Config) -> tuple[list[TaskInfo], list[Episodes]]:
    tasks, datasets, problems = [], [], []
    for task in config.tasks:
        try:
            info, episodes = open_task(task)
            METHODS[config.method].check(episodes)
        except UserError as error:
            problems.append(f"Task {task.name!r}: {error}")
        else:
            tasks.append(info)
            datasets.append(episodes)
    if problems:
        raise UserError("\n".join(problems))
    return tasks, datasets


def _learn(
    method: Method, config: Config, index: int, episodes: Episodes, progress: bool
) -> dict[str, PhaseResult]:
    task, results = config.tasks[index], {}
    for phase in method.train().phases(index, episodes, task.steps or config.steps):
        start = time.perf_counter()
        trainer = Trainer(phase, derive_seed(config.seed, task.name, phase.name))
        loss = trainer.run(f"{task.name}: {phase.name}", progress)
        results[phase.name] = PhaseResult(steps=phase.steps, loss=loss, seconds=time.perf_counter() - start)
    method.learned += 1
    return results
