import sys

import minari
import numpy as np
import pytest
import torch

from maskedrl import data, envs
from maskedrl.errors import UserError


def constant(_):
    return [1, 2]


def test_minari_opens_and_replays_the_dataset(tmp_path, monkeypatch):
    out = envs.collect("hopper-medium", out=tmp_path / "hopper-v0", steps=900, seed=3)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, episodes = minari.load_dataset("hopper-v0"), data.load(out)
    assert dataset.total_steps == len(episodes.actions) == 900
    env = dataset.recover_environment()
    metadata = dataset.storage.get_episode_metadata(range(len(dataset)))
    for theirs, ours, about in zip(dataset, episodes, metadata, strict=True):
        assert theirs.terminations[-1] or theirs.truncations[-1]
        first, _ = env.reset(seed=about["seed"])
        observations, rewards, *_ = zip(*map(env.step, ours.actions), strict=True)
        np.testing.assert_array_equal(theirs.observations, [first, *observations])
        np.testing.assert_array_equal(ours.rewards, np.float32(rewards))


@pytest.mark.parametrize("nested", [False, True])
def test_steps_are_recorded_in_order(tmp_path, countdown, nested):
    out = envs.collect(constant, countdown, out=tmp_path / "a b.c", steps=60, env_kwargs={"nested": nested})
    episodes = data.load(out)
    envs.spaces(countdown, {"nested": nested}).check(episodes)
    assert len(minari.MinariDataset(out / "data")) == len(episodes)
    assert {e.terminated for e in episodes} == {True, False}
    for episode in episodes:
        assert episode.observations[:, 1].tolist() == list(range(len(episode)))
        assert episode.terminated == (episode.final_observation[0] == 0)
    assert (episodes.actions == [1, 2]).all()


def test_the_episode_cut_short_does_not_lower_the_mean_return(tmp_path, countdown):
    out = envs.collect(constant, countdown, out=tmp_path, steps=7, env_kwargs={"max_episode_steps": 2})
    assert data.load(out).lengths.tolist() == [2, 2, 2, 1]
    assert data.load(out).mean_return == 2


def test_noise_is_seeded_and_clipped(tmp_path, countdown):
    first, again, other = (
        data.load(
            envs.collect(lambda _: [9, 2], countdown, out=tmp_path / name, steps=150, noise=0.5, seed=seed)
        ).actions
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert first[:, 1].std() == pytest.approx(0.5, rel=0.2)
    assert first[:, 0].min() < first[:, 0].max() == 2


def test_policies_take_equal_shares_of_whole_episodes(tmp_path, countdown, actor_file):
    policies = [actor_file(), envs.Source(constant, noise=0), lambda _: [-1, 2]]
    episodes = data.load(envs.collect(policies, countdown, out=tmp_path / "out", steps=90, noise=0.01))
    played = [set(episode.actions[:, 0].round()) for episode in episodes]
    assert list(dict.fromkeys(map(tuple, played))) == [(0,), (1,), (-1,)]
    assert np.unique(episodes.actions[:, 0].round(), return_counts=True)[1] == pytest.approx(30, abs=4)
    assert (episodes.actions[:, 0] == 1).sum() >= 26  # a Source keeps its own noise
    assert not (episodes.actions[:, 0] == -1).any()


def test_only_successful_episodes_are_kept(tmp_path, countdown, monkeypatch):
    out = envs.collect(constant, countdown, out=tmp_path / "a", successes=7, env_kwargs={"report": "success"})
    assert data.load(out).lengths.tolist() == [5] * 7
    monkeypatch.setattr("maskedrl.envs.collection.MOST_FAILURES", 2)
    with pytest.raises(UserError, match="failed 2 times in a row"):
        envs.collect(constant, countdown, out=tmp_path / "b", successes=50, env_kwargs={"report": "success"})


def test_a_policy_is_imported_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "own_policy.py").write_text("def act(observation):\n    return 1.5\n")
    monkeypatch.chdir(tmp_path)
    out = envs.collect("own_policy:act", "Pendulum-v1", out="new/data", steps=5)
    del sys.modules["own_policy"]
    assert data.load(out).actions.tolist() == [[1.5]] * 5


@pytest.mark.parametrize("during", [False, True])
def test_nothing_is_overwritten(tmp_path, countdown, during):
    def intrude(_=None):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "mine").write_text("kept")
        return [0, 0]

    if not during:
        intrude()
    with pytest.raises(UserError, match="Choose a new folder"):
        envs.collect(intrude, countdown, out=tmp_path / "out", steps=3)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "out"]


def test_an_interruption_leaves_nothing(tmp_path, countdown):
    calls = []

    def interrupted(observation):
        calls.append(observation)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return [0, 0]

    with pytest.raises(KeyboardInterrupt):
        envs.collect(interrupted, countdown, out=tmp_path / "out", steps=50)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("policy", "env_id", "options", "message"),
    [
        ("hopper", None, {}, "hopper-medium"),
        ("no_such_module:act", "Pendulum-v1", {}, "Cannot import"),
        ("math:pi", "Pendulum-v1", {}, "not a function"),
        ("hopper-medium", "Pendulum-v1", {}, "11 observations of Hopper-v5"),
        ("hopper-medium", None, {"steps": 0}, "steps"),
        ("hopper-medium", None, {"noise": float("nan")}, "noise"),
        ("hopper-medium", None, {"sample": True}, "can be sampled"),
        ("hopper-medium", None, {"steer": True}, "AntDir"),
        ("hopper-medium", None, {"successes": 1}, "does not report success"),
        ("hopper-medium", None, {"successes": 1, "steps": 1}, "not both"),
        ("scripted", "Pendulum-v1", {}, "MetaWorld"),
        ("absent.npz", "Pendulum-v1", {}, "not shipped"),
        ([], "Pendulum-v1", {}, "at least one policy"),
        (constant, None, {}, "Name the environment"),
        (constant, "Pendulum-v1", {}, r"shape \(2,\)"),
        (lambda _: None, "Pendulum-v1", {}, "returned None"),
        (lambda _: torch.zeros(1, requires_grad=True), "Pendulum-v1", {}, "detach"),
        (constant, "CartPole-v1", {}, "Discrete"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, policy, env_id, options, message):
    with pytest.raises(UserError, match=message):
        envs.collect(policy, env_id, out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
