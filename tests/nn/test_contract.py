"""What conversion promises, on every family of model and in every mode."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import maskedrl
from maskedrl.optim import MaskedAdam
from tests.nn.models import CASES

MODES = {"split": {}, "pretrained": {"pretrained": True}, "read_earlier": {"read_earlier": True}}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_contract(name, mode, tmp_path):
    case = CASES[name]
    model, batches = case.build(), [case.inputs() for _ in range(3)]

    def predict(module, task, switch=True):
        if switch:
            maskedrl.set_task(module, task)
        with torch.no_grad():
            return case.call(module.eval(), batches[task])

    def learn(task):
        start = predict(model, task)
        target = torch.randn(start.shape[-1])
        model.train()
        for _ in range(8):
            optimizer.zero_grad()
            F.mse_loss(case.call(model, batches[task]), target.expand_as(start)).backward()
            optimizer.step()
        end = predict(model, task)
        assert (end - target).square().mean() < (start - target).square().mean()
        return end

    original, keys = predict(model, 0, switch=False), list(model.state_dict())
    assert maskedrl.convert(model, 2, **MODES[mode]) is model
    if mode == "pretrained":
        torch.testing.assert_close(predict(model, 0), original, atol=1e-6, rtol=1e-5)
    owned = {parameter for task in range(2) for parameter in maskedrl.task_parameters(model, task)}
    assert owned == {parameter for parameter in model.parameters() if parameter.requires_grad}

    optimizer = MaskedAdam(model.parameters(), lr=3e-3, weight_decay=0.1)
    learned = [learn(0), learn(1)]
    maskedrl.release(model, 1, fraction=0.5)
    learned[1] = predict(model, 1)
    learned.append(learn(maskedrl.add_task(model, density=0.2, optimizer=optimizer)))

    maskedrl.save(model, tmp_path / "model.safetensors")
    twins = [model, maskedrl.convert(case.build(), 2, seed=1, **MODES[mode])]
    maskedrl.load(twins[1], tmp_path / "model.safetensors")
    assert len(list(twins[1].parameters())) == len(list(model.parameters()))
    twins.append(copy.deepcopy(model))
    if not any(hasattr(module, "parametrizations") for module in model.modules()):  # PyTorch refuses those
        twins.append(pickle.loads(pickle.dumps(model)))
    for task, expected in enumerate(learned):
        for twin in twins:
            assert torch.equal(predict(twin, task), expected)
        plain, stock = maskedrl.export(model, task), case.build()
        assert list(plain.state_dict()) == keys
        assert not any(isinstance(module, maskedrl.nn.host.TaskModule) for module in plain.modules())
        stock.load_state_dict(plain.state_dict(), strict=True)
        for module in (plain, stock):
            torch.testing.assert_close(predict(module, task, switch=False), expected, atol=1e-4, rtol=1e-4)
    assert {name for row in maskedrl.summary(model).rows for name in row.names} >= set(keys)
