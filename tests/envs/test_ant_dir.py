import math
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from maskedrl import envs
from maskedrl.envs.ant_dir import GOALS, steer
from maskedrl.errors import UserError

ANT_DIR = "maskedrl/AntDir-v0"


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_is_a_gymnasium_environment():
    env = envs.make(ANT_DIR, {"task": 10}).unwrapped
    check_env(env, skip_render_check=True)
    assert pickle.loads(pickle.dumps(env)).goal == GOALS[10]
    spaces = envs.spaces(ANT_DIR, {"goal": 0})
    assert (spaces.obs_dim, spaces.act_dim, spaces.time_limit) == (27, 8, 200)
    assert envs.normalized_score(ANT_DIR, 500) is None


def test_plain_gymnasium_makes_it():
    code = (
        f"import gymnasium; print(gymnasium.make('maskedrl.envs.registry:{ANT_DIR}', task=4).unwrapped.goal)"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == GOALS[4]


def test_the_reward_is_ants_with_the_velocity_projected():
    ours, stock = envs.make(ANT_DIR, {"goal": math.pi / 2}), gym.make("Ant-v5")
    ours.reset(seed=1), stock.reset(seed=1)
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 8)):
        observation, reward, *_ = ours.step(action)
        full, forward, _, _, info = stock.step(action)
        np.testing.assert_array_equal(observation, full[:27])
        assert reward == pytest.approx(forward - info["x_velocity"] + info["y_velocity"])


@pytest.mark.parametrize(
    "goal", [math.pi / 2, math.pi, 3 * math.pi / 2, *np.random.default_rng(0).uniform(-7, 7, 4)]
)
def test_a_steered_policy_earns_in_a_turned_world_what_it_earned_before(goal):
    weight = np.random.default_rng(1).normal(0, 0.1, (8, 27))
    offset = goal - round(goal / (math.pi / 2)) * math.pi / 2

    def play(policy, direction, yaw):
        env = envs.make(ANT_DIR, {"goal": direction, "reset_noise_scale": 0}).unwrapped
        env.init_qpos[3:7] = math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)
        env.init_qpos[8::2] = 0.8, -0.8, -0.8, 0.8  # ankles within their limits
        observation, rewards = env.reset(seed=0)[0], []
        for _ in range(12):
            observation, reward, *_ = env.step(policy(observation))
            rewards.append(reward)
        return rewards

    def forward(observation):
        return np.tanh(weight @ observation)

    np.testing.assert_allclose(play(steer(forward, goal), goal, 0), play(forward, 0, -offset), atol=5e-3)


@pytest.mark.parametrize(
    "arguments", [{}, {"task": 3}, {"task": 4, "goal": 1}, {"goal": math.inf}, {"goal": "up"}]
)
def test_it_needs_one_known_goal(arguments):
    with pytest.raises(UserError, match="Cannot make"):
        envs.make(ANT_DIR, arguments)
