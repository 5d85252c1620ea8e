import numpy as np
import pytest

from maskedrl.data import flatten_observation
from maskedrl.errors import UserError


def test_a_part_outside_the_batch_is_not_dealt_out_among_its_rows():
    assert flatten_observation({"a": np.ones((2, 3)), "b": np.ones(2)}, "ab").shape == (2, 4)
    with pytest.raises(UserError, match="all one batch"):
        flatten_observation({"a": np.ones((2, 3)), "b": np.ones(4)}, "ab")
