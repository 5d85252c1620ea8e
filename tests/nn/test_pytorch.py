"""A converted model among PyTorch's other features."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

import maskedrl
from maskedrl.errors import UserError
from maskedrl.optim import MaskedAdam
from tests.nn.models import fit, mlp, normed_mlp, outputs


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(5, 13), nn.Conv1d(13, 14, 3), nn.BatchNorm1d(14)
        self.attend, self.head = nn.MultiheadAttention(14, 2), nn.Linear(14, 3)

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT)).mT
        return self.head(self.attend(x, x, x)[0])


@pytest.mark.parametrize("options", [{}, {"pretrained": True}, {"read_earlier": True}])
def test_twelve_tasks_share_one_compilation(options):
    torch.compiler.reset()
    model, counter = maskedrl.convert(Mixed(), 11, **options), CompileCounterWithBackend("aot_eager")
    maskedrl.add_task(model)
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, backend=counter)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (compiled, eager)]
    for task in range(12):
        tokens = torch.randint(5, (4, 6))
        for module, optimizer in zip((compiled, eager), optimizers, strict=True):
            maskedrl.set_task(module, task)
            module(tokens).square().mean().backward()
            optimizer.step()
    assert counter.frame_count == 1
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert type(maskedrl.export(compiled)) is Mixed


def test_compiled_code_sees_loaded_and_moved_tensors():
    torch.compiler.reset()
    model, other = maskedrl.convert(normed_mlp(), 2).eval(), maskedrl.convert(normed_mlp(), 2, seed=1).eval()
    compiled, x = torch.compile(model, fullgraph=True, backend="eager"), torch.randn(4, 12)
    compiled(x)
    model.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(compiled(x), other(x))
    model.double()
    torch.testing.assert_close(compiled(x.double()), other.double()(x.double()))


@pytest.mark.parametrize("options", [{}, {"pretrained": True}, {"read_earlier": True}])
def test_other_dtypes_and_autocast(options):
    model, x = maskedrl.convert(mlp(), 2, **options), torch.randn(8, 12)
    maskedrl.set_task(model, 1)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(parameter.grad.dtype == torch.float32 for parameter in maskedrl.task_parameters(model, 1))
    torch.testing.assert_close(y.float(), expected, atol=0.05, rtol=0.05)
    for dtype, tolerance in ((torch.float64, 1e-5), (torch.bfloat16, 0.05)):
        y = model.to(dtype)(x.to(dtype))
        torch.testing.assert_close(y, expected.to(dtype), atol=tolerance, rtol=tolerance)


def test_functional_calls_give_per_sample_gradients():
    model, x = maskedrl.convert(mlp(), 2), torch.randn(3, 12)
    maskedrl.set_task(model, 1)
    parameters = {name: tensor.detach() for name, tensor in model.named_parameters() if "task1" in name}
    gradient = torch.func.grad(lambda values, row: torch.func.functional_call(model, values, row).sum())
    gradients = torch.vmap(gradient, (None, 0))(parameters, x)
    model(x[2]).sum().backward()
    for name, rows in gradients.items():
        torch.testing.assert_close(rows[2], model.get_parameter(name).grad)


def test_functional_calls_reach_compiled_code():
    torch.compiler.reset()
    model, x = maskedrl.convert(mlp(), 2), torch.randn(3, 12)
    maskedrl.set_task(model, 1)
    call, own = torch.func.functional_call, model(x)
    doubled = {name: 2 * tensor for name, tensor in model.named_parameters()}
    expected = call(model, doubled, x)
    torch.testing.assert_close(
        torch.compile(lambda: call(model, doubled, x), fullgraph=True, backend="eager")(), expected
    )
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), own)
    torch.testing.assert_close(
        call(compiled, {f"_orig_mod.{name}": p for name, p in doubled.items()}, x), expected
    )
    torch.testing.assert_close(compiled(x), own)


def test_batch_norm_made_synchronous_afterwards_keeps_its_tasks():
    model = maskedrl.convert(normed_mlp(), 2)
    fit(model, MaskedAdam(model.parameters()))
    before = outputs(model, 0), outputs(model, 1)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert all(torch.equal(outputs(model, task), y) for task, y in enumerate(before))
    assert type(maskedrl.export(model)[1]) is nn.SyncBatchNorm


def test_a_model_made_on_the_meta_device_takes_a_state_dict():
    source = maskedrl.convert(mlp(), 2)
    with torch.device("meta"):
        model = mlp()
    maskedrl.convert(model, 2).load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(outputs(model, 1), outputs(source, 1))


def test_an_export_runs_without_the_library(tmp_path):
    model, x = maskedrl.convert(normed_mlp(), 2).eval(), torch.randn(4, 12)
    torch.save((maskedrl.export(model), x, model(x).detach()), tmp_path / "export.pt")
    code = (
        "import sys, torch; sys.modules['maskedrl'] = None; "
        "model, x, y = torch.load(sys.argv[1], weights_only=False); assert torch.allclose(model(x), y, "
        "atol=1e-5)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "export.pt"], check=True)


def train_on_rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    torch.manual_seed(rank)
    model = maskedrl.convert(mlp(), 2)
    owners, optimizer, learned = maskedrl.assemble(model)[1], MaskedAdam(model.parameters()), []
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    for task in range(3):
        if task == 2:
            maskedrl.add_task(wrapped, optimizer=optimizer)
            with pytest.raises(UserError, match="wrap the model in a new one"):
                wrapped(torch.randn(2, 12))
            wrapped = DistributedDataParallel(
                model, find_unused_parameters=True, gradient_as_bucket_view=True
            )
        before = outputs(wrapped, task)
        fit(wrapped, optimizer, set_to_none=False)
        learned.append(outputs(wrapped, task))
        assert not torch.equal(learned[-1], before)
    assert all(torch.equal(outputs(wrapped, task), y) for task, y in enumerate(learned))
    torch.save((owners, model.state_dict()), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_stay_equal_across_switches(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_on_rank, (tmp_path,), nprocs=2)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), atol=0, rtol=0)


def test_another_models_optimiser_is_left_alone_until_that_model_is_converted():
    class Echo(torch.optim.SGD):
        def step(self, closure):
            return closure

    converted, stock = maskedrl.convert(mlp(), 2), mlp()
    with pytest.raises(UserError) as half_built:  # its traceback keeps the layer alive
        maskedrl.nn.MaskedLinear(4, 4, num_tasks=0)
    optimizer = Echo(stock.parameters())
    for task in range(2):
        maskedrl.set_task(converted, task)
        assert optimizer.step(print) is print
    del half_built
    maskedrl.convert(stock, 2)
    with pytest.raises(UserError, match="before convert"):
        optimizer.step(None)


def test_a_cast_of_every_tensor_spares_the_masks():
    model = maskedrl.convert(mlp(), 2)
    before = outputs(model, 1)
    assert torch.equal(outputs(model.type(torch.DoubleTensor).type(torch.float32), 1), before)


def test_data_parallel_cannot_replicate_a_layer():
    with pytest.raises(UserError, match="DistributedDataParallel"):
        maskedrl.convert(nn.Linear(4, 4), 2)._replicate_for_data_parallel()
