"""What every pair of a learner and a strategy promises, at toy size."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import maskedrl
from maskedrl.errors import UserError
from maskedrl.ops.graphs import WARM_UP_CALLS
from maskedrl.training import METHODS, STRATEGIES, Run, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.keeper import Keeper
from maskedrl.training.loop.trainer import Trainer
from tests.runs import actions, contents, outcome
from tests.training.loop.test_graphs import watch

LEARNERS = {
    "bc": {"hidden": 12},
    "vqcd": {"base": 8, "mults": [1], "horizon": 2, "sampling_steps": 2, "ema_every": 2, "hidden": 8}
    | {"alignment": "padding", "padded_states": 5, "inverse_ratio": 0.25},
    "p2dt": {"width": 8, "hidden": 12, "context": 2, "max_timestep": 8, "dropout": 0.1, "warmup": 2}
    | {"general_blocks": 0, "expert_blocks": 1, "prompt_length": 2},
}
BRIEF = {
    "ewc": {"fisher_batches": 2},
    "rehearsal": {"rehearsal_every": 2, "rehearsal_fraction": 0.1},
    "packnet": {"retrain_ratio": 0.75},
}
ISOLATING = ["masks", "packnet", "dense-assemble", "separate"]


def toy(method, strategy, tasks, **changes):
    run = {"method": method, "strategy": strategy, "steps": 4, "batch_size": 4, "episodes": 1}
    return run | LEARNERS[method] | BRIEF.get(strategy, {}) | {"tasks": tasks} | changes


def build(given):
    config = load_config(given)
    tasks, datasets = zip(*map(open_task, config.tasks), strict=True)
    method = METHODS[config.method](config, tasks)
    method.foresee(dict(enumerate(datasets)))
    return method, datasets


def learn(method, datasets, *tasks):
    for task in tasks:
        for phase in method.train().phases(task, datasets[task], method.config.steps):
            Trainer(phase, seed=0).run()
    return method


@pytest.fixture(params=[(m, s) for m in LEARNERS for s in STRATEGIES], ids="-".join)
def pair(request, tiny):
    return toy(*request.param, [dict(task) for task in tiny()["tasks"][:2]])


def test_a_run_resumes_to_the_bit_and_scores_as_its_policies_do(pair, tmp_path, monkeypatch):
    config, out, crashes, save = pair | {"eval_every": 2}, tmp_path / "run", {}, Keeper.save

    def copy_after(keeper, task, checkpoint):
        save(keeper, task, checkpoint)
        crashes[task, len(checkpoint.phases), "trainer/step" in checkpoint.tensors] = shutil.copytree(
            out, tmp_path / str(len(list(tmp_path.iterdir())))
        )

    state = torch.get_rng_state()
    with monkeypatch.context() as patch:
        patch.setattr(Keeper, "save", copy_after)
        results = maskedrl.train(config, out)
    assert torch.equal(state, torch.get_rng_state())
    assert Run.open(out).evaluate() == results["stages"][-1]["scores"]
    assert results["parameters"] == Run.open(out).model().count_weights()
    expected = outcome(out)
    assert any(line["event"] == "evaluation" for line in expected["metrics"])

    # Within every phase of the network, and at the end of the stage before the last.
    within = [crash for (_, _, running), crash in crashes.items() if running]
    for crash in [*within, [crash for key, crash in crashes.items() if key[0] == 0][-1]]:
        maskedrl.train(config, crash)
        assert outcome(crash) == expected


def test_an_appended_task_needs_no_earlier_data(pair, tmp_path):
    config, out, first = pair | {"episodes": 0, "capacity": 2}, tmp_path / "run", pair["tasks"][0]
    first["data"] = shutil.copy(first["data"], tmp_path / "first.npz")
    maskedrl.train(config | {"tasks": [first]}, out)
    Path(first["data"]).unlink()
    before, files = actions(out, 0), contents(out)
    if pair["strategy"] == "multitask":
        with pytest.raises(UserError, match="cannot be given more tasks: it learns all its tasks at once"):
            maskedrl.train(config, out)
        assert contents(out) == files
        return
    maskedrl.train(config, out)
    assert (actions(out, 0) == before) == (pair["strategy"] in ISOLATING)
    assert np.isfinite(np.frombuffer(actions(out, 1), np.float32)).all()


def test_updates_neither_sync_nor_change_from_call_to_call(pair):
    method, datasets = build(pair | {"steps": 1})
    task = int(pair["strategy"] != "multitask")
    for phase in learn(method, datasets, *range(task)).phases(task, datasets[task], 1):
        trainer, calls = Trainer(phase, seed=0), {}
        for step in range(2 * (WARM_UP_CALLS + 2)):
            trainer.step = step
            if step < 2 * WARM_UP_CALLS:
                trainer.update()
                continue
            seen = watch(trainer.update)
            assert seen.faults == []
            assert calls.setdefault(phase.loss_at(step), seen.calls) == seen.calls


def test_ranks_are_allowed_only_where_a_task_learns_the_same_without_the_others(pair):
    def second(*tasks):
        method, datasets = build(pair)
        policy = maskedrl.training.Policy(learn(method, datasets, *tasks), 1)
        return policy.act(np.zeros((3, 2))).tobytes()

    independent = METHODS[pair["method"]].dependence(load_config(pair)) is None
    assert independent == (pair["strategy"] in ("masks", "dense-assemble", "separate"))
    if independent:
        assert second(1) == second(0, 1)
