import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskedrl.report import Spread, area_under_curve, average_performance, forgetting, forward_transfer

NAN = float("nan")
SCORES = [[0.9, 0.5, 0.3], [NAN, 0.8, 0.9], [NAN, NAN, 0.6]]


def test_a_worked_example():
    assert average_performance(SCORES) == pytest.approx(0.6)
    assert forgetting(SCORES) == pytest.approx((0.6 - 0.1 + 0) / 3)
    assert area_under_curve([100, 200, 250], [0.2, 0.6, 0.9]) == pytest.approx((20 + 60 + 45) / 250)
    assert forward_transfer(0.8, 0.6) == pytest.approx(0.5)
    assert forward_transfer(0.4, 0.6) == pytest.approx(-0.5)


def test_what_is_undefined_is_none():
    unfinished = [[0.9, NAN], [NAN, NAN]]
    assert average_performance(unfinished) is forgetting(unfinished) is forward_transfer(0.9, 1.0) is None
    assert Spread.of([1.0, None]) is Spread.of([1.0, NAN]) is Spread.of([]) is None


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=12))
def test_unchanged_scores_forget_exactly_nothing(scores):
    matrix = np.tile(np.array(scores)[:, None], len(scores))
    matrix[np.tril_indices(len(scores), -1)] = NAN
    assert str(forgetting(matrix)) == "0.0"
    assert Spread.of([scores[0]] * 3).std == 0


def test_spread_is_the_sample_deviation():
    assert f"{Spread.of([1, 2, 6]):.2f}" == "3.00 ± 2.65"
    assert f"{Spread.of([1]):.1f}" == "1.0"
