"""Reading each task's data and checking it against its environment."""

import numpy as np
import torch

from maskedrl import data, envs
from maskedrl.errors import UserError
from maskedrl.training.core.config import Section, TaskConfig
from maskedrl.training.core.tensors import fingerprint


class TaskInfo(Section):
    """What a run keeps of a task's data, so that acting never opens it again."""

    name: str
    obs_dim: int
    act_dim: int
    observation_keys: tuple[str, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    data_return: float | None  # the data's mean return; None without rewards
    data_digest: str  # of the episodes' values, whatever file holds them


def open_task(task: TaskConfig) -> tuple[TaskInfo, data.Episodes]:
    episodes = data.load(task.data, time_limit=task.time_limit)
    low, high = episodes.action_low, episodes.action_high
    if task.env is not None:
        spaces = envs.spaces(task.env, task.env_kwargs)
        spaces.check(episodes)
        spaces.check_time_limit()
        if episodes.assumed_time_limit not in (None, spaces.time_limit):
            raise UserError(
                f"{episodes.source} has no key 'timeouts', and D4RL's time limit of "
                f"{episodes.assumed_time_limit} is not {task.env}'s {spaces.time_limit}. "
                "Set the task's time_limit to the one that the data was recorded with."
            )
        # Recorded actions may lie outside the action space.
        low, high = np.clip([low, high], spaces.action_low, spaces.action_high)
    info = TaskInfo(
        name=task.name,
        obs_dim=episodes.obs_dim,
        act_dim=episodes.act_dim,
        observation_keys=episodes.observation_keys,
        action_low=low.tolist(),
        action_high=high.tolist(),
        data_return=episodes.mean_return,
        data_digest=_digest(episodes),
    )
    return info, episodes


def _digest(episodes: data.Episodes) -> str:
    names = ("observations", "actions", "rewards", "lengths", "terminated", "final_observations")
    arrays = {name: getattr(episodes, name) for name in names}
    return fingerprint({name: torch.as_tensor(a) for name, a in arrays.items() if a is not None}).hex()
