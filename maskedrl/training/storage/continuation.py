"""Whether settings and data are those of the run that they are to continue."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from maskedrl.training.core.config import Config

# These leave the weights as they would have been. Data is compared by content, not by path.
FREE = {"device", "episodes", "checkpoint_seconds", "eval_every", "tensorboard", "preset", "data", "tasks"}


def differences(before: Config, now: Config, free: Collection[str] = FREE) -> list[str]:
    """What `now` changes, apart from appending tasks and the keys in `free`."""
    if found := _other_kind(before, now):
        return found
    old, new = before.model_dump(mode="json"), now.model_dump(mode="json")
    names, given = ([task.name for task in config.tasks] for config in (before, now))
    if given[: len(names)] != names:
        return [f"the tasks were {names} and are {given} (new ones go at the end)"]
    new = without_tasks(new, given[len(names) :])
    found = list(_changed(old, new, "", free))
    for index, pair in enumerate(zip(old["tasks"], new["tasks"], strict=True)):
        found += _changed(*pair, f"tasks[{index}].", free)
    return found


def unfit_edits(trained: Config, edited: Config) -> list[str]:
    """What `edited` changes that the learned weights depend on. Its seed only seeds the evaluation."""
    if found := _other_kind(trained, edited):
        return found
    old, new = trained.model_dump(mode="json"), edited.model_dump(mode="json")
    return list(_changed(old, new, "", FREE | trained.acting | {"seed"}))


def without_tasks(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """`settings` with no trace of these tasks, in the list or in a table by task name."""
    tables = {
        key: {name: entry for name, entry in value.items() if name not in names}
        for key, value in settings.items()
        if isinstance(value, dict)
    }
    return {**settings, **tables, "tasks": [task for task in settings["tasks"] if task["name"] not in names]}


def _other_kind(before: Config, now: Config) -> list[str]:
    """Another method or strategy has other settings, which cannot be compared."""
    pairs = {"method": (before.method, now.method), "strategy": (before.strategy, now.strategy)}
    return [f"{key} was {old!r} and is {new!r}" for key, (old, new) in pairs.items() if old != new][:1]


def _changed(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str, free: Collection[str]
) -> Iterator[str]:
    for key in old:
        if key not in free and old[key] != new[key]:
            was, now = ("not set" if value is None else json.dumps(value) for value in (old[key], new[key]))
            yield f"{prefix}{key} was {was} and is {now}"
