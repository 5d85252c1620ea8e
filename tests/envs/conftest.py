import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces


class Countdown(gym.Env):
    """Lasts 2 + seed % 5 steps and pays the first action. It reuses its observation's buffer."""

    def __init__(self, nested=False):
        self.nested, self.state = nested, np.zeros(2)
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
        return self.observe(), action[0], self.state[0] == 0, False, {}


@pytest.fixture
def countdown():
    gym.register("Countdown-v0", Countdown, max_episode_steps=5)
    yield "Countdown-v0"
    del gym.registry["Countdown-v0"]
