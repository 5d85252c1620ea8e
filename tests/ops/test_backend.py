import subprocess
import sys

import pytest
import torch

from maskedrl.errors import UserError
from maskedrl.ops import backend

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(backend, "_selected", {})
    monkeypatch.delenv("MASKEDRL_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def uninstall(monkeypatch):
    def remove(name):
        monkeypatch.setitem(backend._MODULES, name, "a_missing_module")
        backend.kernels.cache_clear()

    yield remove
    backend.kernels.cache_clear()


@pytest.mark.parametrize("operator", backend.OPERATORS)
def test_the_environment_is_read_on_every_call(monkeypatch, operator):
    assert backend.select(operator, CPU) == "cpu"
    monkeypatch.setenv("MASKEDRL_BACKEND", "reference")
    assert backend.select(operator, CPU) == "reference"
    monkeypatch.delenv("MASKEDRL_BACKEND")
    assert backend.select(operator, CPU) == "cpu"


def test_other_devices_run_plain_pytorch():
    assert backend.select("conv1d", torch.device("meta")) == "reference"


@pytest.mark.parametrize(
    ("forced", "message"), [("gpu", "must be reference"), ("triton", "TRITON_INTERPRET")]
)
def test_an_impossible_back_end_is_refused(monkeypatch, forced, message):
    monkeypatch.setenv("MASKEDRL_BACKEND", forced)
    with pytest.raises(UserError, match=message):
        backend.select("conv1d", CPU)


def test_a_forced_back_end_applies_only_where_it_has_the_operator(monkeypatch):
    monkeypatch.setenv("MASKEDRL_BACKEND", "triton")
    assert backend.select("adam", CPU) == "cpu"


def test_using_ends_with_its_block():
    with backend.using("reference"):
        assert backend.select("conv1d", CPU) == "reference"
    assert backend.select("conv1d", CPU) == "cpu"


def test_a_missing_extension_warns_once_or_raises_if_forced(monkeypatch, uninstall):
    uninstall("cpu")
    with pytest.warns(UserWarning, match="compiler and reinstall") as warned:
        assert [backend.select("conv1d", CPU) for _ in range(2)] == ["reference"] * 2
    assert len(warned) == 1
    assert "reference: the cpu back end did not load" in backend.describe()
    monkeypatch.setenv("MASKEDRL_BACKEND", "cpu")
    with pytest.raises(UserError, match="did not load"):
        backend.select("conv1d", CPU)


def test_describe_names_each_back_end_and_why_others_are_missing(monkeypatch, uninstall):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    uninstall("cuda")
    uninstall("triton")
    text = backend.describe()
    assert all(f"{operator:<16} cpu" in text for operator in backend.OPERATORS)
    for words in (backend.kernels("cpu").instruction_set(), "no CUDA device", "nvcc", "install triton"):
        assert words in text


def test_an_old_card_takes_the_plain_route(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.warns(UserWarning, match="compute capability 8"):
        assert backend.select("conv1d", torch.device("cuda", 0)) == "reference"


def test_cpu_use_loads_no_triton():
    code = """
import sys, torch
from maskedrl.nn import MaskedConv1d
MaskedConv1d(64, 8, 3, num_tasks=2)(torch.randn(2, 64, 5)).sum().backward()
assert "triton" not in sys.modules and "maskedrl.ops.check" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("operator", backend.OPERATORS)
def test_a_gpu_runs_its_kernels(operator):
    assert backend.choose(operator, torch.device("cuda", 0)) == (backend.OPERATORS[operator], None)
