import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.data import Windows
from maskedrl.data.windows import OPENING
from maskedrl.errors import UserError


@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=6), horizon=st.integers(1, 15))
def test_windows_never_cross_an_episode(lengths, horizon):
    windows = Windows(lengths, horizon)
    starts = torch.arange(len(windows))
    index, valid = windows(starts)
    rows = [(length, step) for length in lengths for step in range(length)]
    assert windows.timestep(starts).tolist() == [step for _, step in rows]
    for start, (length, step) in enumerate(rows):
        left = length - step
        assert index[start].tolist() == [start + min(k, left - 1) for k in range(horizon)]
        assert valid[start].tolist() == [k < left for k in range(horizon)]


def test_sampling_reaches_every_step_from_its_own_generator():
    windows, state = Windows([3, 1, 4], 2), torch.get_rng_state()
    first, second = (windows.sample(200, torch.Generator().manual_seed(1))[0] for _ in range(2))
    assert torch.equal(first, second)
    assert first[:, 0].unique().tolist() == list(range(8))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_share_of_the_batch_comes_from_the_openings():
    windows = Windows([1000, 5, 40], 2, openings=0.25)
    first = windows.sample(4000, torch.Generator().manual_seed(0))[0][:, 0]
    assert windows.timestep(first[:1000]).unique().tolist() == list(range(OPENING))
    assert (windows.timestep(first[1000:]) < OPENING).float().mean() == pytest.approx(69 / 1045, abs=0.02)


def test_sampling_reads_no_value_on_the_host():
    # Tensors on the meta device have no values to read.
    index, valid = Windows([3, 4], 5, device="meta", openings=0.5).sample(6)
    assert index.is_meta
    assert index.shape == valid.shape == (6, 5)


@pytest.mark.parametrize(("lengths", "horizon"), [([], 2), ([3, 0], 2), ([3], 0)])
def test_impossible_sizes(lengths, horizon):
    with pytest.raises(UserError):
        Windows(lengths, horizon)
