import numpy as np
import pytest

import maskedrl
from maskedrl.training import VQCDConfig

TINY = {"steps": 10, "episodes": 2, "base": 16, "mults": [1, 2], "horizon": 4, "hidden": 16, "codes": 16}
TINY |= {"batch_size": 16, "mlp_batch_size": 16, "sampling_steps": 3}


@pytest.fixture(scope="session")
def write_data(tmp_path_factory):
    """Writes random episodes in D4RL's layout. A keyword replaces an array, or with None removes it."""

    def write(obs_dim=3, act_dim=1, steps=120, length=30, seed=0, **arrays):
        random = np.random.default_rng(seed)
        arrays = {
            "observations": random.normal(size=(steps, obs_dim)),
            "actions": random.uniform(-1, 1, (steps, act_dim)),
            "rewards": random.random(steps),
            "timeouts": np.arange(steps) % length == length - 1,
            **arrays,
        }
        path = tmp_path_factory.mktemp("data") / "episodes.npz"
        np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
        return str(path)

    return write


@pytest.fixture(scope="session")
def tiny(write_data):
    """Makes the settings of a very short run: three tasks of differing sizes, the last with no env."""
    short = {"max_episode_steps": 6}
    tasks = [
        {"name": "swing", "data": write_data(3, 1), "env": "Pendulum-v1", "env_kwargs": short},
        {"name": "climb", "data": write_data(2, 1), "env": "MountainCarContinuous-v0", "env_kwargs": short},
        {"name": "../filed", "data": write_data(5, 2)},
    ]

    def make(**changes):
        unused = VQCDConfig.model_construct(**changes).unused()
        sizes = {key: value for key, value in TINY.items() if key not in unused}
        return {**sizes, "tasks": [dict(task) for task in tasks], **changes}

    return make


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run, to be read only."""
    out = tmp_path_factory.mktemp("run")
    maskedrl.train(tiny(), out)
    return out
