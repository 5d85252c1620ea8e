from dataclasses import replace

import numpy as np
import pytest

from maskedrl import envs
from maskedrl.data import Episodes
from maskedrl.errors import UserError


def test_sizes_follow_the_arguments(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    spaces = envs.spaces("HalfCheetah-v5", {"exclude_current_positions_from_observation": False})
    assert (spaces.obs_dim, spaces.act_dim, spaces.time_limit) == (18, 6, 1000)
    assert envs.spaces("Pendulum-v1").action_high.tolist() == [2]
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "message"),
    [
        ("Hoper-v5", None, "Did you mean.*Hopper"),
        ("Pendulum-v1", {"gravity": 1}, "gravity"),
        ("CartPole-v1", None, "action is Discrete"),
        ("FrozenLake-v1", None, "observation is Discrete"),
    ],
)
def test_unusable_environments(env_id, env_kwargs, message):
    with pytest.raises(UserError, match=message):
        envs.spaces(env_id, env_kwargs)


def test_data_must_match_the_environment(countdown):
    two, three = np.zeros((1, 2), np.float32), np.zeros((1, 3), np.float32)
    episodes = Episodes(two, two, None, np.array([1]), np.array([True]), source="d.h5")
    envs.spaces(countdown).check(episodes)
    for key in ("observations", "actions"):
        with pytest.raises(
            UserError, match=f"d.h5, key '{key}': has 3 values a step, but Countdown-v0 has 2"
        ):
            envs.spaces(countdown).check(replace(episodes, **{key: three}))
    with pytest.raises(UserError, match=r"\['left', 'taken'\]"):
        envs.spaces(countdown, {"nested": True}).check(episodes)


def test_normalized_score():
    assert envs.normalized_score("Hopper-v5", 3234.3) == pytest.approx(100)
    assert envs.normalized_score("HalfCheetah-v4", -280.178953) == 0
    assert envs.normalized_score("AntMaze_UMaze-v5", 1) is None
