"""One action against the number of sampling steps, as in the paper's Table 4.

The whole of `Policy.act` is timed: encoder, guided sampling, inverse model and decoder. As in that table,
there are six tasks of Ant-dir's sizes. The weights are untrained, which does not change the work.
"""

from functools import partial

import numpy as np
import pytest

from benchmarks.timing import machine, time_in_turn
from maskedrl.training import METHODS, Policy, load_config
from maskedrl.training.core.tasks import TaskInfo

TASKS, OBS_DIM, ACT_DIM = 6, 27, 8
# Seconds an action, by sampling steps. 200 is DDPM, and the others are DDIM at a stride of 200 / steps.
TABLE_4 = {200: 5.73, 100: 2.88, 50: 1.41, 25: 0.71, 20: 0.58, 10: 0.29}
TABLE_4_MACHINE = "an RTX 3090 or A10 with a Xeon Gold 6230, and a model of unpublished size"


def policies(preset):
    """By sampling steps, the preset's own among them. All share one model."""
    tasks = [
        TaskInfo(
            name=str(task),
            obs_dim=OBS_DIM,
            act_dim=ACT_DIM,
            observation_keys=(),
            action_low=(-1,) * ACT_DIM,
            action_high=(1,) * ACT_DIM,
            data_return=0,
            data_digest="",
        )
        for task in range(TASKS)
    ]
    config = load_config({"preset": preset, "tasks": [{"name": task.name, "data": "-"} for task in tasks]})
    method, found = METHODS[config.method](config, tasks), {}
    for steps in sorted({*TABLE_4, config.sampling_steps}, reverse=True):
        sampler = "ddpm" if steps == config.diffusion_steps else "ddim"
        method.config = load_config(config, sampler=sampler, sampling_steps=steps)
        found[steps] = Policy(method, TASKS - 1)
    return found


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_sampling_steps(benchmark, report, preset):
    observation = np.linspace(-1, 1, OBS_DIM)
    acts = {steps: partial(policy.act, observation) for steps, policy in policies(preset).items()}
    assert all(np.isfinite(act()).all() for act in acts.values())

    seconds = time_in_turn(acts)
    benchmark.extra_info.update(median_seconds=seconds, table_4_seconds=TABLE_4)
    benchmark.pedantic(acts[10], rounds=5, warmup_rounds=1)

    def cells(table, steps):
        return f"{1000 * table[steps]:>10.1f} ms{table[200] / table[steps]:>8.2f}x" if steps in table else ""

    report(f"maskedrl: {machine()}")
    report(f"Table 4, as context only: {TABLE_4_MACHINE}")
    report(f"{'steps':<9}{'maskedrl':>13}{'speed-up':>9}{'Table 4':>13}{'speed-up':>9}")
    for steps in seconds:
        name = f"{'DDPM' if steps == 200 else 'DDIM'} {steps}"
        report(f"{name:<9}{cells(seconds, steps)}{cells(TABLE_4, steps)}")
    assert seconds[10] < seconds[50] < seconds[200]
