"""`train`, `eval` and `collect`."""

import json
from typing import Any

from maskedrl import data, envs
from maskedrl.cli.tables import print_scores, print_stage, print_summary
from maskedrl.errors import UserError
from maskedrl.training import Run, load_config, train
from maskedrl.training.settings import ConfigSource


def train_command(config: ConfigSource, out: str, **overrides: Any) -> None:
    print_summary(train(load_config(config, **overrides), out, on_stage=print_stage))
    print(f"\nThe run is in {out}")


def eval_command(run: str, **options: Any) -> None:
    opened = Run.open(run)
    scores = opened.evaluate(progress=True, **options)
    print_scores(scores, {task.name: task.data_return for task in opened.tasks})


def collect_command(
    policy: str, out: str, env: str | None = None, env_kwargs: str = "{}", **options: Any
) -> None:
    try:
        arguments = {**json.loads(env_kwargs)}
    except (TypeError, ValueError) as error:
        raise UserError(f"--env-kwargs must be a JSON object, not {env_kwargs!r}.") from error
    episodes = data.load(envs.collect(policy, env, out=out, env_kwargs=arguments, progress=True, **options))
    print(
        f"{out}: {len(episodes.actions):,} steps in {len(episodes):,} episodes, "
        f"mean return {episodes.mean_return:.1f}",
        flush=True,
    )
