import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import maskedrl
from maskedrl.ops import graphs
from maskedrl.ops.graphs import WARM_UP_CALLS, Graphed
from maskedrl.training import METHODS, Policy, load_config
from maskedrl.training.core.tasks import open_task
from maskedrl.training.loop.trainer import Trainer

# Operators that read a value back, whose output's size depends on values, or that wrap host data.
SYNCING = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
SYNCING |= {"_unique2", "unique_dim", "unique_consecutive", "multinomial", "lift_fresh", "lift_fresh_copy"}
READING = {"tolist", "numpy", "cpu", "__array__"}


class Operators(TorchDispatchMode):
    """Lists every call with its shapes and Python numbers, all of which a graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls, self.faults = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        unseeded = torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None
        if name in SYNCING or by_mask or unseeded or str(func) == "aten.repeat_interleave.Tensor":
            self.faults.append(name)
        frozen = [
            getattr(a, "shape", a)
            for a in (*args, *kwargs.values())
            if isinstance(a, torch.Tensor | float | int)
        ]
        self.calls.append((name, frozen))
        return func(*args, **kwargs)


class Reads(TorchFunctionMode):
    """Reading CPU memory bypasses the dispatcher, though on a GPU it would sync."""

    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in READING:
            self.faults.append(func.__name__)
        return func(*args, **(kwargs or {}))


def watch(function):
    with Operators() as operators, Reads(operators.faults):
        function()
    return operators


def assert_capturable(function, repeats):
    for _ in range(WARM_UP_CALLS):
        function()
    captured = watch(function)
    assert len(captured.calls) > 10
    assert captured.faults == []
    assert all(watch(function).calls == captured.calls for _ in range(repeats))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: torch.tensor([1]),
        torch.randn_like,
    ],
)
def test_the_watcher_sees_faults(fault):
    x = torch.ones(3)
    assert watch(lambda: fault(x)).faults


@pytest.mark.parametrize("changes", [{"preset": "small"}, {"preset": "paper", "sampler": "ddpm"}], ids=str)
def test_updates_and_sampling_neither_sync_nor_change_from_call_to_call(tiny, changes):
    config = load_config(tiny(ema_every=2, **changes))
    tasks, datasets = zip(*map(open_task, config.tasks), strict=True)
    method = METHODS[config.method](config, tasks)
    for phase in method.phases(1, datasets[1], 10):
        assert_capturable(Trainer(phase, seed=0).update, repeats=3)
    policy, inputs = Policy(method, 1), torch.zeros(4, 3)
    assert_capturable(lambda: policy.step(inputs), repeats=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_call_counts_once_and_draws_afresh(device):
    generator, twin = (torch.Generator(device).manual_seed(0) for _ in range(2))
    total, expected = torch.zeros(2, 4, device=device)
    add = Graphed(lambda x: total.add_(x + torch.rand(4, generator=generator, device=device)), generator)
    for call in range(WARM_UP_CALLS + 4):
        x = torch.full((4,), float(call), device=device)
        expected += x + torch.rand(4, generator=twin, device=device)
        assert torch.equal(add(x), expected)


@pytest.mark.gpu
def test_graphs_train_as_plain_calls_do(tiny, tmp_path, monkeypatch):
    config = tiny(device="cuda", steps=30, tasks=[tiny()["tasks"][2] | {"name": name} for name in "ab"])
    graphed = maskedrl.train(config, tmp_path / "graphed")["stages"][1]["phases"]
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    plain = maskedrl.train(config, tmp_path / "plain")["stages"][1]["phases"]
    for name in plain:
        assert graphed[name]["loss"] == pytest.approx(plain[name]["loss"], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_acts_alike_on_either_device(tiny, tmp_path, device):
    # The two devices draw different noise, so start from none.
    maskedrl.train(tiny(device=device, temperature=0, tasks=tiny()["tasks"][2:]), tmp_path)
    on_cpu, on_gpu = (maskedrl.load_policy(tmp_path, device=name) for name in ("cpu", "cuda"))
    for observation in np.random.default_rng(0).normal(size=(WARM_UP_CALLS + 3, 4, 5)):
        np.testing.assert_allclose(on_gpu.act(observation), on_cpu.act(observation), atol=0.02)


@pytest.mark.gpu
def test_a_seed_restarts_a_graphs_noise(tiny, tmp_path):
    maskedrl.train(tiny(tasks=tiny()["tasks"][2:]), tmp_path)
    policy, plays = maskedrl.load_policy(tmp_path, device="cuda"), []
    for _ in range(2):
        policy.reset(seed=1)
        plays.append([policy.act(np.ones(5)).tobytes() for _ in range(WARM_UP_CALLS + 3)])
    assert plays[0] == plays[1]
    assert len(set(plays[0])) == len(plays[0])
