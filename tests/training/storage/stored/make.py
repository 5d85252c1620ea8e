"""Made the runs beside it: `python -m tests.training.storage.stored.make`, from the repository's root.

They stand for what users have on disk, so do not make them again to mend a test. When the format must change,
raise its number, keep reading these, and add runs of the new format.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import maskedrl

HERE = Path(__file__).resolve().parent
# At temperature 0 no action depends on torch's random numbers.
VQCD = {"base": 8, "mults": [1], "horizon": 2, "hidden": 16, "codes": 32, "temperature": 0.0}
VQCD |= {"state_latents": 2, "action_latents": 2, "batch_size": 16, "mlp_batch_size": 16}
P2DT = {"method": "p2dt", "width": 8, "hidden": 8, "prompt_length": 2, "max_timestep": 8, "fisher_batches": 2}
SIZES = {"first": (3, 1), "second": (2, 2)}


def actions(run, task):
    """Three steps of two episodes."""
    policy = maskedrl.load_policy(run, task)
    observations = np.sin(np.arange(6.0 * policy.task.obs_dim)).reshape(3, 2, -1)
    return np.stack([policy.act(step, reward=0.5) for step in observations])


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed, (name, (obs_dim, act_dim)) in enumerate(SIZES.items()):
            states = np.random.default_rng(seed).normal(size=(120, obs_dim))
            arrays = {
                "observations": states,
                "actions": np.tanh(states[:, :act_dim]),
                "rewards": states[:, 0],
            }
            np.savez(f"{name}.npz", **arrays, timeouts=np.arange(120) % 8 == 7)
        tasks = [{"name": name, "data": f"{name}.npz"} for name in SIZES]
        for method, settings in (("vqcd", VQCD), ("p2dt", P2DT)):
            run = HERE / f"format1-{method}"
            for count in (1, 2):  # so that the second task is an appended one
                maskedrl.train(settings | {"steps": 300, "capacity": 3, "tasks": tasks[:count]}, run)
            (run / ".maskedrl-lock").unlink(missing_ok=True)
            for path in run.glob("*.json"):
                path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
            expected = {name: actions(run, name).tolist() for name in SIZES}
            (run / "actions.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
