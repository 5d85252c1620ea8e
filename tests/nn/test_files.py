import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import maskedrl
from maskedrl.errors import UserError
from maskedrl.nn.archive import read_archive, write_archive
from tests.nn.models import mlp, normed_mlp, outputs


def other_width():
    model = mlp()
    model[0] = nn.Linear(13, 32)  # the same shape of bits
    return maskedrl.convert(model, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: maskedrl.convert(mlp(), 1), "1 tasks"),
        (lambda: maskedrl.convert(mlp(), 3, pretrained=True), "task_base_weight is only in the file"),
        (lambda: maskedrl.convert(mlp(), 2, read_earlier=True), "read_earlier"),
        (lambda: maskedrl.convert(normed_mlp(), 2), "only in the file"),
        (other_width, r"\[32, 13\]"),
    ],
)
def test_a_file_of_another_model_raises_and_changes_nothing(build, message, tmp_path):
    maskedrl.save(build(), tmp_path / "other")
    model = maskedrl.convert(mlp(), 2)
    before = outputs(model, 1)
    with pytest.raises(UserError, match=message):
        maskedrl.load(model, tmp_path / "other")
    assert maskedrl.count_tasks(model) == 2
    assert torch.equal(outputs(model, 1), before)


def test_missing_cut_foreign_and_newer_files_raise(tmp_path):
    model = maskedrl.convert(mlp(), 2)
    maskedrl.save(model, tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-9])
    save_file(model.state_dict(), tmp_path / "foreign")
    save_file({}, tmp_path / "newer", {"maskedrl": json.dumps({"format": 2})})
    for name in ("missing", "cut", "foreign", "newer"):
        with pytest.raises(UserError, match=name):
            maskedrl.load(model, tmp_path / name)


def test_every_flipped_byte_is_refused(tmp_path):
    model, path = maskedrl.convert(nn.Linear(4, 2), 2), tmp_path / "model"
    maskedrl.save(model, path)
    content = path.read_bytes()
    for place, byte in enumerate(content):
        path.write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        with pytest.raises(UserError):
            maskedrl.load(model, path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state, header: header.update(active=2),
        lambda state, header: header.update(tasks="2"),
        lambda state, header: header.update(masked=[]),
        lambda state, header: state["task1_weight_bits"].bitwise_or_(1 << 40),
        lambda state, header: state["task1_weight_bits"].fill_(15),
    ],
)
def test_impossible_contents_are_refused_despite_a_right_checksum(spoil, tmp_path):
    model = maskedrl.convert(nn.Linear(4, 2), 2)
    maskedrl.save(model, tmp_path / "model")
    state, header = read_archive(tmp_path / "model")
    spoil(state, header)
    write_archive(tmp_path / "spoilt", state, header)
    with pytest.raises(UserError, match="does not fit"):
        maskedrl.load(model, tmp_path / "spoilt")


def test_half_precision_and_emptied_tasks_round_trip(tmp_path):
    model, twin = (maskedrl.convert(normed_mlp().bfloat16(), 2) for _ in range(2))
    maskedrl.release(model, 0, fraction=1)
    maskedrl.save(model, tmp_path / "model")
    maskedrl.load(twin, tmp_path / "model")
    assert all(torch.equal(outputs(twin, task), outputs(model, task)) for task in range(2))


@pytest.mark.parametrize("assign", [False, True])
def test_a_plain_state_dict_carries_added_tasks_and_released_masks(assign):
    model, twin = maskedrl.convert(normed_mlp(), 2), maskedrl.convert(normed_mlp(), 2, seed=1)
    maskedrl.release(model, 0, fraction=0.5)
    maskedrl.add_task(model)
    twin.load_state_dict(dict(model.state_dict()), assign=assign)
    assert all(torch.equal(outputs(twin, task), outputs(model, task)) for task in range(3))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda layer: {key: value.half() for key, value in layer.state_dict().items()}, "int64"),
        (lambda layer: maskedrl.convert(nn.Linear(12, 5, bias=False), 3).state_dict(), "another model's"),
        (lambda layer: {"task1_weight": torch.ones(3)}, "do not fit"),
        (lambda layer: nn.Linear(12, 4).state_dict(), "before converting"),
    ],
)
def test_a_state_dict_that_does_not_fit_raises_and_spares_the_layer(state, message):
    layer = maskedrl.convert(nn.Linear(12, 4), 2)
    before = outputs(layer, 1)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state(layer), strict=False)
    assert torch.equal(outputs(layer, 1), before)
    assert maskedrl.count_tasks(layer) == 2
