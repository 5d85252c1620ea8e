import copy

import numpy as np
import pytest
import torch

import maskedrl
from maskedrl.errors import UserError
from maskedrl.training import METHODS, P2DTConfig, Policy, Run, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.trainer import Trainer
from tests.training.loop.test_graphs import assert_capturable
from tests.training.test_settings import ROOT

TINY = {"method": "p2dt", "steps": 8, "episodes": 1, "width": 16, "hidden": 16, "context": 3}
TINY |= {"general_blocks": 1, "expert_blocks": 1, "batch_size": 8, "warmup": 2}
OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 2, 3))


@pytest.fixture(scope="module")
def short(tiny):
    return lambda **changes: {**TINY, "tasks": tiny()["tasks"], **changes}


def build(given):
    config = load_config(given)
    tasks, datasets = zip(*map(open_task, config.tasks), strict=True)
    return METHODS[config.method](config, tasks), datasets


def learn(method, datasets, task):
    for phase in method.train().phases(task, datasets[task], method.config.steps):
        Trainer(phase, seed=0).run()
    return method


def play(policy, observations=OBSERVATIONS, reward=1.0):
    policy.reset()
    return np.stack([policy.act(observation, reward) for observation in observations])


def shared(method):
    return torch.cat([p.detach().flatten() for p in method.network.shared_parameters()])


@pytest.fixture(scope="module")
def swing(short):
    return learn(*build(short()), 0)


@pytest.mark.parametrize("method", ["p2dt", "dt"])
@pytest.mark.parametrize("preset", ["small", "paper"])
def test_naming_the_method_is_all_it_takes(tiny, tmp_path, method, preset):
    quick = {"batch_size": 2, "steps": 1, "episodes": 1, "tasks": tiny()["tasks"][:2]}
    state = torch.get_rng_state()
    results = maskedrl.train({"method": method, "preset": preset, **quick}, tmp_path)
    assert Run.open(tmp_path).evaluate() == results["stages"][-1]["scores"]
    assert torch.equal(state, torch.get_rng_state())
    prompts = [key for key in Run.open(tmp_path).model().state_dict() if "prompt" in key]
    assert bool(prompts) == (method == "p2dt")


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"strategy": "masks"}, True),
        ({"strategy": "masks", "method": "dt", "dropout": 0.1}, True),
        ({"shared_lr": 0}, True),
        ({"general_blocks": 0, "shared_experts": False}, True),
        ({}, False),
        ({"method": "dt"}, False),
    ],
    ids=str,
)
def test_which_settings_keep_an_earlier_task_to_the_bit(short, changes, kept):
    method, datasets = build(short(**changes))
    before = play(Policy(learn(method, datasets, 0), 0))
    learn(learn(method, datasets, 1), datasets, 2)
    assert (play(Policy(method, 0)).tobytes() == before.tobytes()) == kept


def test_a_task_added_later_learns_as_if_it_had_been_planned(short, tmp_path):
    given = short(episodes=0)
    maskedrl.train(given, tmp_path / "planned")
    for count in (1, 3):
        maskedrl.train(given | {"tasks": given["tasks"][:count]}, tmp_path / "grown")
    planned, grown = (Run.open(tmp_path / name).model().state_dict() for name in ("planned", "grown"))
    torch.testing.assert_close(grown, planned, rtol=0, atol=0)


def test_the_penalty_holds_the_weights_that_matter(short):
    drift = {}
    for penalty in (0, 1000):
        method, datasets = build(short(penalty=penalty, shared_lr=5e-3, steps=30))
        anchor = shared(learn(method, datasets, 0))
        importance = method.strategy.consolidation.importance.clone()
        assert torch.equal(method.strategy.consolidation.anchor, anchor)
        drift[penalty] = importance @ (shared(learn(method, datasets, 1)) - anchor).square()
    assert drift[1000] < drift[0] / 20


def test_each_group_has_its_own_rate_and_prompts_start_from_the_last(short):
    method, datasets = build(short(lr=0.1, block_lr=0.01, shared_lr=0.001, weight_decay=0, penalty=0))
    for task, blocks in enumerate([0.01, 0.001]):
        phase = next(method.phases(task, datasets[task], 5))
        before = copy.deepcopy(method.network.state_dict())
        Trainer(phase, seed=0).update()
        # Adam's first step moves a weight by the learning rate.
        moved = {key: (now - before[key]).abs().max() for key, now in method.network.state_dict().items()}
        assert moved["blocks.0.narrow.weight"] == pytest.approx(blocks, rel=0.01)
        assert moved[f"head.task{task}_weight"] == pytest.approx(0.1, rel=0.01)
        assert moved[f"blocks.1.prompt.task{task}_tokens"] == pytest.approx(0.1, rel=0.01)
        assert torch.equal(
            before[f"blocks.1.prompt.task{task}_tokens"], before["blocks.1.prompt.task0_tokens"]
        )
    assert [phase.schedule(step) for step in (0, 1)] == pytest.approx([0.5, 0.906], abs=0.005)


def test_estimating_fisher_information_changes_nothing_else(short):
    method, datasets = build(short(dropout=0.1))
    phases = method.phases(0, datasets[0], 1)
    next(phases)
    before, state = copy.deepcopy(method.state_dict()), torch.get_rng_state()
    assert list(phases) == []
    changed = {key for key, now in method.state_dict().items() if not torch.equal(now, before[key])}
    assert changed == {"strategy.consolidation.importance", "strategy.consolidation.anchor"}
    assert all(p.grad is None for p in method.parameters())
    assert all(module.training for module in method.modules())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("changes", [{"preset": "paper"}, {"strategy": "masks"}, {"method": "dt"}], ids=str)
def test_updates_and_acting_neither_sync_nor_change_from_call_to_call(short, changes):
    method, datasets = build(short(**changes))
    for phase in learn(method, datasets, 0).phases(1, datasets[1], 10):
        assert_capturable(Trainer(phase, seed=0).update, repeats=2)
    policy, inputs = Policy(method, 1), torch.zeros(4, 3)
    assert_capturable(lambda: policy.step(inputs), repeats=2)


@pytest.mark.parametrize("steps", [2, 40])
def test_acting_is_the_network_on_the_episode_so_far(swing, steps):
    random, units = np.random.default_rng(1), swing.units[0]
    observations = random.normal(size=(steps, 2, 3)).astype(np.float32) * 10
    rewards = random.uniform(0, 2, (steps, 2)).astype(np.float32)
    policy = Policy(swing, 0)
    actions = torch.tensor(np.stack([policy.act(*step) for step in zip(observations, rewards, strict=True)]))
    # The data's episodes have 30 steps and earn about 15, so the longer episode outlasts and outdoes them.
    remaining = (units.target - torch.tensor(rewards.cumsum(0) - rewards[0])).clamp(min=units.return_range[0])
    timesteps = torch.arange(steps).clamp(max=29)[:, None].expand(-1, 2)
    episode = remaining / units.return_scale, units.states(torch.tensor(observations)), units.actions(actions)
    for step in range(steps):
        window = [part[max(0, step - 2) : step + 1].transpose(0, 1) for part in (*episode, timesteps)]
        expected = units.clip(units.actions.inverse(swing.network(*window)[:, -1]))
        torch.testing.assert_close(actions[step], expected, rtol=0, atol=1e-4)


def test_reset_forgets_the_episode_and_frees_the_batch_size(swing):
    policy = Policy(swing, 0)
    both = play(policy)
    with pytest.raises(UserError, match=r"began with 2 .* not 1.*reset\(\)"):
        policy.act(OBSERVATIONS[0, 0])
    np.testing.assert_allclose(play(policy, OBSERVATIONS[:, 1]), both[:, 1], atol=1e-5)
    assert play(policy).tobytes() == both.tobytes()


def test_a_policy_follows_the_return_asked_of_it(short, write_data):
    # Each episode repeats one action, which is also its reward. Only the target tells the first one.
    actions = np.repeat(np.linspace(-1, 1, 40), 3)
    data = write_data(
        3, 1, length=3, actions=actions[:, None], rewards=actions, observations=np.ones((120, 3))
    )
    given = short(steps=150, batch_size=32, tasks=[{"name": "a", "data": data}], target_quantile=0.75)
    method = learn(*build(given), 0)
    for targets, action in (({}, 0.5), ({"a": -1.5}, -0.5), ({"a": 0}, 0)):
        method.config = load_config(given, target_returns=targets)
        assert Policy(method, 0).act(np.ones(3)) == pytest.approx(action, abs=0.15)


def test_data_without_rewards_trains_and_acts_unconditioned(short, write_data):
    tasks = [{"name": "a", "data": write_data(rewards=None, length=1)}]
    policy = Policy(learn(*build(short(tasks=tasks)), 0), 0)
    assert np.isfinite(play(policy)).all()
    assert play(policy, reward=50.0).tobytes() == play(policy, reward=-50.0).tobytes()
    with pytest.raises(UserError, match="no rewards"):
        build(short(tasks=tasks, target_returns={"a": 1}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "packnet", "shared_experts": False}, "already splits"),
        ({"method": "dt", "prompt_length": 5}, "prompt_length"),
        ({"expert_blocks": 0}, "prompts belong to expert blocks"),
        ({"strategy": "masks", "shared_experts": False}, "already splits"),
        ({"target_returns": {"swim": 1}}, "names 'swim', and the tasks are swing"),
        ({"target_returns": {"swing": float("nan")}}, "finite"),
        ({"strategy": "masks", "shared_lr": 0}, 'shared_lr has no effect with strategy = "masks"'),
        ({"method": "dt", "strategy": "multitask", "shared_lr": 0.1}, "shared_lr has no effect"),
        ({"general_blocks": 0, "shared_experts": False, "shared_lr": 0.1}, "shared_lr has no effect"),
        ({"heads": 3}, "divisible"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_anything_is_written(short, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        maskedrl.train(short(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_manual_lists_every_setting():
    manual = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("p2dt.md", "configuration.md"))
    assert not [key for key in P2DTConfig.model_fields if f"`{key}`" not in manual]
