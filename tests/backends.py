"""The `device` fixture of the operators whose kernels are C++ and CUDA C++: one test body serves them all."""

import pytest
import torch

from maskedrl.ops.backend import kernels, missing

ROUTES = [
    *(pytest.param(("cpu", "cpu", name), id=name) for name in kernels("cpu").instruction_sets()),
    pytest.param(("cpu", "reference", None), id="reference"),
    pytest.param(("cuda", "cuda", None), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("cuda", "reference", None), id="cuda-reference", marks=pytest.mark.gpu),
]


@pytest.fixture(params=ROUTES, name="device")
def each_route(request, monkeypatch):
    device, backend, instruction_set = request.param
    if backend == "cuda" and (reason := missing(backend)):
        pytest.skip(reason)
    monkeypatch.setenv("MASKEDRL_BACKEND", backend)  # forced, so that a kernel that fails cannot fall back
    before = kernels("cpu").instruction_set()
    kernels("cpu").use_instruction_set(instruction_set or before)
    yield device
    kernels("cpu").use_instruction_set(before)


@pytest.fixture(name="at_threads")
def thread_counts():
    """at_threads(count) sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
