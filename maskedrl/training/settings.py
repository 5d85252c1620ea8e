"""From a file or a mapping to a checked `Config`, and the method that it names."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError, create_model

from maskedrl.data.sources import MINARI_PREFIX
from maskedrl.errors import UserError
from maskedrl.paths import expand_home, user_path
from maskedrl.training.core.config import BACKSLASHES, Config, Section, TaskConfig, nearest
from maskedrl.training.core.method import Method
from maskedrl.training.learners.bc import BC
from maskedrl.training.learners.continual import Continual
from maskedrl.training.learners.p2dt.learner import DT, P2DT
from maskedrl.training.learners.vqcd.learner import VQCD
from maskedrl.training.strategies import STRATEGIES, find_strategy
from maskedrl.training.trust import check_envs, check_trusted

METHODS: dict[str, type[Method]] = {"vqcd": VQCD, "p2dt": P2DT, "dt": DT, "bc": BC}

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, **overrides: Any) -> Config:
    """Check settings and resolve them: the preset is filled in, and data paths become absolute.

    A file is TOML, or the config.json of a run, and its paths are relative to it. Other paths are relative
    to the current folder. `overrides` replace top-level settings. A JSON file counts as a run's, so a
    module that only it names, for a strategy or an env, must be one that the user trusts.
    """
    where, folder, stored = "config", Path(), False
    if isinstance(source, Config):
        given = {"method": source.method, **source.model_dump(exclude_unset=True)}
    elif isinstance(source, Mapping):
        given = dict(source)
    else:
        path = user_path(source)
        where, folder, given, stored = str(path), path.parent, _read(path), path.suffix == ".json"
    config = _resolve(given | overrides, where, folder, may_import=not stored or "strategy" in overrides)
    if stored and "tasks" not in overrides:
        check_envs(config, where)
    return config


def stored_config(source: Mapping[str, Any] | Path, where: str = "config") -> Config:
    """`load_config` for settings that the user may not have written. Playing them needs `check_envs`."""
    if isinstance(source, Path):
        return _resolve(_read(source), str(source), source.parent, may_import=False)
    return _resolve(dict(source), where, Path(), may_import=False)


def _resolve(given: dict[str, Any], where: str, folder: Path, may_import: bool) -> Config:
    method = str(given.get("method", "vqcd"))
    if method not in METHODS:
        raise UserError(f"{where}: unknown method {method!r}.{nearest(method, METHODS)}")
    config_class = METHODS[method].config_class
    own = config_class.model_fields["strategy"].default
    name = str(given.get("strategy", own))
    if issubclass(METHODS[method], Continual):
        if ":" in name and not (may_import or name in STRATEGIES):
            check_trusted(name, "strategy", where)
        try:
            strategy = find_strategy(name)
            config_class = _joined(config_class, strategy.Settings)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        given = {**strategy.defaults(method, str(given.get("preset", "small"))), **given}
    elif name != own:
        raise UserError(f"{where}: the method {method!r} takes no strategy.")
    try:
        config = config_class.model_validate(given)
    except ValidationError as error:
        problems = "\n".join(_explain(problem, config_class) for problem in error.errors())
        raise UserError(f"{where}: {problems}") from None
    return config.model_copy(update={"tasks": tuple(_anchored(task, folder) for task in config.tasks)})


def find_device(name: str | torch.device) -> torch.device:
    """The device called `name`, if this machine has it."""
    gpus = [] if str(name) == "cpu" else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if str(name) not in ["cpu", *gpus, *(["cuda"] if gpus else [])]:
        raise UserError(
            f"The device {str(name)!r} is not available; torch finds {', '.join(['cpu', *gpus])}."
        )
    return torch.device(name)


@cache
def _joined(config_class: type[Config], settings: type[Section]) -> type[Config]:
    """A method's settings and a strategy's, as one table."""
    if taken := sorted(settings.model_fields.keys() & config_class.model_fields.keys()):
        raise UserError(f"the strategy's setting {taken[0]!r} is also the method's. Rename it.")
    if not settings.model_fields:
        return config_class
    joined: Any = create_model(config_class.__name__, __base__=(config_class, settings))
    return joined


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # Windows tools write byte-order marks, and UTF-16
        return dict(json.loads(text)) if path.suffix == ".json" else tomllib.loads(text)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it with that encoding.") from error
    except (TypeError, ValueError) as error:
        hint = f". {BACKSLASHES}." if re.search("Unescaped|hex value|escape", str(error)) else ""
        raise UserError(f"{path} is not a valid config file: {error}{hint}") from error


def _explain(problem: Mapping[str, Any], config_class: type[Config]) -> str:
    location = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    match problem["type"]:
        case "extra_forbidden" if len(location) > 1 and location[-1] in config_class.model_fields:
            return f"{key}: this is a setting of the run. Put it above the first [[tasks]]."
        case "extra_forbidden" if owners := _methods_with(key):
            return f"{key}: this is a setting of {' and '.join(owners)} only. Remove it or change the method."
        case "extra_forbidden" if owners := _strategies_with(key):
            return f"{key}: this is a setting of strategy = {' or '.join(map(repr, owners))} only."
        case "extra_forbidden":
            known = (TaskConfig if len(location) > 1 else config_class).model_fields
            return f"{key}: unknown key.{nearest(location[-1], known)}"
        case "missing":
            return f"{key}: this key is required."
        case "value_error":
            return f"{key}: {problem['ctx']['error']}.".lstrip(": ")
        case "literal_error" if choices := re.findall("'(.*?)'", problem["ctx"]["expected"]):
            close = difflib.get_close_matches(str(problem["input"]).lower(), choices, n=1)
            hint = nearest(close[0], choices) if close else ""
            return f"{key}: must be {problem['ctx']['expected']}, not {problem['input']!r}.{hint}"
        case "tuple_type":
            return f"{key}: must be a list, not {problem['input']!r}."
    return f"{key}: {problem['msg']}, not {problem['input']!r}."


def _methods_with(key: str) -> list[str]:
    return [name for name, method in METHODS.items() if key in method.config_class.model_fields]


def _strategies_with(key: str) -> list[str]:
    return [name for name, strategy in STRATEGIES.items() if key in strategy.Settings.model_fields]


def _anchored(task: TaskConfig, folder: Path) -> TaskConfig:
    if task.data.startswith(MINARI_PREFIX):
        return task
    # A path written on Windows names the same file here, unless one really has a backslash in its name.
    literal, windows = (folder / expand_home(text) for text in (task.data, task.data.replace("\\", "/")))
    path = windows if windows != literal and windows.exists() and not literal.exists() else literal
    return task.model_copy(update={"data": str(path.resolve())})
