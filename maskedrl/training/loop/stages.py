"""The continual loop: learn a task, save, and evaluate every task learned so far.

Rank r of W learns the tasks r, r + W, ... and rank 0 also keeps the folder. One process is the case W = 1.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch

from maskedrl import envs
from maskedrl.data import Episodes
from maskedrl.errors import UserError
from maskedrl.training.acting.evaluation import evaluate
from maskedrl.training.core.config import Config
from maskedrl.training.core.method import Method
from maskedrl.training.core.tasks import TaskInfo, open_task
from maskedrl.training.loop.halt import Halt
from maskedrl.training.loop.keeper import Keeper
from maskedrl.training.loop.ranks import Ranks, join_ranks
from maskedrl.training.loop.relay import calling, received_run, send_run, serving
from maskedrl.training.loop.task import Sink, TaskLoop
from maskedrl.training.run import Run
from maskedrl.training.settings import METHODS, ConfigSource, find_device, load_config, stored_config
from maskedrl.training.storage.checkpoint import Checkpoint, apply
from maskedrl.training.storage.continuation import FREE, differences
from maskedrl.training.storage.folder import Folder, checkpoint_name
from maskedrl.training.storage.results import Results


def train(
    config: ConfigSource,
    out: Folder,
    *,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
    on_stage: Callable[[Results], object] | None = None,
    on_note: Callable[[str], object] = lambda note: None,
) -> Results:
    """Learn the tasks of `config` (a TOML file, a mapping or a `Config`) that the run in `out` still lacks.

    Nothing is written until all settings, data and environments have been checked. `overrides` replace
    top-level settings. `progress` shows bars if standard error is a terminal. `on_stage` is given the results
    so far after each task, and `on_note` a sentence about what is being continued. Under torchrun every rank
    returns the results, and only rank 0 uses `out` and the callbacks.
    """
    with join_ranks() as ranks, ExitStack() as stack:
        with ranks.together():
            config = load_config(config, **(overrides or {}))
            device = _device(config, ranks)
            keeper = None if ranks.rank else stack.enter_context(Keeper(out, config, on_stage))
            if keeper:
                keeper.inspect()
        plan = ranks.gather(keeper and _plan(keeper))[0]
        pending = range(plan["finished"], len(config.tasks))
        own = [task for task in pending if task % ranks.size == ranks.rank]
        with ranks.together():
            if ranks.rank:
                _check_agreement(stored_config(plan["settings"]), config)
            infos, datasets = _open_tasks(config, [task for task in own if task not in plan["learned"]], plan)
        if keeper and (note := _note(keeper)):
            on_note(note)
        if pending:
            known = {info["name"]: info for part in [plan["tasks"], *ranks.gather(infos)] for info in part}
            with ranks.together():
                if keeper:
                    keeper.begin([TaskInfo(**known[task.name]) for task in config.tasks])
            if keeper:
                send_run(ranks, keeper.folder, pending)
            halt = Halt()
            with (
                halt.on_signals(),
                ranks.together(),
                serving(ranks, halt, keeper) if keeper else calling(ranks, halt) as sink,
            ):
                with nullcontext(keeper.folder) if keeper else received_run(ranks, pending) as folder:
                    method = replace(Run.as_trained(folder), config=config).model(device)
                    saved = {task: Checkpoint.read(folder / checkpoint_name(task)) for task in own}
                _learn(method, config, saved, datasets, sink, halt, progress and not ranks.rank)
        return ranks.gather(keeper and keeper.results)[0]


def _learn(
    method: Method,
    config: Config,
    saved: dict[int, Checkpoint],
    datasets: dict[int, Episodes],
    sink: Sink,
    halt: Halt,
    progress: bool,
) -> None:
    method.foresee(datasets)
    held = set(range(int(method.learned)))
    for task in list(saved):
        checkpoint = saved.pop(task)
        if checkpoint.learned:
            apply(method, checkpoint.tensors)
        else:
            TaskLoop(method, config, task, checkpoint, sink, halt, progress).learn(datasets.pop(task))
        held.add(task)
        # Saved first, so that a failing simulator costs no training.
        sink.commit()
        with halt.at_once():
            scores = evaluate(method, config, progress, sorted(other for other in held if other <= task))
        sink.scored(task, scores)
        sink.commit()


def _device(config: Config, ranks: Ranks) -> torch.device:
    if ranks.size == 1:
        return find_device(config.device)
    if reason := METHODS[config.method].dependence(config):
        raise UserError(
            f"{config.method} with strategy = {config.strategy!r} cannot use {ranks.size} ranks: {reason}, "
            "so its tasks must be learned one after another. Start it without torchrun."
        )
    local = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return find_device(local if config.device == "cuda" else config.device)


def _plan(keeper: Keeper) -> dict[str, Any]:
    """What every rank needs to know of the folder."""
    return {
        "settings": keeper.config.model_dump(mode="json"),
        "tasks": [task.model_dump(mode="json") for task in keeper.stored.tasks] if keeper.stored else [],
        "finished": keeper.pending.start,
        "learned": [task for task, saved in keeper.progress.items() if saved.learned],
    }


def _check_agreement(first: Config, own: Config) -> None:
    free = FREE - {"episodes"}  # their scores meet in one table
    if found := differences(first, own, free) or differences(own, first, free):
        raise UserError(f"Its settings are not rank 0's: {'; '.join(found)}. Give all ranks the same.")


def _open_tasks(
    config: Config, tasks: list[int], plan: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[int, Episodes]]:
    infos, datasets, problems = [], {}, []
    # Each new stage plays the learned tasks again.
    replayed = [*range(plan["finished"]), *plan["learned"]] if config.episodes else []
    for settings in (config.tasks[task] for task in replayed if plan["finished"] < len(config.tasks)):
        try:
            if settings.env is not None:
                envs.spaces(settings.env, settings.env_kwargs)
        except UserError as error:
            problems.append(f"Task {settings.name!r}: {error} With episodes = 0, no task is played.")
    for task in tasks:
        try:
            info, datasets[task] = open_task(config.tasks[task])
            METHODS[config.method].check(datasets[task])
            if task < len(plan["tasks"]) and info != TaskInfo(**plan["tasks"][task]):
                raise UserError(
                    f"{config.tasks[task].data} is not the data that this run began with. Restore that, "
                    "drop the unfinished tasks with `maskedrl discard`, or choose a new folder."
                )
            infos.append(info.model_dump(mode="json"))
        except UserError as error:
            problems.append(f"Task {config.tasks[task].name!r}: {error}")
    if problems:
        raise UserError("\n".join(problems))
    return infos, datasets


def _note(keeper: Keeper) -> str | None:
    if keeper.stored is None:
        return None
    if not keeper.pending:
        return f"{keeper.folder} has learned all its tasks, so there is nothing to do."
    names = [task.name for task in keeper.config.tasks]
    rest = names[keeper.pending.start : len(keeper.stored.tasks)]
    parts = {"continuing with": rest, "adding": names[len(keeper.stored.tasks) :]}
    doing = " and ".join(f"{verb} {', '.join(tasks)}" for verb, tasks in parts.items() if tasks)
    return f"{keeper.folder} has learned {keeper.pending.start} of {len(names)} tasks; {doing}."
