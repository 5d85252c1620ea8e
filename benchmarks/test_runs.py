"""Long runs: killed at random, spread over two ranks, and watched for leaks. Needs Linux and two cores."""

import json
import random
import signal
import time

import numpy as np
import pytest

from tests.runs import finish, free_port, outcome, start, torchrun

KILLS = 5  # for each of the four variants
VQCD = {"base": 16, "mults": [1, 2], "hidden": 32, "codes": 32, "batch_size": 16, "mlp_batch_size": 32}
TRANSFORMER = {"width": 32, "hidden": 32, "batch_size": 16, "dropout": 0.1}
VARIANTS = {
    "vqcd": VQCD | {"steps": 100},
    "p2dt": TRANSFORMER | {"method": "p2dt", "steps": 250},
    "dt": TRANSFORMER | {"method": "dt", "steps": 250},
    "masks": TRANSFORMER | {"method": "p2dt", "strategy": "masks", "steps": 250},
}
# Prints the resident memory, in MiB, at each line of the log.
WATCHED = """
import resource, sys, maskedrl
from maskedrl.training.loop.keeper import Keeper

def log(self, line, log=Keeper.log):
    log(self, line)
    if line["event"] == "loss":
        with open("/proc/self/statm") as file:
            print(line["phase"], line["step"], int(file.read().split()[1]) * resource.getpagesize() / 2**20)

Keeper.log = log
maskedrl.train(*sys.argv[1:])
"""


@pytest.fixture
def configure(tmp_path):
    """Writes a config whose tasks have random data of Pendulum's sizes."""

    def write(tasks, **settings):
        entries = []
        for index in range(tasks):
            rng, data = np.random.default_rng(index), tmp_path / f"{index}.npz"
            arrays = {"observations": rng.normal(size=(4000, 3)), "actions": rng.uniform(-1, 1, (4000, 1))}
            np.savez(data, **arrays, rewards=rng.random(4000), timeouts=np.arange(4000) % 100 == 99)
            playing = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 10}}
            entries.append({"name": f"task{index}", "data": str(data), **playing})
        (path := tmp_path / "config.json").write_text(
            json.dumps({"episodes": 2, **settings, "tasks": entries})
        )
        return path

    return write


def succeed(*arguments):
    status, out, err = finish(start(*arguments), timeout=3600)
    assert status == 0, err
    return out


def lines_logged(run):
    """-1 before the folder exists."""
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else run.exists() - 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_kills(configure, tmp_path, report, variant):
    """Each kill comes a random time after a random line of the log; the first, during the first writes."""
    # Checkpoints come so often that many kills land in one.
    config = configure(3, **VARIANTS[variant], checkpoint_seconds=0.02, eval_every=40)
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    command = ("-m", "maskedrl", "train", config, "--out")
    succeed(*command, whole)
    expected, rng, places = outcome(whole), random.Random(variant), []
    total = len(expected["metrics"])
    for target in [0, *sorted(rng.sample(range(1, total - 2, 2), KILLS - 1))]:
        process = start(*command, cut)
        while lines_logged(cut) < target and process.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.1 if target else 0.01))
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        places.append(lines_logged(cut))
    succeed(*command, cut)
    assert outcome(cut) == expected
    report(f"{KILLS} kills, after lines {places} of {total}: same weights, scores and log")


def test_two_ranks(configure, tmp_path, report):
    """Whole commands, with their start-up, on the small preset's networks, for a fraction of its updates."""
    config, seconds = configure(4, steps=2000), {}
    for ranks, launcher in ((1, []), (2, torchrun(free_port(), "--nproc-per-node=2"))):
        began = time.perf_counter()
        succeed(*launcher, "-m", "maskedrl", "train", config, "--out", tmp_path / str(ranks))
        seconds[ranks] = time.perf_counter() - began
    assert outcome(tmp_path / "1") == outcome(tmp_path / "2")
    ratio = seconds[1] / seconds[2]
    report(f"four tasks: one rank {seconds[1]:.1f} s, two ranks {seconds[2]:.1f} s, {ratio:.2f}x, same bits")
    assert ratio >= 1.7


def test_memory_is_flat(configure, tmp_path, report):
    """100,000 updates of the smallest diffuser, with a checkpoint every second and 49 evaluations."""
    smallest = VQCD | {"base": 8, "mults": [1], "horizon": 2, "align_ratio": 0.002, "inverse_ratio": 0.002}
    config = configure(1, **smallest, steps=100_000, capacity=2, checkpoint_seconds=1, eval_every=2000)
    lines = [
        line.rsplit(maxsplit=2) for line in succeed("-c", WATCHED, config, tmp_path / "run").splitlines()
    ]
    memory = {int(step): float(size) for phase, step, size in lines if phase == "diffuser"}
    # By then every kind of work has run: updates, checkpoints and evaluations.
    settled = [size for step, size in memory.items() if step >= 5000]
    report(
        f"resident memory: {memory[5000]:.1f} MiB at update 5,000, {memory[100_000]:.1f} MiB at 100,000, "
        f"at most {max(settled):.1f} MiB"
    )
    assert max(settled) - settled[0] < 5
