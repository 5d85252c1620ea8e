import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import maskedrl
from maskedrl.errors import UserError
from maskedrl.training import METHODS, Run
from maskedrl.training.acting import evaluation
from tests.runs import actions


def weights(run):
    return load_file(run / "weights.safetensors")


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_later_tasks_leave_earlier_ones_bit_identical(tiny, tmp_path, monkeypatch):
    played, seen, rollout = [], [], evaluation.envs.rollout
    monkeypatch.setattr(evaluation.envs, "rollout", lambda *a, **k: played.append(a[1]) or rollout(*a, **k))

    def record(results):
        assert json.loads((tmp_path / "results.json").read_text()) == results
        seen.append([actions(tmp_path, stage["task"]) for stage in results["stages"]])

    first, second, third = (s["scores"] for s in maskedrl.train(tiny(), tmp_path, on_stage=record)["stages"])
    assert seen[0] == seen[2][:1]
    assert seen[1] == seen[2][:2]
    assert first["swing"] == second["swing"]
    assert second == third
    assert list(third) == ["swing", "climb"]
    assert len(played) == 5
    assert Run.open(tmp_path).evaluate() == third


def test_a_run_depends_on_its_seed_alone(tiny, trained, tmp_path):
    torch.manual_seed(99)
    state = torch.get_rng_state()
    with torch.no_grad():
        maskedrl.train(trained / "config.json", tmp_path / "again")
    maskedrl.train(tiny(episodes=0), tmp_path / "unplayed")
    maskedrl.train(tiny(seed=1), tmp_path / "other")
    assert same_weights(weights(trained), weights(tmp_path / "again"))
    assert same_weights(weights(trained), weights(tmp_path / "unplayed"))
    assert actions(trained, "swing") != actions(tmp_path / "other", "swing")
    assert torch.equal(state, torch.get_rng_state())


def test_a_task_does_not_depend_on_how_earlier_ones_were_trained(tiny, trained, write_data, tmp_path):
    config = tiny()
    config["tasks"][0] |= {"data": write_data(seed=1), "steps": 3}
    assert maskedrl.train(config, tmp_path)["stages"][0]["phases"]["diffuser"]["steps"] == 3
    assert actions(tmp_path, "swing") != actions(trained, "swing")
    assert actions(tmp_path, "climb") == actions(trained, "climb")


def test_all_tasks_are_checked_before_anything_is_written(tiny, write_data, tmp_path):
    config = tiny()
    config["tasks"][0]["data"] = write_data(obs_dim=4)
    config["tasks"][1]["env"] = "Nowhere-v0"
    config["tasks"][2]["data"] = write_data(length=1)
    config["tasks"].append({"name": "lost", "data": tmp_path / "lost.npz"})
    with pytest.raises(UserError, match=r"Pendulum-v1 has 3.*\n.*Nowhere.*\n.*one step.*\n.*does not exist"):
        maskedrl.train(config, tmp_path / "run")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "cuda:99"}, "not available"),
        ({"alignment": "none"}, "one size"),
        ({"horizon": 3}, "horizon"),
    ],
)
def test_impossible_settings_write_nothing(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        maskedrl.train(tiny(**changes), tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_training_from_a_file_needs_no_simulator(tiny, tmp_path):
    script = (
        "import json, sys; sys.modules.update(gymnasium=None, mujoco=None, minari=None); import maskedrl;"
        "maskedrl.train(json.loads(sys.argv[1]), sys.argv[2]);"
        "print(maskedrl.load_policy(sys.argv[2]).act([0] * 5).shape)"
    )
    config = json.dumps(tiny(tasks=tiny()["tasks"][2:]))
    done = subprocess.run([sys.executable, "-c", script, config, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2,)\n", "")


@pytest.fixture
def mean_method():
    runpy.run_path(Path(__file__).parents[3] / "examples" / "mean_action.py")
    yield
    del METHODS["mean"]


def test_another_method_plugs_in(tiny, tmp_path, mean_method):
    tasks = tiny()["tasks"]
    maskedrl.train({"method": "mean", "steps": 150, "tasks": tasks}, tmp_path)
    expected = maskedrl.data.load(tasks[2]["data"]).actions.mean(0)
    assert maskedrl.load_policy(tmp_path, 2).act(np.zeros(5)) == pytest.approx(expected, abs=1e-3)


def test_divergence_stops_the_run_and_keeps_earlier_tasks(write_data, tmp_path, mean_method):
    huge = write_data(actions=np.full((120, 1), 1e30))
    tasks = [{"name": "fine", "data": write_data()}, {"name": "huge", "data": huge}]
    with pytest.raises(UserError, match="huge: mean: the loss is"):
        maskedrl.train({"method": "mean", "steps": 5, "tasks": tasks}, tmp_path)
    assert np.isfinite(maskedrl.load_policy(tmp_path, "fine").act(np.zeros(3))).all()
    with pytest.raises(UserError, match="has not learned 'huge'"):
        maskedrl.load_policy(tmp_path, "huge")
