"""Run folders with scores of the test's choosing, and no weights."""

import json

import numpy as np


def played(score, success=False, normalized=False):
    """`score` is the return, and also the other scores that are asked for."""
    return {
        "mean_return": score,
        "normalized_score": score if normalized else None,
        "success": score if success else None,
        "returns": [score, score],
    }


def write_run(folder, scores, *, names=None, tasks=(), curves=None, kinds=("normalized",), **settings):
    """`scores[task][stage]`, with None for a task not played. `tasks` and `curves` are by task name."""
    names, flags = names or [f"task{index}" for index in range(len(scores))], dict.fromkeys(kinds, True)
    plain = {"env": "Made-v0", "env_kwargs": {}, "steps": None, "data_return": 50.0}
    entries = [{"name": name, "data_digest": name, **plain, **dict(tasks).get(name, {})} for name in names]
    settings = {"method": "vqcd", "strategy": "masks", "seed": 0, "steps": 1000, "tasks": entries} | settings
    cost = {"steps": 1000, "seconds": 2.0, "cpu_seconds": 3.0, "threads": 2, "peak_resident_bytes": 2**29}
    stages, lines = [], []
    for name, column in zip(names, zip(*scores, strict=True), strict=False):
        found = {task: played(s, **flags) for task, s in zip(names, column, strict=True) if s is not None}
        stages.append({"task": name, "phases": {"policy": cost}, "scores": found})
        place = {"task": name, "phase": "policy"}
        for step in range(200, 1001, 200):
            lines.append({"event": "loss", **place, "step": step, "loss": np.exp(-step / 300)})
        for step, score in (curves or {}).get(name, {}).items():
            lines.append({"event": "evaluation", **place, "step": step, **played(score, **flags)})
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "tasks": entries, "settings": settings}))
    (folder / "results.json").write_text(json.dumps({"format": 1, "parameters": 12345, "stages": stages}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
