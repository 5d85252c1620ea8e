"""P2DT's Table 1 at the `small` size, each task alone, and what does the retaining.

    python benchmarks/p2dt_table.py benchmarks/data --work benchmarks/runs/p2dt --out p2dt.json

The data folder holds the suite locomotion-medium. Each finished stage is kept in --work under a hash of the
settings that it depends on, so the script resumes, and runs that begin alike share those stages. A run is
still, to the bit, what `maskedrl.train` gives. Delete --work if the code or the data has changed.
"""

import argparse
import hashlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from safetensors.torch import load_file, save_file

from maskedrl.data import Episodes
from maskedrl.errors import UserError
from maskedrl.training import METHODS, Config, TaskConfig, load_config
from maskedrl.training.acting.evaluation import evaluate
from maskedrl.training.core.seeds import derive_seed
from maskedrl.training.core.tasks import TaskInfo, open_task
from maskedrl.training.loop.trainer import Trainer

ENVS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
HA, HO, W = ENVS
ORDERS = [(HA, HO, W), (W, HO, HA), (W, HA, HO)]
ALONE = [(name,) for name in ENVS]
UNUSED_BY_FIRST_TASK = {"penalty", "shared_lr"}

Record = dict[str, Any]


@cache
def _open(task: str) -> tuple[TaskInfo, Episodes]:
    return open_task(TaskConfig.model_validate_json(task))


# name: (settings beyond the preset, task orders)
VARIANTS: dict[str, tuple[dict[str, Any], Sequence[tuple[str, ...]]]] = {
    "P2DT": ({"method": "p2dt"}, ORDERS + ALONE),
    "DT": ({"method": "dt"}, ORDERS + ALONE),
    "P2DT with masks": ({"method": "p2dt", "strategy": "masks"}, ORDERS[:1]),
    "no prompts": ({"method": "p2dt", "prompt_length": 0}, ORDERS[:1]),
    "no penalty": ({"method": "p2dt", "penalty": 0}, ORDERS[:1]),
    "neither": ({"method": "p2dt", "prompt_length": 0, "penalty": 0}, ORDERS),
    "frozen blocks": ({"method": "p2dt", "shared_lr": 0}, ORDERS[:1]),
}


@dataclass(frozen=True)
class Stage:
    """Learning task number `index` of `config`, after those before it."""

    config: Config
    index: int
    work: Path

    @property
    def needs(self) -> Config:
        """`config` without the later tasks, which matter only to masks."""
        if self.config.strategy == "masks":
            return self.config
        return self.config.model_copy(update={"tasks": self.config.tasks[: self.index + 1]})

    def path(self, suffix: str) -> Path:
        settings = self.needs.model_dump_json(exclude=None if self.index else UNUSED_BY_FIRST_TASK)
        name = hashlib.sha256(settings.encode()).hexdigest()[:16]
        return self.work / f"{name}-{self.index}{suffix}"

    def record(self) -> Record | None:
        return json.loads(self.path(".json").read_bytes()) if self.path(".json").exists() else None

    def run(self) -> None:
        config, task = self.needs, self.config.tasks[self.index]
        infos, datasets = zip(*(_open(task.model_dump_json()) for task in config.tasks), strict=True)
        method = METHODS[config.method](config, infos)
        if self.index:
            before = replace(self, index=self.index - 1)
            method.load_state_dict(method.state_dict() | load_file(before.path(".safetensors")))
        start = time.process_time()
        for phase in method.phases(self.index, datasets[self.index], config.steps):
            loss = Trainer(phase, derive_seed(config.seed, task.name, phase.name)).run()
        seconds = time.process_time() - start
        method.learned += 1
        record = {"loss": loss, "seconds": seconds, "data_return": infos[self.index].data_return}
        self.work.mkdir(parents=True, exist_ok=True)
        save_file(method.state_dict(), self.path(".safetensors"))
        _write(self.path(".json"), json.dumps({**record, "scores": evaluate(method, config)}))


def stages(settings: Mapping[str, Any], order: Sequence[str], data: Path, work: Path) -> list[Stage]:
    tasks = [{"name": name, "data": data / f"{name}-medium", "env": ENVS[name]} for name in order]
    config = load_config({**settings, "tasks": tasks})
    return [Stage(config, index, work) for index in range(len(order))]


def summarize(run: Sequence[Stage]) -> Record | None:
    """A finished run, with one number for each task in its order."""
    records = [record for stage in run if (record := stage.record())]
    if len(records) < len(run):
        return None
    names = [task.name for task in run[0].config.tasks]
    final = [records[-1]["scores"][name] for name in names]
    columns = {
        "data_return": [record["data_return"] for record in records],
        "return_when_learned": [r["scores"][n]["mean_return"] for r, n in zip(records, names, strict=True)],
        "final_return": [score["mean_return"] for score in final],
        "final_std": [score["std_return"] for score in final],
        "final_score": [score["normalized_score"] for score in final],
        "training_seconds": [record["seconds"] for record in records],
    }
    rounded = {key: [round(value, 1) for value in values] for key, values in columns.items()}
    return {"order": names, "seed": run[0].config.seed, **rounded}


def table(runs: Sequence[Record]) -> Iterator[str]:
    """Markdown rows of means over seeds, with the standard deviation between seeds."""

    def cell(values: Sequence[float], digits: int) -> str:
        return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")

    def share(run: Record, key: str) -> float:
        return 100 * mean(ours / data for ours, data in zip(run[key], run["data_return"], strict=True))

    groups: dict[tuple[str, str], list[Record]] = {}
    for run in runs:
        groups.setdefault((run["variant"], ", ".join(run["order"])), []).append(run)
    yield "| Variant | Order | Seeds | Final scores | % of data when learned | % of data at the end |"
    yield "|---|---|---|---|---|---|"
    for (variant, order), group in groups.items():
        scores = " / ".join(
            cell(task, 1) for task in zip(*(run["final_score"] for run in group), strict=True)
        )
        shares = (
            cell([share(run, key) for run in group], 0) for key in ("return_when_learned", "final_return")
        )
        yield f"| {variant} | {order} | {len(group)} | {scores} | {' | '.join(shares)} |"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)


def _save(path: Path, plan: Sequence[tuple[str, list[Stage]]]) -> list[Record]:
    runs = [{"variant": variant, **summary} for variant, run in plan if (summary := summarize(run))]
    settings = {variant: run[0].config.model_dump(exclude={"tasks", "seed"}) for variant, run in plan}
    _write(path, json.dumps({"format": 1, "settings": settings, "runs": runs}, indent=1))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="keeps each finished stage")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--more-seeds", type=int, nargs="*", default=[2], help="for the first order only")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--limit", type=int, help="stop after this many new stages, with status 3")
    args = parser.parse_args()
    try:
        plan = [
            (name, stages({**settings, "seed": seed, "episodes": args.episodes}, order, args.data, args.work))
            for seed in dict.fromkeys(args.seeds + args.more_seeds)
            for name, (settings, orders) in VARIANTS.items()
            for order in orders
            if seed in args.seeds or order == ORDERS[0]
        ]
        pending = (stage for _, run in plan for stage in run if stage.record() is None)
        for done, stage in enumerate(pending):
            if done == args.limit:
                parser.exit(3, "Stages remain. Run the same command again.\n")
            stage.run()
            _save(args.out, plan)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print(*table(_save(args.out, plan)), sep="\n")


if __name__ == "__main__":
    main()
