"""`train`, `eval`, `release`, `discard` and `collect`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from maskedrl import data, envs
from maskedrl.cli.tables import print_scores, print_stage, print_summary
from maskedrl.envs.recipes import collect_suite
from maskedrl.errors import UserError
from maskedrl.training import Run, train
from maskedrl.training.settings import ConfigSource


def train_command(config: ConfigSource, out: str, **overrides: Any) -> None:
    say = partial(print, flush=True)
    results = train(config, out, overrides=overrides, on_stage=print_stage, on_note=say)
    if not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        print_summary(results)
        print(f"\nThe run is in {out}")


def eval_command(run: str, as_json: bool = False, **options: Any) -> None:
    opened = Run.open(run)
    with redirect_stdout(sys.stderr):  # an environment may print
        scores = opened.evaluate(progress=True, **options)
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        print_scores(scores, {task.name: task.data_return for task in opened.tasks})


def release_command(run: str, task: str, **amount: float) -> None:
    released = Run.open(run).release(task, **amount)
    print(
        f"{task} gave up {released.total:,} of its {sum(released.owned.values()):,} masked weights. "
        "`maskedrl eval` shows what that cost."
    )


def discard_command(run: str) -> None:
    names = Run.open(run).discard_unfinished()
    print(f"Discarded {', '.join(names)}." if names else f"{run} has no unfinished task.")


def collect_command(policies: list[str], out: str, seed: int = 0, **options: Any) -> None:
    from_recipes = len(policies) == 1 and policies[0].lower().endswith(".toml")
    if stray := [key for key in options if (key in ("suite", "actors")) != from_recipes]:
        where = "belongs in the file of recipes" if from_recipes else "needs a .toml file of recipes"
        raise UserError(f"--{stray[0].replace('_', '-')} {where}.")
    if from_recipes:
        suite = options.pop("suite", None)
        for folder, new in collect_suite(policies[0], suite, out=out, seed=seed, progress=True, **options):
            _print_dataset(folder, "" if new else " (already there, and kept)")
        return
    env, env_kwargs = options.pop("env", None), options.pop("env_kwargs", "{}")
    try:
        options["env_kwargs"] = {**json.loads(env_kwargs)}
    except (TypeError, ValueError) as error:
        raise UserError(f"--env-kwargs must be a JSON object, not {env_kwargs!r}.") from error
    _print_dataset(envs.collect(policies, env, out=out, seed=seed, progress=True, **options))


def _print_dataset(folder: Path, note: str = "") -> None:
    episodes = data.load(folder)
    returns = "no rewards" if episodes.mean_return is None else f"mean return {episodes.mean_return:.1f}"
    size = f"{len(episodes.actions):,} steps in {len(episodes):,} episodes"
    print(f"{folder}: {size}, {returns}{note}", flush=True)
