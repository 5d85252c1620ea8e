import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces


class Countdown(gym.Env):
    """Lasts 2 + seed % 5 steps and pays the first action. It reuses its observation's buffer.

    Given a key to `report` under, it succeeds whenever exactly four steps are left after a step.
    """

    def __init__(self, nested=False, report=None):
        self.nested, self.report, self.state = nested, report, np.zeros(2)
        one = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        flat = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict([("taken", one), ("left", one)]) if nested else flat
        self.action_space = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))

    def observe(self):
        return {"taken": self.state[1:], "left": self.state[:1]} if self.nested else self.state

    def reset(self, *, seed=None, options=None):
        self.state[:] = 2 + seed % 5, 0
        return self.observe(), {}

    def step(self, action):
        assert self.state[0] > 0
        assert self.action_space.contains(action)
        self.state += -1, 1
        info = {self.report: float(self.state[0] == 4)} if self.report else {}
        return self.observe(), action[0], self.state[0] == 0, False, info


@pytest.fixture
def countdown():
    gym.register("Countdown-v0", Countdown, max_episode_steps=5)
    yield "Countdown-v0"
    del gym.registry["Countdown-v0"]


@pytest.fixture
def actor_file(tmp_path):
    """Writes a linear actor for Countdown that always gives zeros, with any arrays replaced."""

    def write(**changes):
        arrays = {"obs_mean": np.zeros(2), "obs_std": np.ones(2), "obs_clip": np.inf, "n_layers": 1}
        arrays |= {"w0": np.zeros((2, 2)), "b0": np.zeros(2), "activation": "relu", "output": "clip"}
        np.savez(tmp_path / "actor.npz", **arrays | changes)
        return tmp_path / "actor.npz"

    return write
