import numpy as np
import pytest

from maskedrl.envs.actors import Actor
from maskedrl.errors import UserError


def test_the_formula(actor_file):
    changes = {"obs_mean": [1.0, 0], "obs_std": [2.0, 1], "obs_clip": 3, "n_layers": 2, "output": "tanh"}
    path = actor_file(**changes, w0=np.diag([1.0, -1]), w1=[[0.1, 0], [0.2, 5]], b1=[0, 0.1])
    np.testing.assert_allclose(Actor(path)(np.array([21.0, 2])), np.tanh([0.3, 0.7]))


@pytest.mark.parametrize(("changes", "std"), [({}, 0.1), ({"log_std_w": np.eye(2)}, 0.1 / np.e)])
def test_sampling_has_the_actors_spread(actor_file, changes, std):
    actor = Actor(actor_file(log_std=np.log([0.1, 0.1]), **changes), np.random.default_rng(0))
    assert np.std([actor(-np.ones(2)) for _ in range(500)]) == pytest.approx(std, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layers": 2}, "'w1' is missing"),
        ({"activation": "gelu"}, "'gelu' is missing or unknown"),
        ({"w0": np.ones((2, 3))}, "do not fit"),
        ({"n_layers": 0}, "do not fit"),
        ({"w0": np.array([{}])}, "cannot be read"),
    ],
)
def test_bad_files_are_refused(actor_file, changes, message):
    with pytest.raises(UserError, match=message):
        Actor(actor_file(**changes))


def test_bad_uses_are_refused(actor_file):
    with pytest.raises(UserError, match="'log_std' is missing"):
        Actor(actor_file(), np.random.default_rng(0))
    with pytest.raises(UserError, match="takes 2 observations"):
        Actor(actor_file())(np.zeros(3))
