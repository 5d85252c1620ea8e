from dataclasses import replace

import numpy as np
import pytest
import torch

import maskedrl
from maskedrl.training import Run
from maskedrl.training.learners.vqcd.learner import scaled_returns


@pytest.mark.parametrize(
    "inverse", [{}, {"inverse_context": False, "inverse_noise": 0.3}], ids=["small", "plan"]
)
def test_the_target_return_picks_between_behaviours(tiny, write_data, tmp_path, inverse):
    # Half the episodes step right and are paid, half step left. Only the condition tells them apart.
    random = np.random.default_rng(0)
    direction = np.repeat(np.resize([1.0, -1.0], 400), 4)
    position = np.repeat(random.uniform(-3, 3, 400), 4) + direction * np.resize(range(4), 1600)
    data = write_data(steps=1600, length=4, observations=position, actions=10 + direction, rewards=direction)
    config = tiny(steps=400, mults=[1], horizon=2, hidden=32, codes=64, mlp_batch_size=64, mlp_lr=5e-3)
    config |= {"state_latents": 2, "action_latents": 1, "tasks": [{"name": "walk", "data": data}]}
    maskedrl.train(config | inverse, tmp_path)

    run = Run.open(tmp_path)
    for target, expected in ((1.0, 11), (0.0, 9)):
        steered = replace(run, config=run.config.model_copy(update={"target_return": target}))
        actions = steered.policy().act(np.linspace(-2, 2, 32)[:, None])
        assert np.abs(actions - expected).mean() < 0.3

    run.release("walk", fraction=1.0)  # the return acts through the plan alone
    low, high = (
        replace(run, config=run.config.model_copy(update={"target_return": target})).policy().act([0.5])
        for target in (0.0, 1.0)
    )
    assert low == high


def test_data_without_rewards_ignores_the_target_return(tiny, write_data, tmp_path):
    tasks = [{"name": "shown", "data": write_data(rewards=None)}]
    for name, target in (("low", 0.0), ("high", 1.0)):
        results = maskedrl.train(tiny(tasks=tasks, target_return=target), tmp_path / name)
        assert results["data_returns"] == {"shown": None}
    low, high = (maskedrl.load_policy(tmp_path / name).act(np.ones(3)) for name in ("low", "high"))
    assert low == high


@pytest.mark.parametrize(
    "changes",
    [
        {"preset": "paper"},
        {"alignment": "none"},
        {"sampler": "ddpm", "diffusion_steps": 3},
        {"ema_decay": 0, "max_grad_norm": 0, "batch_size": 1, "mlp_batch_size": 1, "steps": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_settings_on_short_episodes_with_constant_columns(tiny, write_data, tmp_path, changes):
    observations = np.stack([np.arange(9.0), np.full(9, 4.0)], 1)
    data = write_data(steps=9, length=2, observations=observations, rewards=np.zeros(9))
    tasks = [{"name": name, "data": data} for name in "ab"]
    maskedrl.train(tiny(tasks=tasks, **changes), tmp_path)
    assert np.isfinite(maskedrl.load_policy(tmp_path, "b").act([1.0, 4.0])).all()


def test_codes_obey_the_constraint(tiny, tmp_path):
    maskedrl.train(tiny(max_sq_norm=0.001, episodes=0), tmp_path)
    for own in Run.open(tmp_path).model().own:
        for space in (own.states, own.actions):
            assert space.autoencoder.quantizer.codebook.square().sum(1).max() <= 0.001 * (1 + 1e-5)


def test_returns_are_scaled_to_the_unit_interval(write_data):
    falling = maskedrl.data.load(write_data(steps=3, rewards=-np.ones(3), terminals=np.array([0, 0, 1])))
    torch.testing.assert_close(scaled_returns(falling, 1.0), torch.tensor([0, 0.5, 1]))
    steady = maskedrl.data.load(write_data(rewards=np.full(120, 0.3)))
    assert (scaled_returns(steady, 0.99) == 1).all()


@pytest.mark.parametrize(("inverse_loss", "expected"), [("latent", 0.4), ("action", 1.0)])
def test_the_latent_loss_finds_the_mean_action_and_the_action_loss_the_median(
    tiny, write_data, tmp_path, inverse_loss, expected
):
    data = write_data(observations=np.zeros(120), actions=np.resize([1.0] * 7 + [-1.0] * 3, 120))
    config = tiny(tasks=[{"name": "a", "data": data}], alignment="none", inverse_loss=inverse_loss)
    maskedrl.train(config | {"inverse_ratio": 20, "mlp_batch_size": 256, "mlp_lr": 0.02}, tmp_path)
    assert maskedrl.load_policy(tmp_path).act([0.0]) == pytest.approx(expected, abs=0.1)
