"""Each strategy does its own job."""

import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn.ownership import count_masked
from maskedrl.nn.stores import stores
from maskedrl.training import METHODS, STRATEGIES, BCConfig, Policy, Run, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.trainer import Trainer
from maskedrl.training.strategies.ewc import Consolidation, estimate_fisher
from tests.runs import actions, contents
from tests.training.strategies.test_strategies import LEARNERS, build, learn, toy
from tests.training.test_settings import ROOT

STATES = np.random.default_rng(0).normal(size=(400, 3))
TARGETS = [np.tanh(STATES[:, :1] * STATES[:, 1:2]), np.cos(2 * STATES[:, 2:])]


@pytest.fixture(scope="module")
def rivals(write_data):
    """Two tasks that ask for different actions in the same states."""
    files = [write_data(steps=400, observations=STATES, actions=target) for target in TARGETS]
    return [{"name": name, "data": data} for name, data in zip("ab", files, strict=True)]


@pytest.fixture
def three(tiny):
    return [{"name": task["name"], "data": task["data"]} for task in tiny()["tasks"]]


@pytest.fixture
def l2(monkeypatch):
    """The example's name, importable and not yet imported."""
    monkeypatch.chdir(ROOT / "examples")
    yield "l2_strategy:L2"
    STRATEGIES.pop("l2_strategy:L2", None)
    sys.modules.pop("l2_strategy", None)


def errors(strategy, tasks, **changes):
    config = toy("bc", strategy, tasks, steps=200, hidden=32, batch_size=64, lr=0.01, **changes)
    method = learn(*build(config), 0, 1)
    return [np.abs(Policy(method, task).act(STATES) - TARGETS[task]).mean() for task in range(2)]


@pytest.fixture(scope="module")
def forgotten(rivals):
    first, second = errors("finetune", rivals)
    assert first > 3 * second
    return first


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        ("ewc", {}),
        ("rehearsal", {"rehearsal_every": 4}),
        ("multitask", {}),
        ("packnet", {}),
        ("separate", {}),
    ],
)
def test_it_keeps_what_finetuning_forgets(rivals, forgotten, strategy, changes):
    first, second = errors(strategy, rivals, **changes)
    assert first < forgotten / 2
    assert second < 0.15


def test_a_shared_diffuser_is_told_its_task(tiny, write_data):
    # The tasks walk in opposite directions through the same states.
    walks = [np.resize(direction * np.linspace(-1, 1, 4), 120) for direction in (1, -1)]
    tasks = [
        {"name": name, "data": write_data(length=4, observations=walk, rewards=None)}
        for name, walk in zip("ab", walks, strict=True)
    ]
    method = learn(*build(toy("vqcd", "multitask", tasks, steps=60, base=16, batch_size=32, lr=0.01)), 0)
    plans = [method.actor(task).sampler(torch.zeros(16, 1), torch.Generator()) for task in range(2)]
    assert plans[0][..., 1].mean() > 0.5 > -0.5 > plans[1][..., 1].mean()


def drawn(method, phase, steps):
    """The task of each of the phase's first batches."""
    tasks, loss = [], method.loss
    method.loss = lambda task, *rest: tasks.append(task) or loss(task, *rest)
    trainer = Trainer(phase, seed=0)
    for _ in range(steps):
        trainer.advance()
    return tasks


def test_rehearsal_takes_every_14th_batch_from_a_hundredth_of_each_earlier_task(rivals):
    tasks = [*rivals, rivals[0] | {"name": "c"}]
    method, datasets = build({"method": "bc", "strategy": "rehearsal", "steps": 1, "tasks": tasks})
    phase = next(learn(method, datasets, 0, 1).phases(2, datasets[2], 50))
    assert drawn(method, phase, 42) == [*[2] * 13, 0, *[2] * 13, 1, *[2] * 13, 0]
    kept = method.own[0].states.inverse(method.strategy.memory(0).windows["states"][:, 0])
    assert len(kept) == 4
    assert (torch.cdist(kept.double(), torch.tensor(STATES)).amin(1) < 1e-4).all()


def test_multitask_spends_all_tasks_updates_in_its_first_stage(three, tmp_path):
    three[1]["steps"] = 8
    first, *later = maskedrl.train(toy("vqcd", "multitask", three), tmp_path)["stages"]
    assert {name: phase["steps"] for name, phase in first["phases"].items()} == {
        "inverse dynamics": 1,
        "inverse dynamics (climb)": 2,
        "inverse dynamics (../filed)": 1,
        "diffuser": 16,
    }
    assert [stage["phases"] for stage in later] == [{}, {}]
    method, datasets = build(toy("bc", "multitask", three))
    assert drawn(method, next(method.phases(0, datasets[0], 4)), 5) == [0, 1, 2, 0, 1]


def test_packnet_trains_what_is_free_and_leaves_equal_shares(three):
    method, datasets = build(toy("bc", "packnet", three))
    store, shares = stores(method.core)[0], []
    for task in range(3):
        for phase in method.phases(task, datasets[task], 4):
            shares.append((phase.name, round(3 * store.mask(task).float().mean().item())))
            Trainer(phase, seed=0).run()
    assert shares == [("cloning", 3), ("retraining", 1), ("cloning", 2), ("retraining", 1), ("cloning", 1)]
    assert torch.equal(store.dense(2), maskedrl.assemble(method.core)[0]["0.weight"])


@pytest.mark.parametrize("method", LEARNERS)
def test_packnet_learns_appended_tasks_as_if_it_had_begun_with_them(three, tmp_path, method):
    config, whole, grown = toy(method, "packnet", three, capacity=3), tmp_path / "whole", tmp_path / "grown"
    maskedrl.train(config, whole)
    for count in (1, 3):
        maskedrl.train(config | {"tasks": three[:count]}, grown)
    assert [actions(grown, task) for task in range(3)] == [actions(whole, task) for task in range(3)]


@pytest.mark.parametrize("strategy", ["masks", "packnet"])
@pytest.mark.parametrize("threshold", [1e-12, 0.1, 100.0])
def test_a_threshold_releases_the_weights_below_it(three, tmp_path, strategy, threshold):
    config = toy("bc", strategy, three[:2], release_threshold=threshold, retrain_ratio=0)
    untouched = learn(*build(config | {"release_threshold": 1e-30}), 0)
    released = learn(*build(config), 0)
    before, after = (stores(method.core)[0].dense(0) for method in (untouched, released))
    assert torch.equal(after, before * (before.abs() >= threshold))
    # Even a task that is left with no weights of its own resumes, retrains and acts.
    for count in (2, 3):
        maskedrl.train(config | {"retrain_ratio": 0.5, "tasks": three[:count]}, tmp_path)
    assert np.isfinite(maskedrl.load_policy(tmp_path, 2).act(np.ones(5))).all()


@pytest.mark.parametrize("method", LEARNERS)
def test_dense_assemble_learns_what_masks_do(three, method):
    packed = learn(*build(toy(method, "masks", three)), 0, 1)
    dense, datasets = build(toy(method, "dense-assemble", three))
    for phase in learn(dense, datasets, 0).phases(1, datasets[1], 4):
        trained = sum(parameter.numel() for parameter in phase.parameters)
        Trainer(phase, seed=0).run()
    assert trained > count_masked(dense.core)
    assert dense.state_dict().keys() == packed.state_dict().keys()
    untrained = build(toy(method, "masks", three))[0]
    ours, theirs, start = (
        torch.cat([w.flatten() for w in maskedrl.assemble(each.core)[0].values()])
        for each in (dense, packed, untrained)
    )
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()
    np.testing.assert_allclose(*(Policy(each, 1).act(STATES[:8, :2]) for each in (dense, packed)), atol=1e-4)


@pytest.mark.parametrize("method", LEARNERS)
def test_the_baselines_have_the_weights_of_masks(three, method):
    def model(strategy):
        config = load_config({"method": method, "strategy": strategy, "tasks": three})
        return METHODS[method](config, [open_task(task)[0] for task in config.tasks])

    masks, separate = model("masks"), model("separate")
    assert separate.count_weights() == pytest.approx(masks.count_weights(), rel=0.02)
    assert model("finetune").count_weights() == pytest.approx(masks.count_weights(), rel=0.03)
    packed = [store for store in stores(separate.core) if store.slot.layout]
    assert all(torch.equal(store.mask(1), store.owned()) for store in packed)


def test_fisher_information_is_the_mean_squared_gradient_of_valid_outputs():
    layer, generator = torch.nn.Linear(3, 2), torch.Generator().manual_seed(0)
    x = torch.randn(4, 5, 3, generator=generator) * torch.tensor([1.0, 3, 0])
    valid = torch.arange(5) < torch.tensor([[5], [1], [3], [2]])
    x[~valid] = 100
    fisher = estimate_fisher(layer, [layer.weight, layer.bias], lambda _: (layer(x), valid), 1500, 0)
    expected = torch.cat([x[valid].square().mean(0).repeat(2), torch.ones(2)]) / 2
    torch.testing.assert_close(fisher, expected, rtol=0.12, atol=0)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), tasks=st.integers(1, 5), strength=st.floats(0.1, 100))
def test_the_folded_penalty_pulls_as_the_sum_of_every_tasks_would(seed, tasks, strength):
    generator = torch.Generator().manual_seed(seed)
    fishers, anchors = torch.randn(2, tasks, 10, generator=generator)
    fishers, parameters = fishers.relu(), [torch.zeros(2, 3), torch.zeros(4)]
    consolidation = Consolidation(parameters)
    for fisher, anchor in zip(fishers, anchors, strict=True):
        torch.nn.utils.vector_to_parameters(anchor, parameters)
        consolidation.add(parameters, fisher)
    terms = consolidation.penalty(parameters, strength).values()
    pull = torch.cat([(importance * (2 - anchor)).flatten() for importance, anchor in terms])
    torch.testing.assert_close(pull, strength * (fishers * (2 - anchors)).sum(0), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "EWC"}, "unknown strategy 'EWC'. Did you mean 'ewc'"),
        ({"strategy": "masks", "penalty": 1}, "penalty: this is a setting of strategy = 'ewc' only"),
        ({"strategy": "separate", "release_threshold": 0.1}, "'masks' or 'packnet' only"),
        ({"strategy": "packnet", "release_threshold": 0.1, "release_fraction": 0.5}, "not both"),
        ({"strategy": "masks", "retrain_ratio": 0.1}, "no effect without"),
        ({"strategy": "packnet", "capacity": 2}, "leaves none for '../filed'"),
        ({"strategy": "rehearsal", "rehearsal_every": 1}, "rehearsal_every"),
        ({"strategy": "json:JSONDecoder"}, "not a subclass"),
        ({"strategy": "maskedrl:Missing"}, "Cannot import the strategy"),
    ],
    ids=str,
)
def test_a_meaningless_combination_is_refused_before_any_work(three, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        maskedrl.train({"method": "bc", "tasks": three} | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_shared_network_has_nothing_to_release(three, tmp_path):
    maskedrl.train(toy("bc", "finetune", three), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="all tasks share the network"):
        Run.open(tmp_path).release(0, fraction=0.5)
    assert contents(tmp_path) == before


def test_the_example_keeps_what_finetuning_forgets(rivals, forgotten, l2):
    assert errors(l2, rivals)[0] < forgotten / 2


@pytest.mark.parametrize("method", LEARNERS)
def test_a_run_imports_its_strategy_only_if_the_user_asks(three, tmp_path, monkeypatch, l2, method):
    for count in (1, 2):
        maskedrl.train(toy(method, l2, three[:count], pull=2.0), tmp_path)
    expected = actions(tmp_path, 1)
    del STRATEGIES[l2], sys.modules["l2_strategy"]
    for attempt in (lambda: Run.open(tmp_path), lambda: load_config(tmp_path / "config.json")):
        with pytest.raises(UserError, match="may not import code"):
            attempt()
    assert "l2_strategy" not in sys.modules
    monkeypatch.setenv("MASKEDRL_IMPORTS", "other,l2_strategy")
    assert actions(tmp_path, 1) == expected


def test_an_edited_config_imports_nothing(three, tmp_path, l2):
    maskedrl.train(toy("bc", "finetune", three), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"strategy": l2}))
    with pytest.raises(UserError, match="may not import code"):
        Run.open(tmp_path)
    assert "l2_strategy" not in sys.modules


@pytest.mark.parametrize(("first", "second"), [("ewc", "finetune"), ("finetune", "ewc")])
def test_a_run_cannot_change_its_strategy(three, tmp_path, first, second):
    maskedrl.train(toy("bc", first, three), tmp_path)
    with pytest.raises(UserError, match="strategy was"):
        maskedrl.train(toy("bc", second, three), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(load_config(toy("bc", second, three)).model_dump_json())
    with pytest.raises(UserError, match="strategy was"):
        Run.open(tmp_path)


def test_the_manual_has_every_strategy_and_setting_and_the_example():
    manual = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ("strategies.md", "configuration.md")
    )
    keys = [
        *BCConfig.model_fields,
        *(key for each in STRATEGIES.values() for key in each.Settings.model_fields),
    ]
    assert not [key for key in (*keys, *(f'"{name}"' for name in STRATEGIES)) if f"`{key}`" not in manual]
    assert (ROOT / "examples" / "l2_strategy.py").read_text("utf-8") in manual
