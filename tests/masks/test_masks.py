import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.masks import Layout, balanced_owners, pack_bits, pack_values, unpack_bits

sizes = st.sampled_from([1, 3, 11, 64, 130])
layouts = st.builds(
    lambda a, b, kernel, transposed: Layout((a, b, *kernel), transposed),
    sizes,
    sizes,
    st.sampled_from([(), (5,), (2, 3)]),
    st.booleans(),
)


def test_the_packed_format():
    layout = Layout((2, 65, 2))
    mask, weight = torch.zeros(layout.shape, dtype=torch.bool), torch.zeros(layout.shape)
    for rank, place in enumerate([(0, 0, 0), (0, 63, 0), (1, 2, 0), (0, 64, 0), (1, 9, 1)]):
        mask[place], weight[place] = True, rank
    assert pack_bits(mask, layout).tolist() == [[[1 - 2**63, 4], [1, 0]], [[0, 512], [0, 0]]]
    assert pack_values(weight, mask, layout).tolist() == [0, 1, 2, 3, 4]


@given(layouts, st.floats(0, 1))
def test_bits_round_trip(layout, density):
    mask = torch.rand(layout.shape) < density
    assert torch.equal(unpack_bits(pack_bits(mask, layout), layout), mask)


@given(layouts, st.integers(1, 12))
def test_equal_shares_are_balanced(layout, tasks):
    owners = layout.by_output(balanced_owners(layout, [1 / tasks] * tasks, seed=0))
    owned = torch.stack([owners == task for task in range(tasks)])
    assert owned.any(0).all()
    for counts in (owned.sum(2), owned.sum((2, 3)), owned.sum((1, 2, 3))):  # by tap, by output, in all
        assert counts.max() - counts.min() <= 1


@given(layouts, st.lists(st.floats(0, 0.33), min_size=1, max_size=3))
def test_unequal_shares_of_what_is_free(layout, shares):
    free = torch.rand(layout.shape) < 0.6
    owners = balanced_owners(layout, shares, seed=(1, 2), free=free)
    assert (owners[~free] == -1).all()
    for task, share in enumerate(shares):
        assert abs((owners == task).sum() - share * free.sum()) <= 2


def test_masks_come_from_the_seed_alone():
    def deal(seed):
        return balanced_owners(Layout((8, 40)), [0.5, 0.5], seed)

    state, first = torch.get_rng_state(), deal(0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torch.equal(deal(0), first)
    assert not torch.equal(deal(1), first)


@pytest.mark.parametrize("shares", [[], [0.7, 0.7], [-0.1], [float("nan")]])
def test_bad_shares(shares):
    with pytest.raises(UserError, match="shares"):
        balanced_owners(Layout((2, 2)), shares, 0)
