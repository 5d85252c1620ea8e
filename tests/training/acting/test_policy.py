import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskedrl
from maskedrl.errors import UserError


@pytest.fixture(scope="module")
def policy(trained):
    return maskedrl.load_policy(trained, "../filed")


@given(
    batch=st.sampled_from([(), (1,), (2,), (17,)]),
    scale=st.sampled_from([0, 1, 1e6]),
    seed=st.integers(0, 99),
)
def test_actions_are_in_bounds_and_follow_the_seed(policy, batch, scale, seed):
    observation = scale * np.random.default_rng(seed).normal(size=(*batch, 5))
    policy.reset(seed)
    action = policy.act(observation)
    assert (action.shape, action.dtype) == ((*batch, 2), np.float32)
    assert (np.abs(action) <= 1).all()
    policy.reset(seed)
    assert np.array_equal(action, policy.act(observation.tolist(), reward=np.ones(batch)))


def test_policies_of_one_run_do_not_disturb_each_other(trained):
    def play(policy, between):
        policy.reset(seed=3)
        return [(policy.act(np.ones(3)).tobytes(), between())[0] for _ in range(3)]

    swing, twin, climb = (maskedrl.load_policy(trained, task) for task in ("swing", "swing", "climb"))
    alone = play(swing, lambda: None)
    assert len(set(alone)) == 3
    assert play(swing, lambda: (twin.reset(0), twin.act(np.ones(3)), climb.act(np.ones(2)))) == alone


@pytest.mark.parametrize(
    ("observation", "reward", "message"),
    [
        (np.zeros(4), 0, r"shape \(5,\) or \(B, 5\)"),
        (np.zeros((2, 2, 5)), 0, "shape"),
        (np.zeros((0, 5)), 0, "shape"),
        (np.full(5, np.nan), 0, "NaN"),
        (np.zeros((2, 5)), np.zeros(3), "reward must"),
        ({"position": np.zeros(5)}, 0, "a flat array"),
        ((np.zeros(5), {}), 0, r"\(observation, info\): pass the first"),
        ([[0] * 5, [0]], 0, "not an array of numbers"),
    ],
)
def test_bad_input(policy, observation, reward, message):
    with pytest.raises(UserError, match=message):
        policy.act(observation, reward)


def test_dict_observations_and_the_environments_bounds(tiny, write_data, tmp_path):
    parts = {"observations/b": np.random.default_rng(0).normal(size=(120, 2)), "observations/a": np.ones(120)}
    config = tiny(episodes=0)
    config["tasks"][0]["data"] = write_data(actions=np.linspace(5, 9, 120))
    config["tasks"][2]["data"] = write_data(observations=None, **parts)
    maskedrl.train(config, tmp_path)
    assert maskedrl.load_policy(tmp_path, "swing").act(np.zeros(3)) == 2
    from_dict = maskedrl.load_policy(tmp_path, 2).act({"b": [2.0, 3.0], "a": [1.0]})
    assert from_dict == maskedrl.load_policy(tmp_path, 2).act([1.0, 2.0, 3.0])
