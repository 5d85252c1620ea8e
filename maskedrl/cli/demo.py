"""`demo`: the whole job, from collecting data to a report, with no download."""

import itertools
import math
from pathlib import Path
from typing import Any

from maskedrl.cli.commands import collect_command, train_command
from maskedrl.envs import BUILTIN_POLICIES
from maskedrl.paths import user_path
from maskedrl.report import compare, write_report
from maskedrl.training import load_config
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.settings import find_device
from maskedrl.training.storage.folder import check_unused

POLICIES = {name: f"{name}-medium" for name in ("hopper", "walker2d", "halfcheetah")}
SETTINGS = {"preset": "small", "episodes": 8}
DATA_FOLDER, REPORT = "demo-data", "report.html"
CURVE_POINTS = 2  # of each task; every one costs an evaluation
DATA_PER_UPDATE, LEAST_DATA, MOST_DATA = 15, 500, 100_000


def demo_command(out: str = "runs/demo", **overrides: Any) -> None:
    folder = _beside_earlier_demos(user_path(out))
    tasks = [
        {"name": name, "data": folder / DATA_FOLDER / policy, "env": BUILTIN_POLICIES[policy].env_id}
        for name, policy in POLICIES.items()
    ]
    config = load_config({**SETTINGS, "tasks": tasks}, **overrides)
    # `train` checks these too, but only after the data has been collected.
    find_device(config.device)
    check_unused(folder, config)

    print("Collecting data", flush=True)
    steps = min(max(DATA_PER_UPDATE * config.steps, LEAST_DATA), MOST_DATA)
    for name, policy in POLICIES.items():
        seed = derive_seed(0, name, "data")  # so that demos with other seeds are runs of one suite
        collect_command([policy], str(folder / DATA_FOLDER / policy), steps=steps, seed=seed)
    train_command(config, str(folder), eval_every=math.ceil(config.steps / CURVE_POINTS))
    write_report(compare(folder), folder / REPORT)
    print(f"Its report is {folder / REPORT}")


def _beside_earlier_demos(folder: Path) -> Path:
    """`folder`, or if a demo has run there, the first of folder-2, folder-3, ... that is free."""
    if not (folder / DATA_FOLDER).is_dir():
        return folder
    named = folder if folder.name not in ("", "..") else folder.resolve()
    candidates = (named.with_name(f"{named.name}-{number}") for number in itertools.count(2))
    free = next(candidate for candidate in candidates if not candidate.exists())
    print(f"{folder} holds an earlier demo, so this one goes in {free}")
    return free
