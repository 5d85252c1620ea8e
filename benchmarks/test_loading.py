"""Loading and windowing 1M and 10M steps of Walker2d's sizes, in episodes of 1000, in fresh processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

OBS_DIM, ACT_DIM, EPISODE = 17, 6, 1000


def write(path, steps):
    one = np.random.default_rng(0).random((EPISODE, OBS_DIM + ACT_DIM + 1), np.float32)
    episode = {
        "observations": one[:, :OBS_DIM],
        "actions": one[:, OBS_DIM:-1],
        "rewards": one[:, -1],
        "terminations": np.zeros(EPISODE, bool),
        "truncations": np.arange(EPISODE) == EPISODE - 1,
    }
    if path.suffix == ".minari":
        (path / "data").mkdir(parents=True)
        (path / "data/metadata.json").write_text(json.dumps({"total_steps": steps}))
        with h5py.File(path / "data/main_data.hdf5", "w") as file:
            for number in range(steps // EPISODE):
                file.create_group(f"episode_{number}").update(episode)
        return
    flat = {key: np.concatenate([rows] * (steps // EPISODE)) for key, rows in episode.items()}
    if path.suffix == ".npz":
        np.savez(path, **flat)
    else:
        with h5py.File(path, "w") as file:
            file.update(flat)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["hdf5", "npz", "minari"])
def test_loading(report, tmp_path, kind):
    paths = {steps: tmp_path / f"{steps}.{kind}" for steps in (10**6, 10**7)}
    for steps, path in paths.items():
        write(path, steps)

    sizes = np.array([4 * (OBS_DIM + ACT_DIM + 1) * steps for steps in paths])

    def measure(warm):
        """The median seconds and peak bytes for each size."""
        commands = [
            [sys.executable, "-m", "benchmarks.loading", path, str(2 * size * warm)]
            for path, size in zip(paths.values(), sizes, strict=True)
        ]
        outputs = [
            subprocess.check_output(command, cwd=Path(__file__).parents[1]) for command in commands * 3
        ]
        seconds, peak = np.median(np.array([out.split() for out in outputs], float).reshape(3, 2, 2), 0).T
        report(
            f"memory {'touched before' if warm else 'as it comes'}: 1M steps {seconds[0]:.2f} s; "
            f"10M steps {seconds[1]:.2f} s, {seconds[1] / seconds[0]:.1f} times that"
        )
        return seconds, peak

    (cold, peak), (warm, _) = measure(False), measure(True)
    shutil.rmtree(tmp_path)
    report("peak memory {:.2f} and {:.2f} times the fp32 data".format(*peak / sizes))
    assert cold[0] < 5
    assert warm[1] <= 12 * warm[0]
    assert (peak / sizes).max() < 2.5
