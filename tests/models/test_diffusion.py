import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.models import Diffusion, Sampler
from maskedrl.models.diffusion import Padded, cosine_schedule, strided_steps

TARGETS = pytest.mark.parametrize("target", ["noise", "clean"])


class Oracle:
    """The exact denoiser of data drawn from N(mean, std^2), whose mean is the return, or else 0."""

    def __init__(self, diffusion, std=0.5):
        self.diffusion, self.std, self.seen = diffusion, std, []

    def condition(self, step, ret, keep=None):
        return torch.stack([step, ret[:, 0] * keep, keep], 1)

    def denoise(self, x, shifts):
        self.seen.append((x.clone(), shifts))
        alpha_bar = cosine_schedule(self.diffusion.steps)[shifts[:, 0].long(), None, None]
        mean, signal = shifts[:, 1, None, None], alpha_bar.sqrt()
        clean = mean + signal * self.std**2 / (alpha_bar * self.std**2 + 1 - alpha_bar) * (x - signal * mean)
        noise = (x - signal * clean) / (1 - alpha_bar).sqrt()
        return (noise if self.diffusion.target == "noise" else clean).float()


def generator():
    return torch.Generator().manual_seed(1)


def test_schedule_follows_the_squared_cosine():
    def curve(k):
        return math.cos((k / 200 + 0.008) / 1.008 * math.pi / 2) ** 2

    alpha_bar = cosine_schedule(200)
    assert alpha_bar[:-1].tolist() == pytest.approx([curve(k) / curve(0) for k in range(1, 200)])
    assert alpha_bar[-1] / alpha_bar[-2] == pytest.approx(0.001)


@pytest.mark.parametrize("stride", [1, 2, 4, 8, 10, 20])
def test_strides_of_the_paper(stride):
    assert strided_steps(200, 200 // stride) == list(range(200 - stride, -1, -stride))


@given(st.integers(1, 300).flatmap(lambda steps: st.tuples(st.just(steps), st.integers(1, steps))))
def test_strided_steps_descend_from_the_noisiest_tenth(sizes):
    steps, count = sizes
    visited = strided_steps(steps, count)
    assert len(visited) == count
    assert visited == sorted(set(visited), reverse=True)
    assert 0.9 * steps - 1 <= visited[0] < steps


def test_bad_arguments():
    with pytest.raises(UserError, match="between 1 and 10"):
        strided_steps(10, 11)
    with pytest.raises(UserError, match="'noise' or 'clean'"):
        Diffusion(target="x0")


@TARGETS
def test_an_exact_denoiser_has_no_loss_outside_slot_0_and_padding(target):
    diffusion = Diffusion(target=target)
    ret = torch.rand(64, 1)
    clean = ret[..., None].repeat(1, 3, 5)
    clean[..., 0] = clean[..., 4] = 9
    valid = torch.tensor([True] * 4 + [False]).expand(64, 5)
    oracle = Oracle(diffusion, std=0)
    assert diffusion.loss(oracle, clean, valid, ret, 0.0, generator()) < 1e-8
    assert (oracle.seen[0][0][..., 0] == 9).all()
    assert diffusion.loss(oracle, clean, torch.ones_like(valid), ret, 0.0, generator()) > 1
    assert diffusion.loss(oracle, clean, torch.zeros_like(valid), ret, 0.0, generator()) == 0


@pytest.mark.parametrize("dropout", [0.0, 0.25, 1.0])
def test_training_drops_the_condition_and_visits_every_step(dropout):
    diffusion = Diffusion(20)
    oracle, ones = Oracle(diffusion), torch.ones(4000, 1)
    diffusion.loss(oracle, torch.zeros(4000, 1, 2), ones.expand(-1, 2).bool(), ones, dropout, generator())
    step, _, keep = oracle.seen[0][1].T
    assert step.unique().tolist() == list(range(20))
    assert 1 - keep.mean() == pytest.approx(dropout, abs=0.02)


@TARGETS
@pytest.mark.parametrize("eta", [0.0, 1.0])
@pytest.mark.parametrize(("ret", "guidance", "mean"), [(None, 1.2, 0), (1, 0, 0), (1, 1, 1), (1, 1.5, 1.5)])
def test_samples_follow_the_guided_distribution(target, eta, ret, guidance, mean):
    diffusion = Diffusion(target=target)
    oracle, first = Oracle(diffusion), torch.randn(500, 2)
    x = Sampler(diffusion, oracle, 4, steps=100, eta=eta, ret=ret, guidance=guidance)(first, generator())
    assert x[..., 1:].mean() == pytest.approx(mean, abs=0.04)
    assert x[..., 1:].std() == pytest.approx(0.5, abs=0.04)
    assert torch.equal(x[..., 0], first)
    assert all(torch.equal(seen[-500:, :, 0], first) for seen, _ in oracle.seen)
    assert len(oracle.seen[0][0]) == (1000 if ret and guidance > 1 else 500)


def test_eta_1_over_all_steps_is_the_papers_ddpm():
    diffusion = Diffusion(12)
    oracle, alpha_bar, random = Oracle(diffusion), cosine_schedule(12).tolist(), generator()
    x = torch.randn(5, 2, 3, generator=random)
    for k in reversed(range(12)):
        before = alpha_bar[k - 1] if k else 1
        beta = 1 - alpha_bar[k] / before
        noise = oracle.denoise(x, torch.tensor([[k, 0.0, 0.0]] * 5))
        x = (x - beta / math.sqrt(1 - alpha_bar[k]) * noise) / math.sqrt(1 - beta)
        x += math.sqrt((1 - before) / (1 - alpha_bar[k]) * beta) * torch.randn(x.shape, generator=random)
    sampled = Sampler(diffusion, oracle, 3, steps=12, eta=1)(torch.zeros(5, 2), generator())
    torch.testing.assert_close(sampled[..., 1:], x[..., 1:], atol=1e-4, rtol=0)


def test_temperature_and_clip():
    diffusion = Diffusion(target="clean")
    cold = Sampler(diffusion, Oracle(diffusion), 4, temperature=0)(torch.zeros(9, 2), generator())
    assert not cold.any()
    clipped = Sampler(diffusion, Oracle(diffusion), 4, ret=50, clip=2)(torch.zeros(9, 2), generator())
    assert (clipped[..., 1:] == 2).all()


@TARGETS
def test_the_rest_of_slot_0_is_noised_and_carries_loss(target):
    diffusion, ret = Diffusion(target=target), torch.rand(64, 1)
    clean, valid = ret[..., None].repeat(1, 3, 4), torch.arange(4).expand(64, 4) == 0
    clean[:, :2, 0] = 9
    oracle = Oracle(diffusion, std=0)
    assert diffusion.loss(oracle, clean, valid, ret, 0.0, generator(), given=2) < 1e-8
    assert (oracle.seen[0][0][..., 0] == clean[..., 0]).all(0).tolist() == [True, True, False]
    clean[:, 2, 0] = 9
    assert diffusion.loss(oracle, clean, valid, ret, 0.0, generator(), given=2) > 1


@TARGETS
def test_the_rest_of_slot_0_is_generated(target):
    diffusion = Diffusion(target=target)
    oracle, first = Oracle(diffusion), torch.randn(2000, 2)
    x = Sampler(diffusion, oracle, 2, steps=100, ret=1, guidance=1)(first, generator(), features=3)
    assert all(torch.equal(seen[:, :2, 0], first) for seen in (x, *(seen for seen, _ in oracle.seen)))
    assert x[:, 2, 0].mean() == pytest.approx(1, abs=0.04)
    assert x[:, 2, 0].std() == pytest.approx(0.5, abs=0.04)


@TARGETS
def test_padding_changes_neither_loss_nor_samples(target):
    diffusion = Diffusion(target=target)
    plain, inner = Oracle(diffusion), Oracle(diffusion)
    nets = plain, Padded(inner, torch.tensor([0, 1, 4]), 6)
    clean, valid, ret = torch.randn(8, 3, 4), torch.ones(8, 4, dtype=torch.bool), torch.rand(8, 1)
    losses = [diffusion.loss(net, clean, valid, ret, 0.25, generator()) for net in nets]
    samples = [Sampler(diffusion, net, 4, ret=1)(clean[..., 0], generator()) for net in nets]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*samples)
    assert all(seen.any(2).any(0).tolist() == [1, 1, 0, 0, 1, 0] for seen, _ in inner.seen)
