import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.data import Normalizer
from maskedrl.errors import UserError


@given(rows=st.sampled_from([50, 40_000]), centre=st.floats(-1e3, 1e3), scale=st.floats(0.1, 1e3))
def test_statistics_match_float64(rows, centre, scale):
    values = np.random.default_rng(0).normal(centre, scale, (rows, 3)).astype(np.float32)
    normalizer, x = Normalizer(3).fit(values), torch.from_numpy(values)
    np.testing.assert_allclose(normalizer.mean, values.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(normalizer.std, values.std(0, dtype=float), rtol=1e-6)
    torch.testing.assert_close(normalizer.inverse(normalizer(x)), x, rtol=1e-6, atol=1e-6 * scale)


@pytest.mark.parametrize("rows", [1, 100])
def test_constant_columns_do_not_magnify_new_values(rows):
    constant = torch.tensor([0.0, 0.3, 1e4])
    normalizer = Normalizer(3).fit(constant * (1 + 1e-7 * torch.randn(rows, 3)))
    torch.testing.assert_close(normalizer(constant + 0.5), torch.full((3,), 0.5), atol=0.01, rtol=0)


def test_statistics_travel_in_the_state_dict():
    x, restored = torch.randn(9, 2) * 3 + 1, Normalizer(2)
    fitted = Normalizer(2).fit(x)
    restored.load_state_dict(fitted.state_dict())
    assert torch.equal(restored(x), fitted(x))


@pytest.mark.parametrize("x", [torch.zeros(0, 2), torch.zeros(4, 3), torch.full((4, 2), torch.nan)])
def test_bad_data_changes_nothing(x):
    normalizer = Normalizer(2)
    with pytest.raises(UserError):
        normalizer.fit(x)
    assert normalizer.mean.tolist() == [0, 0]
