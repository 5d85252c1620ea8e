"""Scores from roll-outs."""

from typing import TypedDict

import numpy as np
from tqdm.auto import tqdm

from maskedrl import envs
from maskedrl.training.config import Config
from maskedrl.training.method import Method
from maskedrl.training.policy import Policy
from maskedrl.training.seeds import derive_seed


class Score(TypedDict):
    mean_return: float
    std_return: float
    normalized_score: float | None  # D4RL's, where it has reference returns
    returns: list[float]
    lengths: list[int]


def evaluate(method: Method, config: Config, progress: bool = False) -> dict[str, Score]:
    """Play every learned task that has an environment. The seeds depend on the task, not on the stage."""
    scores = {}
    learned = config.tasks[: int(method.learned)] if config.episodes else ()
    for index, task in enumerate(tqdm(learned, "evaluate", leave=False, disable=None if progress else True)):
        if task.env is None:
            continue
        seed = derive_seed(config.seed, task.name, "evaluation")
        played = envs.rollout(
            Policy(method, index), task.env, episodes=config.episodes, seed=seed, env_kwargs=task.env_kwargs
        )
        scores[task.name] = Score(
            mean_return=played.mean_return,
            std_return=float(np.std(played.returns)),
            normalized_score=envs.normalized_score(task.env, played.mean_return),
            returns=played.returns.tolist(),
            lengths=played.lengths.tolist(),
        )
    return scores
