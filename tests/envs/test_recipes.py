import tomllib
from pathlib import Path

import pytest

from maskedrl import data
from maskedrl.cli import main
from maskedrl.envs import BUILTIN_POLICIES
from maskedrl.envs.recipes import read_suite
from maskedrl.training import load_config

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
RECIPES = """
[toy]
first = { policies = [{ policy = "hopper-medium" }], steps = 5 }
second = { env = "Countdown-v0", steps = 9, policies = [{ policy = "actor.npz", noise = 0.1 }] }
"""


@pytest.fixture
def collect(tmp_path, countdown, capsys):
    def run(*arguments, text=RECIPES):
        (tmp_path / "r.toml").write_text(text)
        status = main(["collect", str(tmp_path / "r.toml"), "--out", str(tmp_path / "out"), *arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_a_suite_is_collected_once(collect, actor_file, tmp_path):
    assert collect("--suite", "toy", "--actors", str(actor_file().parent))[0] == 0
    assert [len(data.load(tmp_path / "out" / name).actions) for name in ("first", "second")] == [5, 9]
    status, said = collect("--suite", "toy")
    assert (status, said.count("already there")) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ([], RECIPES, "--suite: toy"),
        (["--suite", "toy"], RECIPES, "not shipped"),
        (["--suite", "toy", "--steps", "3"], RECIPES, "--steps belongs in"),
        (["--suite", "toy"], RECIPES.replace("noise", "nois"), "second.policies.0.nois"),
        (["--suite", "toy"], RECIPES.replace("0.1", "-1"), "standard deviation"),
        (["--suite", "toy"], RECIPES.replace("steps = 9", "steps = 9, successes = 1"), "not both"),
        (["--suite", "toy"], RECIPES.replace("first", '"../first"'), "pattern"),
        (["--suite", "toy"], "[toy", "Cannot read"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_collected(collect, tmp_path, arguments, text, message):
    status, said = collect(*arguments, text=text)
    assert status == 2
    assert message in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_each_benchmark_config_is_valid_and_plays_where_its_data_was_made(path):
    tasks = load_config(path).tasks
    assert all(task.env for task in tasks)
    if path.stem in tomllib.loads((BENCHMARKS / "recipes.toml").read_text()):
        made = [
            (name, recipe.env or BUILTIN_POLICIES[recipe.policies[0].policy].env_id, recipe.env_kwargs)
            for name, recipe in read_suite(BENCHMARKS / "recipes.toml", path.stem).items()
        ]
        assert [(Path(task.data).name, task.env, task.env_kwargs) for task in tasks] == made
