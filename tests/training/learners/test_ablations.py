import re

import numpy as np
import pytest
import torch

import maskedrl
from maskedrl.errors import UserError
from maskedrl.training import METHODS, Policy, Run, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.trainer import Trainer
from tests.runs import TRANSFORMER, actions, contents, outcome
from tests.training.loop.test_graphs import assert_capturable
from tests.training.loop.test_keeper import stop

BOTH = {"diffuse": "states-and-actions"}
VARIANTS = [
    {"alignment": "ae"},
    {"alignment": "vae"},
    {"alignment": "padding"},
    {"denoiser": "mlp"},
    BOTH,
    {"alignment": "padding", "denoiser": "mlp", **BOTH},
]


def named(changes):
    return ",".join(f"{key}={value}" for key, value in changes.items())


@pytest.mark.parametrize("changes", [*VARIANTS, {"alignment": "none", **BOTH}], ids=named)
def test_a_variant_learns_to_steer_by_state_and_return(tiny, write_data, tmp_path, changes):
    # Paid episodes step towards the origin and the others away from it. One column is constant.
    paid, start = np.resize([1.0, -1.0], 400), np.random.default_rng(0).choice([-1, 1], 400)
    start = start * np.random.default_rng(1).uniform(2, 3, 400)
    move = np.repeat(-np.sign(start) * paid, 3)
    position = np.repeat(start, 3) + move * np.resize([0, 0.5, 1], 1200)
    observations = np.stack([position, np.full(1200, 7.0)], 1)
    data = write_data(
        steps=1200, length=3, observations=observations, actions=10 + move, rewards=np.repeat(paid, 3)
    )
    config = tiny(steps=300, mults=[1], horizon=2, batch_size=32, diffusion_steps=20, **changes)
    if "diffuse" not in changes:
        config["inverse_noise"] = 0  # the preset's is larger than a step here
    maskedrl.train(config | {"tasks": [{"name": "walk", "data": data}]}, tmp_path)

    side = np.resize([-1.0, 1.0], 32)
    states = np.stack([side * np.linspace(2.2, 2.8, 32), np.full(32, 7.0)], 1)
    assert np.abs(maskedrl.load_policy(tmp_path).act(states)[:, 0] - (10 - side)).mean() < 0.3


@pytest.mark.parametrize("changes", VARIANTS, ids=named)
def test_a_variant_resumes_grows_and_forgets_nothing(tiny, tmp_path, changes):
    config = tiny(steps=4, mults=[1], capacity=2, tasks=tiny()["tasks"][1:], **changes)
    whole, stopped, grown, seen = tmp_path / "whole", tmp_path / "stopped", tmp_path / "grown", []
    maskedrl.train(config, whole, on_stage=lambda _: seen.append(actions(whole, "climb")))
    assert seen[0] == seen[1]
    assert maskedrl.load_policy(whole, "../filed").act(np.ones((4, 5))).shape == (4, 2)

    for after in (2, 4):
        stop(config, stopped, after)
    maskedrl.train(stopped / "config.json", stopped)
    assert outcome(stopped) == outcome(whole)

    for count in (1, 2):
        maskedrl.train(config | {"tasks": config["tasks"][:count]}, grown)
    assert actions(grown, "climb") == seen[0]


@pytest.mark.parametrize("changes", VARIANTS, ids=named)
def test_a_variant_can_be_captured_as_a_graph(tiny, changes):
    config = load_config(tiny(mults=[1], **changes))
    tasks, datasets = zip(*map(open_task, config.tasks), strict=True)
    method = METHODS[config.method](config, tasks)
    for phase in method.phases(1, datasets[1], 10):
        assert_capturable(Trainer(phase, seed=0).update, repeats=1)
    policy, inputs = Policy(method, 1), torch.zeros(4, 3)
    assert_capturable(lambda: policy.step(inputs), repeats=1)


def test_padding_keeps_states_and_actions_in_columns_of_their_own(tiny, tmp_path):
    config = tiny(steps=1, alignment="padding", padded_states=5, padded_actions=3, episodes=0, **BOTH)
    phases = maskedrl.train(config, tmp_path)["stages"][0]["phases"]
    assert list(phases) == ["diffuser"]
    columns = [own.columns.tolist() for own in Run.open(tmp_path).model().own]
    assert columns == [[0, 1, 2, 5], [0, 1, 5], [0, 1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"padded_states": 4}, "have 5 numbers, and padded_states is 4. Set it to 5"),
        ({"padded_actions": 1, **BOTH}, "have 2 numbers, and padded_actions is 1. Set it to 2"),
    ],
)
def test_a_task_wider_than_the_padding_is_refused_at_once_or_later(tiny, tmp_path, changes, message):
    config = tiny(steps=1, episodes=0, capacity=3, alignment="padding", **changes)
    with pytest.raises(UserError, match=message):
        maskedrl.train(config, tmp_path / "run")
    assert not any(tmp_path.iterdir())

    maskedrl.train(config | {"tasks": config["tasks"][:1]}, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        maskedrl.train(config, tmp_path)
    assert contents(tmp_path) == before


def test_unaligned_sizes_that_merely_add_up_alike_are_refused(tiny, write_data, tmp_path):
    tasks = [{"name": "a", "data": write_data(3, 2)}, {"name": "b", "data": write_data(4, 1)}]
    with pytest.raises(UserError, match=re.escape("actions of one size, and the tasks have 3 + 2, 4 + 1")):
        maskedrl.train(tiny(tasks=tasks, alignment="none", **BOTH), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alignment": "ae", "codes": 512}, 'codes has no effect with alignment = "ae". Remove it'),
        ({"alignment": "none", "state_latents": 4, "commitment": 0.1}, "Remove them"),
        ({"kl_weight": 0.1}, 'kl_weight has no effect with alignment = "vq"'),
        ({"padded_states": 30}, 'padded_states has no effect with alignment = "vq"'),
        ({"alignment": "padding", "padded_actions": 4}, 'with diffuse = "states"'),
        ({"inverse_noise": 0.3, **BOTH}, 'inverse_noise has no effect with diffuse = "states-and-actions"'),
        ({"alignment": "none", "hidden": 8, **BOTH}, "hidden has no effect"),
        ({"alignment": "VQ", "codes": 8}, "Did you mean 'vq'?"),
    ],
)
def test_settings_that_a_variant_does_not_read_are_refused(tiny, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(tiny(**changes))


@pytest.mark.parametrize("changes", VARIANTS, ids=named)
def test_a_variants_settings_can_be_read_again(tiny, changes):
    config = load_config(tiny(**changes))
    assert load_config(config).model_dump() == config.model_dump()
    assert load_config(config.model_dump(mode="json")).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    "changes",
    [
        {"codes": 1, "code_dim": 1, "state_latents": 1, "action_latents": 1},
        {"codes": 4096, "state_latents": 40, "action_latents": 20},
        {"sampling_steps": 1},
        {"sampling_steps": 1, "diffusion_steps": 1},
        {"sampling_steps": 200, "target": "noise"},
        {"denoiser": "mlp", "base": 8, "horizon": 3, "mults": [1, 1, 1, 1]},
        {"method": "p2dt", "prompt_length": 0},
        {"method": "p2dt", "prompt_length": 1, "general_blocks": 0, "expert_blocks": 1},
        {"method": "p2dt", "prompt_length": 200, "expert_blocks": 4},
        {"method": "p2dt", "prompt_length": 0, "expert_blocks": 0},
    ],
    ids=named,
)
def test_sizes_at_their_edges(tiny, tmp_path, changes):
    config = TRANSFORMER | changes if "method" in changes else tiny(**changes)
    maskedrl.train(config | {"steps": 3, "episodes": 0, "tasks": tiny()["tasks"][1:]}, tmp_path)
    assert np.isfinite(maskedrl.load_policy(tmp_path, "climb").act(np.ones((3, 2)))).all()
