"""A run may come from anybody, so a module that only its files name needs the user's leave to load."""

import os
import sys

from maskedrl.errors import UserError
from maskedrl.training.core.config import Config

TRUSTED = "MASKEDRL_IMPORTS"


def check_trusted(name: str, kind: str, where: object) -> None:
    """Refuse a "module:name" whose module the user has not listed."""
    module = name.partition(":")[0]
    if module not in os.environ.get(TRUSTED, "").split(","):
        raise UserError(
            f"{where}: its {kind} is {name!r}, and a run's files may not import code. If you trust that "
            f"code, put {module!r} in the environment variable {TRUSTED}."
        )


def check_envs(config: Config, where: object) -> None:
    """Gymnasium imports the module of a "module:id". One that is loaded already runs nothing new."""
    for task in config.tasks:
        if task.env and ":" in task.env and task.env.partition(":")[0] not in sys.modules:
            check_trusted(task.env, "env", where)
