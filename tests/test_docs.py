"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from markdown_it import MarkdownIt

import maskedrl
from maskedrl import envs
from maskedrl.cli.parser import build_parser
from maskedrl.envs.recipes import read_suite
from maskedrl.training import load_config
from maskedrl.training.learners.vqcd.config import SMALL

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def a_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    return {"model": model, "loaders": [[]] * 4}


def a_training_loop():
    model, z = a_model()["model"], torch.randn(8, 2, requires_grad=True)

    def train(model, optimizer):
        model(torch.randn(4, 64)).sum().backward()
        optimizer.step()

    return {
        "model": model,
        "train": train,
        "evaluate": lambda model: model(torch.randn(4, 64)),
        "tasks": range(2),
        "shared": list(model.parameters()),
        "fisher": {parameter: torch.ones_like(parameter) for parameter in model.parameters()},
        "strength": 0.5,
        "z": z,
        "task_loss": z.sum(),
    }


def a_policy():
    sys.modules["my_module"] = SimpleNamespace(act=lambda observation: [0.0])
    return {"policy": SimpleNamespace(reset=lambda seed: None, act=lambda states, reward: states[:, :3])}


def a_dataset():
    envs.collect("hopper-medium", out="data/hopper", steps=1500)
    return {}


def two_runs():
    tasks = [{"name": "hopper", "data": "data/hopper", "env": "Hopper-v5"}]
    a_dataset()
    for seed, name in enumerate("ab"):
        maskedrl.train({"seed": seed, "episodes": 1, "tasks": tasks}, f"runs/{name}")
    return {}


# What a page's examples leave to the reader. Each makes its files, and returns its names.
GIVEN = {
    "layers": a_model,
    "optimizer": a_training_loop,
    "data": a_policy,
    "training": a_dataset,
    "report": two_runs,
}


@pages_with("python")
def test_python_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SMALL, "steps", 2)
    monkeypatch.setitem(sys.modules, "my_module", None)
    given = GIVEN.get(page.stem, dict)()
    names = {"__name__": __name__, **given}
    for example in blocks(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    assert names.keys() - given.keys() - {"__name__", "__builtins__"}


@pages_with("toml")
def test_toml_examples_are_accepted(page, tmp_path):
    file = tmp_path / "example.toml"
    for example in blocks(page, "toml"):
        if example.startswith("["):
            file.write_text(example)
            assert read_suite(file, *tomllib.loads(example))
        else:
            file.write_text(example if "[[tasks]]" in example else f'{example}[[tasks]]\nname="a"\ndata="a"')
            assert load_config(file).method == tomllib.loads(example)["method"]


@pages_with("sh", "bash")
def test_commands_parse_and_name_files_that_exist(page):
    for line in "\n".join(blocks(page, "sh", "bash")).splitlines():
        words = shlex.split(line, comments=True)
        if "maskedrl" in words:
            assert build_parser().parse_args(words[words.index("maskedrl") + 1 :])
        sources = [word for word in words if re.fullmatch(r"(benchmarks|scripts)/.*\.(py|toml)", word)]
        assert not [source for source in sources if not (ROOT / source).exists()]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    links = [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]
    for path, _, anchor in (link.partition("#") for link in links if "://" not in link):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
