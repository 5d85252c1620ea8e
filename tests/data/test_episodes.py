import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from maskedrl.data import Episodes
from maskedrl.errors import UserError


def build(lengths, terminated, rewards):
    zeros = np.zeros((len(rewards), 1), np.float32)
    return Episodes(zeros, zeros, np.float32(rewards), np.array(lengths), np.array(terminated))


@given(
    shape=st.lists(st.tuples(st.integers(1, 150), st.booleans()), min_size=1, max_size=5),
    discount=st.sampled_from([0.0, 0.5, 0.9, 0.99, 1.0]),
)
@example(shape=[(30_000, False), (1, False), (70_000, True), (9, False)], discount=0.99)
def test_returns_to_go_match_the_recursion(shape, discount):
    lengths, terminated = zip(*shape, strict=True)
    episodes = build(lengths, terminated, np.random.default_rng(0).normal(1, 2, sum(lengths)))
    expected = []
    for episode in episodes[::-1]:
        rewards, value = episode.rewards.astype(float), 0.0
        if discount < 1 and not episode.terminated:
            value = rewards[-round(1 / (1 - discount)) :].mean() / (1 - discount)
        for reward in rewards[::-1]:
            value = reward + discount * value
            expected.append(value)
    np.testing.assert_allclose(episodes.returns_to_go(discount), expected[::-1], rtol=1e-6, atol=1e-6)


def test_a_time_limit_does_not_look_like_a_fall():
    timed_out, fallen = build([50, 50], [False, True], np.ones(100)).returns_to_go(0.99).reshape(2, 50)
    np.testing.assert_allclose(timed_out, 100)
    assert fallen[-1] == 1


def test_it_is_a_sequence_of_views():
    episodes = build([2, 1, 3], [True] * 3, [1, 1, 2, 0, 0, 2])
    assert [len(e) for e in episodes] == [2, 1, 3]
    assert np.shares_memory(episodes[-1].rewards, episodes.rewards)
    assert episodes.returns.tolist() == [2, 2, 2]
    with pytest.raises(IndexError):
        episodes[3]


@pytest.mark.parametrize("discount", [-0.1, 1.1, float("nan")])
def test_impossible_discounts(discount):
    with pytest.raises(UserError, match="discount"):
        build([1], [True], [1]).returns_to_go(discount)
