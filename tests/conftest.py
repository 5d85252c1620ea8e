import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from maskedrl.ops.backend import kernels

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=kernels("cpu").instruction_sets())
def instruction_set(request):
    """Runs a test once on each instruction set that this CPU has."""
    before = kernels("cpu").instruction_set()
    kernels("cpu").use_instruction_set(request.param)
    yield request.param
    kernels("cpu").use_instruction_set(before)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
