"""Train the runs of experiments.toml that are still missing, and print the tables of docs/results.md.

    python -m benchmarks.experiments 'suites/*' 'diffuser/*'

It resumes, and two processes can take different rows. A row is its table's `every`, and then its own keys:

    config   a file in benchmarks/configs, without its suffix
    seeds    default [0]
    order    the tasks' numbers, in another order
    alone    one run for each task: the references for its table's forward transfer
    of       in place of `config`: play that finished row again, with other settings for acting
    release  with `of`: first free the weights below this magnitude, in a copy

Any other key is a setting. Under another method, a config keeps only its tasks and episodes.
"""

import argparse
import json
import shutil
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any

import maskedrl
from maskedrl.errors import UserError
from maskedrl.report import compare
from maskedrl.report.metrics import Spread
from maskedrl.training import Run

HERE = Path(__file__).parent
OWN_KEYS = {"config", "seeds", "order", "alone", "of", "release"}


@dataclass(frozen=True)
class Row:
    table: str
    name: str
    keys: Mapping[str, Any]
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / self.table / self.name

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.keys.items() if key not in OWN_KEYS}

    def configs(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Each run's folder and settings."""
        file = HERE / "configs" / f"{self.keys['config']}.toml"
        config = tomllib.loads(file.read_text(encoding="utf-8"))
        if self.keys.get("method", config["method"]) != config["method"]:
            config = {key: config[key] for key in ("tasks", "episodes")}
        tasks = [task | {"data": (file.parent / task["data"]).resolve()} for task in config["tasks"]]
        tasks = [tasks[number] for number in self.keys.get("order", range(len(tasks)))]
        for seed in self.keys.get("seeds", [0]):
            for part in [[task] for task in tasks] if self.keys.get("alone") else [tasks]:
                name = f"{part[0]['name']}-{seed}" if self.keys.get("alone") else str(seed)
                yield self.folder / name, config | self.settings | {"seed": seed, "tasks": part}

    def run(self, seeds: list[int] | None) -> None:
        if "of" not in self.keys:
            for folder, config in self.configs():
                if seeds is None or config["seed"] in seeds:
                    maskedrl.train(config, folder)
        elif not (self.folder / "scores.json").exists():
            played = self._replay()
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "scores.json").write_text(json.dumps(played))

    def _replay(self) -> dict[str, Any]:
        if not (self.root / self.keys["of"]).exists():
            raise UserError(f"{self.table}/{self.name} plays {self.keys['of']} again: run that row first.")
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(self.root / self.keys["of"] / "0", Path(scratch) / "run")
            editable = copy / "config.json"
            editable.write_text(json.dumps(json.loads(editable.read_bytes()) | self.settings))
            run, threshold = Run.open(copy), self.keys.get("release")
            freed = [run.release(task.name, threshold=threshold) for task in run.tasks if threshold]
            owned = sum(sum(part.owned.values()) for part in freed)
            scores = run.evaluate()
        shares = [100 * scores[task.name]["mean_return"] / task.data_return for task in run.tasks]
        return {"shares": shares, "released": sum(part.total for part in freed) / max(owned, 1)}

    def cells(self, references: list[Path]) -> dict[str, str] | None:
        """The row's figures by column, once all its runs are finished."""
        if "of" in self.keys:
            if not (self.folder / "scores.json").exists():
                return None
            played = json.loads((self.folder / "scores.json").read_bytes())
            return {
                "Each task": " / ".join(f"{share:.0f}" for share in played["shares"]),
                "Mean": f"{mean(played['shares']):.0f}",
                "Released": f"{played['released']:.0%}",
            }
        return (
            None if self.keys.get("alone") or not self.finished() else _figures(self.finished(), references)
        )

    def finished(self) -> list[Path]:
        """The runs' folders, or none while one of them is unfinished."""
        runs = dict(self.configs())
        for folder, config in runs.items():
            results = folder / "results.json"
            if not results.exists() or len(json.loads(results.read_bytes())["stages"]) < len(config["tasks"]):
                return []
        return list(runs)


def _figures(folders: list[Path], references: list[Path]) -> dict[str, str]:
    """In success where tasks have it, else in % of the data's return."""
    (suite,) = compare(folders, references)
    unit, digits = ("success", 2) if "success" in suite.units else ("data", 0)
    group = suite.groups[0].in_unit(unit)

    def show(figure: Spread | None, digits: int = digits) -> str:
        return "" if figure is None else f"{figure:.{digits}f}"

    def average(unit: str, digits: int) -> str:
        return show(group.in_unit(unit).average_performance, digits) if unit in suite.units else ""

    return {
        "Each task": " / ".join(map(show, group.final.values())),
        "Mean": show(group.average_performance),
        "Forgetting": show(group.forgetting, digits + 1) if any(group.forgetting.values) else "0",
        "Return": average("return", 0),
        "Normalised": average("normalized", 1),
        "Forward transfer": show(group.forward_transfer, 2),
        "Weights": show(group.costs["parameters"], 0),
        "CPU seconds": show(group.costs["cpu_seconds"], 0),
    }


def tables(plan: list[Row]) -> Iterator[str]:
    """Markdown, without unfinished rows and empty columns."""
    for table, members in groupby(plan, lambda row: row.table):
        members = list(members)
        references = [folder for row in members if row.keys.get("alone") for folder in row.finished()]
        lines = [{table: row.name} | cells for row in members if (cells := row.cells(references))]
        if columns := [key for line in lines[:1] for key in line if any(each[key] for each in lines)]:
            yield f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
            yield from (f"| {' | '.join(line[key] for key in columns)} |" for line in lines)


def rows(root: Path) -> list[Row]:
    plan = tomllib.loads((HERE / "experiments.toml").read_text(encoding="utf-8"))
    return [
        Row(table, name, entries.get("every", {}) | keys, root)
        for table, entries in plan.items()
        for name, keys in entries.items()
        if name != "every"
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="TABLE/ROW", help="patterns of the rows to run")
    parser.add_argument(
        "--runs", type=Path, default=Path("benchmarks/runs/experiments"), help="default: %(default)s"
    )
    parser.add_argument("--seeds", type=int, nargs="+", help="only these of a row's seeds")
    args = parser.parse_args()
    plan = rows(args.runs)
    try:
        for row in plan:
            if any(fnmatch(f"{row.table}/{row.name}", pattern) for pattern in args.rows):
                row.run(args.seeds)
        print(*tables(plan), sep="\n")
    except UserError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
