"""The C++ kernels stand in for a GPU's here, so that faults can be planted in them."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from maskedrl.cli import main
from maskedrl.errors import UserError
from maskedrl.nn import MaskedConv1d
from maskedrl.ops import backend, check

CPU = torch.device("cpu")
# Each kernel's operator, and how to find one of its outputs among its arguments.
KERNELS = {
    "conv1d_forward": ("conv1d", lambda args: args[-1]),
    "conv1d_backward": ("conv1d", lambda args: args[-2]),
    "expand": ("expand", lambda args: args[-1]),
    "gather": ("expand", lambda args: args[-1]),
    "group_norm_mish_forward": ("group_norm_mish", lambda args: args[-1]),
    "group_norm_mish_backward": ("group_norm_mish", lambda args: args[-1]),
    "dropout_add_norm_forward": ("dropout_add_norm", lambda args: args[-1]),
    "dropout_add_norm_backward": ("dropout_add_norm", lambda args: args[-4]),
    "linear_forward": ("linear", lambda args: args[-1]),
    "linear_backward": ("linear", lambda args: args[-2]),
    "attention_forward": ("attention", lambda args: args[-1]),
    "attention_backward": ("attention", lambda args: args[-1]),
    "adam": ("adam", lambda args: args[0][1].ema),
    "grad_norm": ("adam", lambda args: args[-1]),
    "nearest_code": ("nearest_code", lambda args: args[-1]),
}


@pytest.fixture
def plant(monkeypatch):
    """plant(kernel, fault) calls fault(output) after each launch of that kernel."""
    real, faults = backend.kernels("cpu"), {}

    def stand_in(name):
        def launch(*args):
            getattr(real, name)(*args, 1)
            if name in faults:
                faults[name](KERNELS[name][1](args))

        return launch

    fake = SimpleNamespace(**{name: stand_in(name) for name in KERNELS})
    monkeypatch.setattr(backend, "kernels", lambda name: real if name == "cpu" else fake)
    monkeypatch.setattr(backend, "native", lambda *_: "stand-in")
    monkeypatch.setattr(check, "native", lambda *_: "stand-in")
    monkeypatch.setattr(backend, "devices", lambda: [CPU])
    monkeypatch.setattr(check, "devices", lambda: [CPU])
    monkeypatch.setattr(backend, "_selected", {})
    monkeypatch.delenv("MASKEDRL_BACKEND", raising=False)
    return faults.__setitem__


def one_wrong_entry(output):
    output[(0,) * output.dim()] += 30


def failed_launch(_):
    raise RuntimeError("CUDA driver version is insufficient")


@pytest.mark.parametrize("operator", backend.OPERATORS)
def test_the_cpu_kernels_pass_every_case(instruction_set, operator):
    assert check.compare(operator, "cpu", CPU, thorough=True).fault is None


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrong_kernel_moves_only_its_operator_to_the_plain_route(plant, kernel):
    plant(kernel, one_wrong_entry)
    broken = KERNELS[kernel][0]
    with pytest.warns(UserWarning, match=f"running {broken} .* differs from the reference") as warned:
        chosen = {operator: backend.select(operator, CPU) for operator in [*backend.OPERATORS] * 2}
    assert len(warned) == 1
    assert chosen == dict.fromkeys(backend.OPERATORS, "stand-in") | {broken: "reference"}


@pytest.mark.parametrize(
    ("fault", "words"), [(failed_launch, "driver version"), (lambda y: y[0, 0].fill_(torch.nan), "differs")]
)
def test_a_layer_is_right_after_a_fault(plant, fault, words):
    plant("conv1d_forward", fault)
    layer, x = MaskedConv1d(64, 8, 3, num_tasks=2), torch.randn(2, 64, 5)
    with pytest.warns(UserWarning, match=words):
        y = layer(x)
    torch.testing.assert_close(y, torch.conv1d(x, layer.weight, layer.bias))
    assert words in backend.describe()


def test_a_forced_kernel_that_fails_raises(plant, monkeypatch):
    plant("expand", failed_launch)
    monkeypatch.setenv("MASKEDRL_BACKEND", "stand-in")
    with pytest.raises(UserError, match="driver version"):
        backend.select("expand", CPU)


def _refuse(_):
    raise AssertionError("the check saved a tensor through the caller's hook")


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
        lambda: torch.autograd.graph.saved_tensors_hooks(_refuse, _refuse),
    ],
)
def test_the_check_neither_sees_nor_changes_the_callers_state(plant, context):
    def state():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return modes, torch.get_rng_state().tolist()

    with context():
        before = state()
        assert {backend.select(operator, CPU) for operator in backend.OPERATORS} == {"stand-in"}
        assert state() == before


def test_first_use_inside_torch_compile(plant):
    layer, x = MaskedConv1d(64, 8, 3, num_tasks=2), torch.randn(2, 64, 5)
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert set(backend._selected.values()) == {"stand-in"}
    torch.testing.assert_close(y, layer(x))


def test_first_use_inside_a_capture_puts_the_check_off(plant, monkeypatch):
    launches = []
    plant("expand", launches.append)
    monkeypatch.setattr(backend, "_capturing", lambda _: True)
    with pytest.warns(UserWarning, match="before the capture"):
        assert backend.select("expand", CPU) == "reference"
    assert not launches
    monkeypatch.setattr(backend, "_capturing", lambda _: False)
    assert backend.select("expand", CPU) == "stand-in"


@pytest.mark.gpu
def test_a_real_capture_survives_first_use(monkeypatch):
    layer, x = MaskedConv1d(64, 8, 3, num_tasks=2).cuda(), torch.randn(2, 64, 5, device="cuda")
    with torch.no_grad(), backend.using("reference"):
        expected = layer(x)
    monkeypatch.setattr(backend, "_selected", {})
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.cuda.graph(graph):
        y = layer(x)
    graph.replay()
    torch.testing.assert_close(y, expected)


def test_info_check_exits_with_1_on_a_mismatch(plant, monkeypatch, capsys):
    # The C++ norm takes only the first case's memory order.
    monkeypatch.setitem(check.CASES, "group_norm_mish", check.CASES["group_norm_mish"][:1])
    assert main(["info", "--check"]) == 0
    assert capsys.readouterr().out.count(" agrees ") == len(backend.OPERATORS)
    plant("gather", one_wrong_entry)
    with pytest.raises(SystemExit, match=f"1 of {len(backend.OPERATORS)} kernels"):
        main(["info", "--check"])
    assert "differs from the reference" in capsys.readouterr().out
