import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn.stores import stores
from maskedrl.training import Run
from maskedrl.training.storage import folder
from tests.runs import TRANSFORMER, actions, contents, outcome


@pytest.fixture(params=["vqcd", "masks"])
def masked(request, tiny):
    masks = TRANSFORMER | {"method": "p2dt", "strategy": "masks", "tasks": tiny()["tasks"]}
    return tiny(steps=3, mults=[1]) if request.param == "vqcd" else masks


def first(config, count):
    return config | {"tasks": config["tasks"][:count]}


def shares(run):
    """Each task's share of the largest masked weight, and whether any position has two owners."""
    packed = [store for store in stores(Run.open(run).model()) if store.slot.layout]
    store = max(packed, key=lambda store: int(store.owned().sum()))
    masks = torch.stack([store.mask(task) for task in store.tasks]).flatten(1)
    return pytest.approx(masks.float().mean(1).tolist(), abs=0.01), bool(masks.sum(0).max() > 1)


@pytest.mark.parametrize(
    ("capacity", "expected"), [(4, ([0.25] * 3, False)), (None, ([0.5] * 3, True))], ids=["reserved", "full"]
)
def test_an_appended_task_is_learned_alone(masked, tmp_path, capacity, expected):
    config, out, notes = masked | {"capacity": capacity}, tmp_path / "run", []
    for task in config["tasks"][:2]:
        task["data"] = shutil.copy(task["data"], tmp_path / f"{task['name']}.npz")
    earlier = maskedrl.train(first(config, 2), out)["stages"]
    before = [actions(out, task) for task in range(2)]
    for task in config["tasks"][:2]:
        Path(task["data"]).unlink()

    stages = maskedrl.train(config, out, on_note=notes.append)["stages"]
    assert "adding ../filed" in notes[0]
    assert stages[:2] == earlier
    assert stages[2]["scores"] == earlier[1]["scores"]
    assert [actions(out, task) for task in range(2)] == before
    assert actions(out, "../filed")
    assert shares(out) == expected


def test_released_weights_go_to_the_next_task(masked, tmp_path):
    maskedrl.train(first(masked, 2), tmp_path)
    kept, changed = actions(tmp_path, "climb"), actions(tmp_path, "swing")
    scored = Run.open(tmp_path).results()
    assert Run.open(tmp_path).release("swing", fraction=0.5).total > 0
    assert Run.open(tmp_path).results() == scored  # fewer weights beside the old scores would mislead
    released = actions(tmp_path, "swing")
    maskedrl.train(masked, tmp_path)
    assert shares(tmp_path) == ([0.25, 0.5, 0.25], False)
    assert actions(tmp_path, "climb") == kept
    assert actions(tmp_path, "swing") == released != changed


@pytest.mark.parametrize("method", ["p2dt", "dt"])
def test_a_crash_while_appending(tiny, tmp_path, monkeypatch, method):
    config, out, crashes = (
        TRANSFORMER | {"method": method, "tasks": tiny()["tasks"][:2]},
        tmp_path / "run",
        [],
    )
    maskedrl.train(first(config, 1), out)
    before = actions(out, "swing")
    config["target_returns"] = {"climb": 3.0}
    with monkeypatch.context() as patch:
        patch.setattr(
            folder, "_sync", lambda *_: crashes.append(shutil.copytree(out, f"{out}{len(crashes)}"))
        )
        maskedrl.train(config, out)
    for crash in map(Path, crashes[1:7:2]):
        assert actions(crash, "swing") == before
        with pytest.raises(UserError, match="unfinished tasks"):
            Run.open(crash).release("swing", 0.5)
        maskedrl.train(config, crash)
        assert outcome(crash) == outcome(out)
        assert actions(crash, "climb") == actions(out, "climb")


def test_a_task_that_does_not_fit_changes_nothing(tiny, tmp_path):
    config = tiny(steps=1, mults=[1], alignment="none")
    maskedrl.train(first(config, 1), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="one size"):
        maskedrl.train(config, tmp_path)
    assert contents(tmp_path) == before


def test_edits_for_acting_outlive_an_append_and_do_not_reach_training(tiny, tmp_path):
    config, path = tiny(steps=1, mults=[1]), tmp_path / "config.json"
    maskedrl.train(first(config, 1), tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"guidance": 3.0}))
    with pytest.raises(UserError, match="guidance was"):
        maskedrl.train(path, tmp_path)
    maskedrl.train(first(config, 2), tmp_path)
    opened = Run.open(tmp_path).config
    assert (opened.guidance, len(opened.tasks)) == (3.0, 2)


def test_a_run_outlives_a_learned_tasks_environment(tiny, tmp_path, monkeypatch):
    config = tiny(steps=1, mults=[1])
    maskedrl.train(first(config, 1), tmp_path)
    before = contents(tmp_path)
    monkeypatch.delitem(gym.registry, "Pendulum-v1")
    with pytest.raises(UserError, match=r"'swing': Cannot make .* episodes = 0"):
        maskedrl.train(config, tmp_path)
    assert contents(tmp_path) == before
    stages = maskedrl.train(config | {"episodes": 0}, tmp_path)["stages"]
    assert [list(stage["scores"]) for stage in stages] == [["swing"], [], []]
