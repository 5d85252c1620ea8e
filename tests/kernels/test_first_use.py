import pytest

from maskedrl.ops import backend, check


@pytest.mark.parametrize("operator", ["conv1d", "expand", "group_norm_mish"])
def test_the_kernels_pass_their_own_check(device, operator):
    assert backend.choose(operator, device, "triton") == ("triton", None)
    assert check.compare(operator, "triton", device, thorough=True).fault is None
