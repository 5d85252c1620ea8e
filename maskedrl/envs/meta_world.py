"""Meta-World's tasks, with goals that follow the reset seed."""

import copy
import warnings
from functools import lru_cache
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from maskedrl.data.optional import require


class MetaWorld(gym.Env):
    """One task, such as "hammer-v3", with its goal in the observation and `info["success"]` at each step.

    Every reset draws the object's and the goal's positions afresh from the task's whole range, so
    evaluation meets goals that the data lacks. Meta-World's own MT1 ignores the reset seed, and simulates
    50 goals whenever it is made.

    An episode is cut off `after_success` steps after its first success, or with None, at the time limit.
    The margin lets a planner's windows reach across the moment of success.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(self, task: str, after_success: int | None = 8, render_mode: str | None = None) -> None:
        tasks = require("metaworld", "Meta-World", extra="metaworld").ALL_V3_ENVIRONMENTS
        if task not in tasks:
            raise ValueError(f"task must be one of {', '.join(tasks)}, not {task!r}")
        if after_success is not None and after_success < 0:
            raise ValueError(f"after_success must be 0 or more, not {after_success}")
        self.task, self.after_success, self.render_mode = task, after_success, render_mode
        self._since_success: int | None = None
        self._env = env = _compiling_once(tasks[task])(render_mode=render_mode)
        # Meta-World's public `set_task` can only fix one goal.
        env._set_task_called = env.seeded_rand_vec = True
        env._freeze_rand_vec = env._partially_observable = False
        del env.sawyer_observation_space  # cached with the goal hidden, and `step` clips to it
        self.action_space = env.action_space
        # Some tasks start outside the bounds that Meta-World declares.
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._env.np_random, self._since_success = self.np_random, None
        return self._env.reset()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        if self._since_success is not None:
            self._since_success += 1
        elif info["success"]:
            self._since_success = 0
        over = self.after_success is not None and self._since_success == self.after_success
        return observation, float(reward), terminated, truncated or over, info

    def expert(self, observation: np.ndarray) -> np.ndarray:
        """The action of Meta-World's scripted policy, which may lie outside the action space."""
        from metaworld.policies import ENV_POLICY_MAP

        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it says just that
            return ENV_POLICY_MAP[self.task]().get_action(observation)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


@lru_cache(maxsize=1)  # a model is large, and a roll-out makes all its copies of a task together
def _compiling_once(task: Any) -> Any:
    """A subclass whose instances copy the first one's MuJoCo model, as compiling it outlasts an episode."""
    compiled = None

    class Task(task):
        def _initialize_simulation(self) -> tuple[Any, Any]:
            nonlocal compiled
            if compiled is None:
                compiled, _ = super()._initialize_simulation()
            model = copy.copy(compiled)  # a reset moves the model's own bodies
            return model, mujoco.MjData(model)

    return Task
