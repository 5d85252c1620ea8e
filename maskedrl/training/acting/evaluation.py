"""Scores from roll-outs."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from tqdm.auto import tqdm

from maskedrl import envs
from maskedrl.envs.rollouts import Watch
from maskedrl.training.acting.policy import Policy
from maskedrl.training.acting.video import Camera
from maskedrl.training.core.config import Config
from maskedrl.training.core.method import Method
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.storage.results import Score


def evaluate(
    method: Method,
    config: Config,
    progress: bool = False,
    tasks: Sequence[int] | None = None,
    camera: Camera | None = None,
) -> dict[str, Score]:
    """Play those of `tasks` (default: the learned ones) that have an environment."""
    tasks = range(len(config.tasks))[: int(method.learned)] if tasks is None else tasks
    playable = [task for task in tasks if config.episodes and config.tasks[task].env]
    scores = {}
    for task in tqdm(playable, "evaluate", leave=False, disable=None if progress else True):
        with camera(task) if camera else nullcontext() as watch:
            scores[config.tasks[task].name] = play(method, config, task, watch)
    return scores


def play(method: Method, config: Config, task: int, watch: Watch | None = None) -> Score:
    """The seeds depend on the task, not on the stage."""
    settings = config.tasks[task]
    assert settings.env is not None
    played = envs.rollout(
        Policy(method, task),
        settings.env,
        episodes=config.episodes,
        seed=derive_seed(config.seed, settings.name, "evaluation"),
        env_kwargs=settings.env_kwargs,
        watch=watch,
    )
    return Score(
        mean_return=played.mean_return,
        std_return=float(np.std(played.returns)),
        normalized_score=envs.normalized_score(settings.env, played.mean_return),
        success=played.success,
        returns=played.returns.tolist(),
        lengths=played.lengths.tolist(),
    )
