import pytest
import torch

from maskedrl.errors import UserError
from maskedrl.ops import Dropout

SIZE = 1 << 18
NOISE = 5 / SIZE**0.5  # five standard errors of a correlation


def correlation(a, b):
    return torch.corrcoef(torch.stack([a, b]))[0, 1].abs()


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_drops_its_share_and_keeps_the_mean(rate):
    (dropout,) = Dropout.draw(rate, 1, torch.Generator().manual_seed(0))
    y = dropout(torch.ones(SIZE))
    assert (y == 0).float().mean().item() == pytest.approx(rate, abs=NOISE * (rate * (1 - rate)) ** 0.5)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-5)


def test_entries_and_masks_are_independent():
    masks = Dropout.draw(0.5, 4, torch.Generator().manual_seed(0))
    masks += [Dropout(torch.tensor(seed), masks[0].threshold) for seed in ([0, 0], [0, 1], [1, 0])]
    kept = [dropout(torch.ones(SIZE)) for dropout in masks]
    for i, mask in enumerate(kept):
        assert all(correlation(mask, other) < NOISE for other in kept[:i])
        assert all(correlation(mask, mask.roll(lag)) < NOISE for lag in (3, *(1 << n for n in range(17))))


def test_a_rate_of_zero_draws_nothing():
    x = torch.randn(5)
    assert all(dropout(x) is x for dropout in Dropout.draw(0, 2, None))


@pytest.mark.parametrize("rate", [-0.1, 1, torch.nan])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(UserError, match=r"in \[0, 1\)"):
        Dropout.draw(rate, 1, torch.Generator())
