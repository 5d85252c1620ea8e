import numpy as np
import pytest

from maskedrl.errors import UserError
from maskedrl.training.core.config import TaskConfig
from maskedrl.training.core.tasks import open_task


def test_unmarked_episodes_are_not_cut_at_another_environments_limit(write_data):
    def lengths(terminals, **options):
        data = write_data(steps=1200, timeouts=None, terminals=terminals)
        return set(open_task(TaskConfig(name="a", data=data, env="Pendulum-v1", **options))[1].lengths)

    with pytest.raises(UserError, match=r"Pendulum-v1's 200\. Set the task's time_limit"):
        lengths(np.zeros(1200))
    assert lengths(np.zeros(1200), time_limit=200) == {200}
    assert lengths(np.zeros(1200), env_kwargs={"max_episode_steps": 1000}) == {1000, 200}
    assert lengths(np.arange(1200) % 300 == 299) == {300}


def test_an_environment_that_cannot_step_is_refused_before_training(write_data):
    with pytest.raises(UserError, match="Pendulum-v1 cannot take a step: TypeError"):
        open_task(TaskConfig(name="a", data=write_data(), env="Pendulum-v1", env_kwargs={"g": "9.8"}))
