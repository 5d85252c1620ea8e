"""Ant-dir: run along a direction that the observation does not show."""

import math
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.utils import EzPickle

# Radians, from the task files of Prompt-DT and CoD: the tasks of VQ-CD's two sequences.
GOALS = {
    4: 4.005662,
    10: 5.428937,
    15: 3.754286,
    18: 1.870666,
    19: 3.528065,
    25: 0.347092,
    26: 4.511561,
    34: 4.252223,
    42: 4.516203,
    49: 0.183199,
}

ORIENTATION, JOINTS = slice(1, 5), slice(5, 13)
VELOCITY, SPIN, JOINT_VELOCITIES = slice(13, 15), slice(16, 18), slice(19, 27)
# (leg, hip or ankle). The ankles of legs 2 and 3 bend about mirrored axes.
JOINT_SIGNS = np.array([[1, 1], [1, -1], [1, -1], [1, 1]])


class AntDir(AntEnv):
    """Ant-v5 without contact forces in the observation, paid for its velocity along the goal.

    reward = velocity . (cos goal, sin goal) + 1 - 0.5 |action|^2 - contact cost

    Give `task`, a key of GOALS, or `goal` in radians. Other arguments are Ant-v5's.
    """

    def __init__(self, task: int | None = None, goal: float | None = None, **kwargs: Any) -> None:
        if (task is None) == (goal is None):
            raise ValueError(f"give either task (one of {list(GOALS)}) or goal (in radians)")
        self.goal = goal if goal is not None else GOALS.get(task or 0, math.nan)
        if not math.isfinite(self.goal):
            raise ValueError(f"task must be one of {list(GOALS)}; for any other direction give a finite goal")
        super().__init__(include_cfrc_ext_in_observation=False, **kwargs)
        EzPickle.__init__(self, task, goal, **kwargs)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.float64, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        speed = info["x_velocity"] * math.cos(self.goal) + info["y_velocity"] * math.sin(self.goal)
        reward, terms = self._get_rew(speed, action)
        return observation, reward, terminated, truncated, info | terms


def steer(policy: Callable[[np.ndarray], Any], goal: float) -> Callable[[np.ndarray], np.ndarray]:
    """Turn a policy that runs an Ant along x into one that runs along `goal`.

    The policy is shown a world turned by -goal. The Ant looks the same after a quarter turn, so its legs
    are also renumbered by the nearest whole number of those, which leaves it at most 45 degrees to turn.
    """
    quarters = round(goal / (math.pi / 2))
    body = quarters * math.pi / 2
    to_world, to_body = _rotation(-goal), _rotation(-body)
    before, after = _quaternion(-goal), _quaternion(body)

    def act(observation: np.ndarray) -> np.ndarray:
        seen = observation.copy()
        orientation = _product(_product(before, observation[ORIENTATION]), after)
        seen[ORIENTATION] = orientation * math.copysign(1, orientation[0])
        seen[VELOCITY] = to_world @ observation[VELOCITY]
        seen[SPIN] = to_body @ observation[SPIN]
        for part in (JOINTS, JOINT_VELOCITIES):
            seen[part] = _renumber(observation[part], -quarters)
        # The actuators are in the order of legs 4, 1, 2, 3.
        return np.roll(_renumber(np.roll(policy(seen), -2), quarters), 2)

    return act


def _renumber(joints: np.ndarray, shift: int) -> np.ndarray:
    """Give each leg's (hip, ankle) values to the leg `shift` places on."""
    return (np.roll(joints.reshape(4, 2) * JOINT_SIGNS, shift, axis=0) * JOINT_SIGNS).ravel()


def _rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def _quaternion(angle: float) -> np.ndarray:
    return np.array([math.cos(angle / 2), 0, 0, math.sin(angle / 2)])


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    product = np.empty(4)
    mujoco.mju_mulQuat(product, left, right)
    return product
