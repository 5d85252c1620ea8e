import json
import shutil
import sys

import numpy as np
import pytest
import torch

import maskedrl
from maskedrl.errors import UserError
from maskedrl.training import METHODS, Run
from tests.runs import TRANSFORMER, contents


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_folder(trained):
    files = ["config.json", "metrics.jsonl", "results.json", "run.json", "weights.safetensors"]
    assert sorted(path.name for path in trained.glob("[!.]*")) == files
    assert len({path.stat().st_mode for path in trained.iterdir()}) == 1
    config = json.loads((trained / "config.json").read_text())
    assert (config["method"], config["steps"], config["discount"]) == ("vqcd", 10, 0.999)


def test_nothing_is_overwritten(tiny, copy, tmp_path):
    before = contents(copy)
    for out in (tmp_path, copy / "run.json"):
        with pytest.raises(UserError, match="never overwritten"):
            maskedrl.train(tiny(), out)
    with pytest.raises(UserError, match="Cannot write"):
        maskedrl.train(tiny(), copy / "run.json" / "below")
    assert contents(copy) == before


def test_a_failed_save_leaves_the_last_one_whole(copy, monkeypatch):
    def fill_the_disk(model, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    run, before = Run.open(copy), contents(copy)
    monkeypatch.setattr(METHODS["vqcd"], "save", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        run.release("swing", 0.5)
    assert contents(copy) == before


def test_a_moved_run_acts_without_its_data(trained, copy):
    tasks = [task | {"data": "gone.npz"} for task in json.loads((copy / "config.json").read_text())["tasks"]]
    edit(copy / "config.json", tasks=tasks, device="cuda:7")
    (copy / "results.json").unlink()
    moved, original = (maskedrl.load_policy(run, "../filed").act(np.ones(5)) for run in (copy, trained))
    assert np.array_equal(moved, original)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "run.json").unlink(), "is not a run"),
        (lambda run: (run / "run.json").write_text("{"), "damaged"),
        (lambda run: edit(run / "run.json", format=2), "has format 2"),
        (lambda run: edit(run / "config.json", tasks=[{"name": "x", "data": "x"}]), "different tasks"),
        (lambda run: edit(run / "config.json", hidden=24), "hidden was 16 and is 24"),
        (lambda run: edit(run / "config.json", target="noise"), "Only settings for acting"),
        (lambda run: (run / "weights.safetensors").unlink(), "first task has not finished"),
        (lambda run: (run / "weights.safetensors").write_bytes(b"cut"), "weights.safetensors"),
    ],
)
def test_damaged_runs_are_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(UserError, match=message):
        maskedrl.load_policy(copy, "swing")


@pytest.mark.parametrize(
    ("task", "message"),
    [("swign", "Did you mean 'swing'"), (3, "no task 3"), (-1, "no task"), (None, "Name one")],
)
def test_unknown_tasks(trained, task, message):
    with pytest.raises(UserError, match=message):
        maskedrl.load_policy(trained, task)


def test_evaluation_options(trained):
    run, before = Run.open(trained), contents(trained)
    assert len(run.evaluate(episodes=3)["swing"]["returns"]) == 3
    assert run.evaluate(seed=4) != run.evaluate()
    with pytest.raises(UserError, match="nothing to play"):
        run.evaluate(episodes=0)
    assert contents(trained) == before


def test_assembled_weights_are_the_sum_of_the_tasks(trained):
    denoiser = Run.open(trained).model().denoiser
    weights, owners = maskedrl.assemble(denoiser)
    exported = [maskedrl.export(denoiser, task).state_dict() for task in range(3)]
    shared = [name for name in owners if set(owners[name].unique().tolist()) >= {0, 1, 2}]
    assert shared
    for name in shared:
        assert torch.equal(weights[name], sum(state[name] for state in exported))


def test_odd_paths_are_names_or_are_refused(tiny, write_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tiny(steps=1, mults=[1], tasks=[{"name": "a", "data": shutil.copy(write_data(), "~old.npz")}])
    maskedrl.train(config, "~old run")
    assert Run.open("~old run").folder.resolve().parent == tmp_path.resolve()
    long = "x" * 5000
    for attempt in (
        lambda: Run.open(long),
        lambda: maskedrl.train(config, long),
        lambda: maskedrl.train(config | {"tasks": [{"name": "a", "data": long}]}, "new"),
    ):
        with pytest.raises(UserError, match="Cannot reach"):
            attempt()


def test_a_transformer_takes_edits_for_acting_alone(tiny, tmp_path):
    maskedrl.train(TRANSFORMER | {"method": "p2dt", "tasks": tiny()["tasks"][2:]}, tmp_path)
    before = maskedrl.load_policy(tmp_path).act(np.ones(5))
    edit(tmp_path / "config.json", target_returns={"../filed": -5}, context=1)
    assert not np.array_equal(maskedrl.load_policy(tmp_path).act(np.ones(5)), before)
    edit(tmp_path / "config.json", heads=2)
    with pytest.raises(UserError, match="heads was 1 and is 2"):
        maskedrl.load_policy(tmp_path)


def test_a_run_imports_its_environment_only_if_the_user_asks(tiny, tmp_path, monkeypatch):
    (tmp_path / "own_envs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    out, task = tmp_path / "run", tiny()["tasks"][0] | {"env": "own_envs:Pendulum-v1"}
    (stage,) = maskedrl.train({"method": "bc", "steps": 1, "episodes": 1, "tasks": [task]}, out)["stages"]
    assert Run.open(out).evaluate() == stage["scores"]

    del sys.modules["own_envs"]
    for attempt in (Run.open(out).evaluate, lambda: maskedrl.train(out / "config.json", tmp_path / "again")):
        with pytest.raises(UserError, match="put 'own_envs' in the environment variable MASKEDRL_IMPORTS"):
            attempt()
    assert maskedrl.load_policy(out).act(np.zeros(3)).shape == (1,)
    assert "own_envs" not in sys.modules

    monkeypatch.setenv("MASKEDRL_IMPORTS", "own_envs")
    assert Run.open(out).evaluate() == stage["scores"]
    del sys.modules["own_envs"]


@pytest.mark.parametrize("name", ["config.json", "results.json", "run.json"])
def test_a_file_out_of_reach_is_not_taken_for_a_missing_one(tiny, tmp_path, name):
    config, folder = tiny(steps=1, mults=[1]), tmp_path / "run"
    maskedrl.train(config, folder)
    (folder / name).unlink()
    (folder / name).symlink_to(name)  # a loop, since permissions would not stop root
    with pytest.raises(UserError, match=f"Cannot reach .*{name}"):
        Run.open(folder).results()
