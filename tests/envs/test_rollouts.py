import numpy as np
import pytest

from maskedrl import envs
from maskedrl.errors import UserError


class Recording:
    def __init__(self, act):
        self.function = act

    def reset(self, seed=None):
        self.seed, self.observations, self.rewards = seed, [], []

    def act(self, observations, reward=0.0):
        self.observations.append(observations)
        self.rewards.append(reward)
        return self.function(observations)


@pytest.mark.parametrize("nested", [False, True])
def test_episodes_run_side_by_side_in_a_constant_batch(countdown, nested):
    policy = Recording(lambda observations: observations)
    result = envs.rollout(policy, countdown, episodes=5, seed=10, env_kwargs={"nested": nested})
    assert policy.seed == 10
    assert result.lengths.tolist() == [2, 3, 4, 5, 5]
    assert result.returns.tolist() == [3, 5, 7, 9, 10]  # the steps left, clipped to 2
    assert np.stack(policy.observations).shape == (5, 5, 2)
    assert np.stack(policy.observations)[:, 0].tolist() == [[2, 0], [1, 1], [0, 2], [0, 2], [0, 2]]
    assert np.stack(policy.rewards)[:, 0].tolist() == [0, 2, 1, 0, 0]


@pytest.mark.parametrize("key", ["success", "is_success"])
def test_success_counts_at_any_step(countdown, key):
    policy = Recording(lambda observations: observations)
    result = envs.rollout(policy, countdown, episodes=5, env_kwargs={"report": key})
    assert result.successes.tolist() == [False, False, False, True, True]
    assert result.success == 0.4
    assert envs.rollout(policy, countdown, episodes=5).success is None


def test_an_episode_depends_on_its_seed_alone():
    policy = Recording(lambda observations: observations[:, 2:])
    together = envs.rollout(policy, "Pendulum-v1", episodes=3, seed=4).returns
    assert envs.rollout(policy, "Pendulum-v1", episodes=1, seed=6).returns[0] == together[2] != together[1]


@pytest.mark.parametrize(
    ("output", "message"),
    [(np.zeros(2), r"shape \(2,\)"), (np.full((3, 2), np.nan), "NaN"), ("left", "array of numbers")],
)
def test_bad_actions_are_refused(countdown, output, message):
    with pytest.raises(UserError, match=message):
        envs.rollout(Recording(lambda _: output), countdown, episodes=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"seed": -1}, "seed"),
        ({"env_kwargs": {"max_episode_steps": -1}}, "limit"),
    ],
)
def test_bad_options_are_refused(countdown, options, message):
    with pytest.raises(UserError, match=message):
        envs.rollout(Recording(None), countdown, **options)


@pytest.mark.parametrize(
    ("name", "least"), [("hopper-medium", 1200), ("walker2d-medium", 1000), ("halfcheetah-medium", 2000)]
)
def test_built_in_policies_move_forward(name, least):
    policy = envs.BUILTIN_POLICIES[name]
    result = envs.rollout(Recording(policy), policy.env_id, episodes=4)
    assert result.mean_return > least
    assert result.mean_return > 1.5 * result.lengths.mean()  # standing still earns 1 a step
