import itertools
import json
import shutil

import pytest

from maskedrl.errors import UserError
from maskedrl.report import compare
from maskedrl.report.notes import notes
from tests.report.made_up import played, write_run

KEPT, LOST = [[40.0, 40.0], [None, 60.0]], [[40.0, 10.0], [None, 60.0]]


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()
    return lambda scores=KEPT, **options: write_run(tmp_path / f"run{next(numbers)}", scores, **options)


def labels(*folders):
    return [group.label for suite in compare(folders) for group in suite.groups]


def test_seeds_are_pooled(run):
    first = run(LOST, seed=7, checkpoint_seconds=1)
    (suite,) = compare([first, run(seed=2), first / ".." / first.name])
    (group,) = suite.groups
    assert (group.label, group.seeds) == ("vqcd · masks", [2, 7])
    assert group.average_performance.values == (50, 35)
    assert group.forgetting.values == (0, 15)
    assert group.final["task0"].mean == 25
    assert group.in_unit("data").average_performance.values == (100, 70)
    costs = {key: cost and cost.mean for key, cost in group.costs.items()}
    assert list(costs.values()) == [2000, 4, 6, 2, 2**29, None, 12345]


def test_labels_say_what_is_unusual(run):
    base = {"alignment": "vq", "codes": 512}
    ablations = [base, base | {"codes": 64}, {"alignment": "ae", "codes": None}]
    ablations.append(base | {"names": ["task1", "task0"]})
    assert labels(*(run(**settings) for settings in ablations)) == [
        "vqcd · masks",
        "vqcd · masks · codes = 64",
        "vqcd · masks · alignment = ae",
        "vqcd · masks · order = task1 → task0",
    ]
    assert labels(run(lr=1), run(lr=2)) == ["vqcd · masks · lr = 1", "vqcd · masks · lr = 2"]
    assert labels(run(lr=1), run(method="bc", strategy="ewc", lr=2)) == ["vqcd · masks", "bc · ewc"]
    assert labels(run(capacity=None), run(capacity=5)) == [
        "vqcd · masks · capacity = not set",
        "vqcd · masks · capacity = 5",
    ]


def test_a_repeated_seed_is_no_spread(run):
    first, second = run(), run()
    assert labels(first, second) == [f"vqcd · masks · {first}", f"vqcd · masks · {second}"]


@pytest.mark.parametrize("change", [{"data_digest": "other"}, {"env": "Other-v0"}, {"env_kwargs": {"a": 1}}])
def test_other_data_or_environments_are_another_suite(run, change):
    assert len(compare([run(), run(seed=1, tasks={"task0": change})])) == 2


def test_units(run):
    assert compare(run(kinds=["success", "normalized"]))[0].units == [
        "success",
        "normalized",
        "data",
        "return",
    ]
    assert compare(run(), unit="data")[0].groups[0].average_performance.mean == 100
    with pytest.raises(UserError, match="Choose the unit from normalized, data, return"):
        compare(run(), unit="success")
    with pytest.raises(UserError, match="Did you mean 'normalized'"):
        compare(run(), unit="normalised")


@pytest.mark.parametrize("data_return", [None, 0.0, -20.0])
def test_returns_are_averaged_only_within_one_environment(run, data_return):
    scores, task = [[-40.0, -50.0], [None, -10.0]], {"data_return": data_return}
    (alike,) = compare(run(scores, kinds=[], tasks={"task0": task}))
    assert alike.units == ["return"]
    assert (alike.groups[0].average_performance.mean, alike.groups[0].forgetting.mean) == (-30, 5)
    (unlike,) = compare(run(scores, kinds=[], tasks={"task0": task | {"env": "Other-v0"}}))
    assert unlike.groups[0].average_performance is unlike.groups[0].forgetting is None
    assert "not averaged" in "".join(notes(unlike))


def test_a_last_task_without_an_env_still_causes_forgetting(run):
    (suite,) = compare(run([[40.0, 10.0], [None, None]], tasks={"task1": {"env": None}}))
    assert (suite.groups[0].average_performance.mean, suite.groups[0].forgetting.mean) == (10, 30)
    assert "no average: task1" in "".join(notes(suite))


def test_an_unfinished_run_stays_out_of_the_averages(run):
    unfinished = run([[40.0], [None]], seed=1)
    with (unfinished / "metrics.jsonl").open("a") as log:
        log.write('{"event": "lo')
    finished, partial = compare([run(), unfinished])[0].groups
    assert (finished.seeds, partial.label) == ([0], "vqcd · masks · 1 of 2 tasks")
    assert partial.average_performance is partial.forgetting is None
    assert partial.matrix[0][0].mean == 40


def test_forward_transfer(run):
    def alone(name, middle, last, at=500, **settings):
        return run([[last]], names=[name], curves={name: {at: middle}}, **settings)

    curves = {"task0": {500: 20.0}, "task1": {500: 120.0}}  # areas 0.3 and, clipped, 0.8
    references = [alone("task0", 10.0, 30.0), alone("task0", 50.0, 70.0, seed=1), alone("task1", -5.0, 40.0)]
    unfit = [alone("task0", 0.0, 0.0, **other) for other in ({"method": "bc"}, {"at": 250}, {"lr": 1})]
    sequence = run(curves=curves)
    retraining = {"event": "evaluation", "task": "task0", "phase": "retraining", "step": 100}
    with (sequence / "metrics.jsonl").open("a") as log:
        print(json.dumps(retraining | played(0.0, normalized=True)), file=log)
    (suite,) = compare(sequence, references + unfit)
    assert suite.runs[0].transfers == pytest.approx({"task0": -0.1 / 0.6, "task1": 0.6 / 0.8})
    assert suite.groups[0].forward_transfer.mean == pytest.approx((0.75 - 1 / 6) / 2)
    assert not list(notes(suite))

    assert "lacks some or all tasks" in "".join(notes(compare(sequence, references[:1])[0]))
    assert "AUC is 0.950" in "".join(notes(compare(sequence, alone("task0", 90.0, 100.0))[0]))
    for undefined in (run(), run(curves=curves, strategy="multitask")):
        assert compare(undefined, references)[0].groups[0].forward_transfer is None
    assert compare(sequence, references, unit="return")[0].groups[0].forward_transfer is None
    for wrong, why in [(run(), "2 tasks"), (run([[1.0]]), "eval_every"), (alone("x", 1, 1), "no run has")]:
        with pytest.raises(UserError, match=why):
            compare(sequence, wrong)


@pytest.mark.parametrize("name", ["run.json", "results.json", "metrics.jsonl"])
@pytest.mark.parametrize("content", ["[]", '{"format": 1, "stages": [{}], "event": "loss"}'])
def test_a_damaged_file_is_named(run, name, content):
    (path := run() / name).write_text(content)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        compare(path.parent)


def test_a_folder_that_is_not_a_run(run, tmp_path):
    folder = run()
    with pytest.raises(UserError, match="For the runs in it"):
        compare(tmp_path)
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="is not a run"):
        compare(folder)


def test_forgetting_over_unequal_episodes_is_noted(run):
    folder = run()
    assert not list(notes(*compare(folder)))
    results = json.loads((folder / "results.json").read_text())
    results["stages"][1]["scores"]["task0"]["returns"] *= 2
    (folder / "results.json").write_text(json.dumps(results))
    assert "number of episodes changed" in next(notes(*compare(folder)))


@pytest.mark.parametrize("damage", [{"env": ["Made-v0"]}, {"data_digest": None}, {"data_return": "high"}])
def test_a_task_of_the_wrong_types_is_damage(run, damage):
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        compare(run(tasks={"task0": damage}))
