import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.training import TaskConfig, VQCDConfig, load_config

ROOT = Path(__file__).resolve().parents[2]
TASK = {"name": "a", "data": "a.npz"}


def test_paper_preset_is_table_3():
    config = load_config({"preset": "paper", "tasks": [TASK]})
    table = {"hidden": 256, "commitment": 0.25, "max_sq_norm": 3, "codes": 512, "state_latents": 10}
    table |= {"action_latents": 5, "code_dim": 2, "mlp_lr": 1e-3, "mlp_lr_decay": 0.1, "horizon": 8}
    table |= {"lr": 3e-4, "target_return": 0.95, "condition_dropout": 0.25, "diffusion_steps": 200}
    table |= {"sampling_steps": 10, "guidance": 1.2, "sampler": "ddim", "batch_size": 32, "discount": 0.99}
    assert config.model_dump(include=set(table)) == table
    assert (config.target, config.steps, config.lr_decay) == ("noise", 500_000, 1)


def test_overrides_beat_the_config_which_beats_the_preset():
    config = load_config({"base": 48, "seed": 1, "tasks": [TASK]}, seed=2)
    assert (config.preset, config.target, config.base, config.seed) == ("small", "clean", 48, 2)
    assert load_config(config) == config
    assert load_config(VQCDConfig(base=48, seed=2, tasks=[TaskConfig(**TASK)])) == config


def test_ddpm_takes_every_step_unless_told_otherwise():
    assert load_config({"sampler": "ddpm", "tasks": [TASK]}).sampling_steps == 200
    assert load_config({"sampler": "ddpm", "diffusion_steps": 50, "tasks": [TASK]}).sampling_steps == 50
    assert load_config({"sampler": "ddpm", "sampling_steps": 7, "tasks": [TASK]}).sampling_steps == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_paths_relative_to_it(tmp_path, monkeypatch, encoding):
    text = 'steps = 5\n[[tasks]]\nname = "é"\ndata = "../d/a.npz"\n'
    text += '[[tasks]]\nname = "b"\ndata = "minari:x/y-v0"\n'
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "a.toml").write_text(text, encoding=encoding, newline="\r\n")
    monkeypatch.chdir(tmp_path)
    first, second = load_config("configs/a.toml").tasks
    assert (first.name, Path(first.data)) == ("é", tmp_path.resolve() / "d" / "a.npz")
    assert second.data == "minari:x/y-v0"


def test_windows_paths(tmp_path):
    def load(value):
        (tmp_path / "a.toml").write_text(f'[[tasks]]\nname = "a"\ndata = {value}\n')
        return Path(load_config(tmp_path / "a.toml").tasks[0].data)

    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.npz").touch()
    assert load(r"'data\train.npz'") == tmp_path.resolve() / "data" / "train.npz"
    for value in (r'"data\train.npz"', r'"data\hopper.npz"', r'"C:\Users\me"'):
        with pytest.raises(UserError, match="single quotes"):
            load(value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"setps": 5}, "setps: unknown key. Did you mean 'steps'?"),
        ({"tasks": [{**TASK, "envv": "x"}]}, "tasks[0].envv: unknown key. Did you mean 'env'?"),
        ({"tasks": [{**TASK, "seed": 1}]}, "Put it above the first [[tasks]]"),
        ({"tasks": [{"name": "a"}]}, "tasks[0].data: this key is required"),
        ({"tasks": [TASK, TASK]}, "two tasks are named 'a'"),
        ({"tasks": [{**TASK, "name": ""}]}, "tasks[0].name"),
        ({"tasks": [{**TASK, "name": "a\nb"}]}, "printable"),
        ({"tasks": [{**TASK, "env_kwargs": {"g": 1}}]}, "without env"),
        ({"tasks": []}, "at least one"),
        ({"tasks": TASK}, "tasks: must be a list"),
        ({"method": "vq-cd"}, "Did you mean 'vqcd'?"),
        ({"method": "p2dt", "guidance": 1.5}, "guidance: this is a setting of vqcd only"),
        ({"method": "VQCD"}, "Did you mean 'vqcd'?"),
        ({"preset": "big"}, "'small' or 'paper'"),
        ({"sampler": "DDIM"}, "sampler: must be 'ddim' or 'ddpm', not 'DDIM'. Did you mean 'ddim'?"),
        ({"capacity": 0}, "capacity: "),
        ({"horizon": 1}, "horizon: "),
        ({"steps": 0}, "steps: "),
        ({"steps": True}, "steps: "),
        ({"steps": "10"}, "steps: "),
        ({"lr": float("nan")}, "lr: "),
        ({"sampling_steps": 201}, "at most diffusion_steps"),
        ({"condition_dropout": 0, "guidance": 1.2}, "set guidance = 1"),
    ],
)
def test_mistakes_name_the_key(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config({"tasks": [TASK], **changes})


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), (b"steps = ", "not a valid"), (b"s\xe9 = 1", "UTF-8")]
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.toml")


@given(
    key=st.sampled_from(sorted(VQCDConfig.model_fields)) | st.text(),
    value=st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists),
)
def test_any_setting_is_accepted_or_explained(key, value):
    try:
        config = load_config({"tasks": [TASK], key: value})
    except UserError:
        return
    assert load_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    "path", sorted((ROOT / "benchmarks" / "configs").glob("*.toml")), ids=lambda p: p.name
)
def test_shipped_configs_load(path):
    assert all(task.env for task in load_config(path).tasks)


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert not [
        key for key in (*VQCDConfig.model_fields, *TaskConfig.model_fields) if f"`{key}`" not in manual
    ]
