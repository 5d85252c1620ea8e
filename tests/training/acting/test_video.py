import gymnasium as gym
import numpy as np
import pytest

import maskedrl
from maskedrl.errors import UserError
from maskedrl.training import Run
from tests.runs import TRANSFORMER

ffmpeg = pytest.importorskip("imageio_ffmpeg")


class Clock(gym.Env):
    """Its picture brightens with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None, blind=False):
        self.render_mode, self.blind = render_mode, blind

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(3, np.float32), float(action[0]), False, False, {}

    def render(self):
        return None if self.blind else np.full((16, 32, 3), 40 * self.time, np.uint8)


@pytest.fixture
def run(write_data, tmp_path):
    def train(**env_kwargs):
        task = {"name": "../a/b: c", "data": write_data(), "env": "Clock-v0", "env_kwargs": env_kwargs}
        maskedrl.train(TRANSFORMER | {"method": "dt", "tasks": [task]}, tmp_path / "run")
        return Run.open(tmp_path / "run")

    gym.register("Clock-v0", Clock, max_episode_steps=6)
    yield train
    del gym.registry["Clock-v0"]


def test_a_film_of_the_first_episode(run, tmp_path):
    opened = run()
    assert opened.evaluate(video=tmp_path / "films") == opened.evaluate()
    (path,) = (tmp_path / "films").iterdir()
    assert path.name == "0-_a_b_c.mp4"
    facts, *frames = ffmpeg.read_frames(str(path))
    assert (facts["size"], facts["fps"]) == ((32, 16), 30)
    assert [np.frombuffer(frame, np.uint8).mean() for frame in frames] == pytest.approx([0, 80, 160], abs=3)
    with pytest.raises(UserError, match="never overwritten"):
        opened.evaluate(video=tmp_path / "films")


def test_an_environment_that_cannot_render(run, tmp_path):
    with pytest.raises(UserError, match="Cannot render Clock-v0"):
        run(blind=True).evaluate(video=tmp_path / "films")
