from importlib.util import find_spec

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from maskedrl import data, envs
from maskedrl.errors import UserError

META_WORLD = "maskedrl/MetaWorld-v0"
needs_extra = pytest.mark.skipif(not find_spec("metaworld"), reason="run by `make test-metaworld`")
CW10 = (
    "hammer", "push-wall", "faucet-close", "push-back", "stick-pull",
    "handle-press-side", "push", "shelf-place", "window-close", "peg-unplug-side",
)  # fmt: skip


class Batched:
    def __init__(self, function):
        self.function = function

    def reset(self, seed=None):
        pass

    def act(self, observations, reward=0.0):
        return np.stack([self.function(observation) for observation in observations])


@pytest.mark.skipif(bool(find_spec("metaworld")), reason="the extra is installed")
def test_the_missing_extra_is_named():
    with pytest.raises(UserError, match=r"maskedrl\[metaworld\]"):
        envs.make(META_WORLD, {"task": "push-v3"})


@needs_extra
@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_is_a_gymnasium_environment():
    check_env(envs.make(META_WORLD, {"task": "push-v3"}).unwrapped, skip_render_check=True)
    with pytest.raises(UserError, match="hammer-v3"):
        envs.make(META_WORLD, {"task": "hammer"})


@needs_extra
@pytest.mark.parametrize("task", CW10)
def test_an_episode_depends_on_its_seed_alone(task):
    def play(env, seed):
        return np.stack([env.reset(seed=seed)[0], *(env.step(np.ones(4))[0] for _ in range(3))])

    used, fresh = (envs.make(META_WORLD, {"task": f"{task}-v3"}) for _ in range(2))
    other, seen = play(used, 1), play(used, 2)
    np.testing.assert_array_equal(seen, play(fresh, 2))
    assert not np.allclose(seen[0], other[0])
    assert seen[:, 36:].any(axis=1).all()  # the goal is shown
    np.testing.assert_array_equal(seen[0, 18:36], seen[0, :18])  # no frame is left from the episode before


@needs_extra
def test_the_expert_succeeds_and_the_episode_ends_soon_after():
    task = {"task": "handle-press-side-v3"}
    expert = Batched(envs.make(META_WORLD, task).unwrapped.expert)
    at_once, later, never = (
        envs.rollout(expert, META_WORLD, episodes=2, env_kwargs={**task, "after_success": after})
        for after in (0, 8, None)
    )
    assert at_once.success == later.success == never.success == 1
    assert (later.lengths == at_once.lengths + 8).all()
    assert (never.lengths == 200).all()
    assert envs.rollout(Batched(lambda _: np.zeros(4)), META_WORLD, episodes=1, env_kwargs=task).success == 0


@needs_extra
def test_demonstrations_are_collected(tmp_path):
    out = envs.collect("scripted", META_WORLD, out=tmp_path, successes=3, env_kwargs={"task": "push-v3"})
    episodes = data.load(out)
    assert len({tuple(episode.observations[0, 36:]) for episode in episodes}) == len(episodes) == 3
    assert episodes.lengths.max() < 200
    assert np.abs(episodes.actions).max() == 1
