"""Write medium-quality Hopper, Walker2d and HalfCheetah datasets from public pretrained policies.

    python benchmarks/collect_medium.py POLICIES --out benchmarks/data

POLICIES is a folder with these actors, converted to .npz:

    hopper_zoo_sac       sac/Hopper-v3_1 of github.com/DLR-RM/rl-trained-agents (MIT, Antonin Raffin)
    walker2d_zoo_sac     sac/Walker2d-v3_1 of the same repository
    halfcheetah_ars2018  trained_policies/HalfCheetah-v1 of github.com/modestyachts/ARS
                         (BSD-2-Clause, Horia Mania, Aurelia Guy and Benjamin Recht)

Each file holds `obs_mean`, `obs_std`, `obs_clip`, `n_layers`, `w0`, `b0`, ... (out x in),
`activation` (tanh, relu or none), `output` (tanh or clip) and, to sample, `log_std` and `log_std_w`.
"""

import argparse
from pathlib import Path

import numpy as np

from maskedrl import data, envs
from maskedrl.errors import UserError

# dataset: (environment, policy file, sample from the policy, added noise)
RECIPES = {
    "hopper-medium": ("Hopper-v5", "hopper_zoo_sac", True, 0.0),
    "walker2d-medium": ("Walker2d-v5", "walker2d_zoo_sac", False, 0.4),
    "halfcheetah-medium": ("HalfCheetah-v5", "halfcheetah_ars2018", False, 0.1),
}
ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0), "none": lambda x: x}


class Actor:
    """A multilayer perceptron, sampled from its own Gaussian if given a generator."""

    def __init__(self, path: Path, rng: np.random.Generator | None) -> None:
        with np.load(path, allow_pickle=False) as file:
            self.arrays = dict(file)
        self.layers = [(self.arrays[f"w{i}"], self.arrays[f"b{i}"]) for i in range(self.arrays["n_layers"])]
        self.activation = ACTIVATIONS[str(self.arrays["activation"])]
        self.squash = self.arrays["output"] == "tanh"
        self.rng = rng
        self.__name__ = path.stem

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        arrays = self.arrays
        hidden = (observation.astype(np.float32) - arrays["obs_mean"]) / arrays["obs_std"]
        hidden = hidden.clip(-arrays["obs_clip"], arrays["obs_clip"])
        for weight, bias in self.layers[:-1]:
            hidden = self.activation(weight @ hidden + bias)
        weight, bias = self.layers[-1]
        action = weight @ hidden + bias
        if self.rng is not None:
            log_std = arrays["log_std"] + arrays["log_std_w"] @ hidden
            action = self.rng.normal(action, np.exp(log_std.clip(-20, 2)))
        return np.tanh(action) if self.squash else action


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policies", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="gets one Minari folder a dataset")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        for name in args.only:
            env_id, file, sampled, noise = RECIPES[name]
            actor = Actor(
                args.policies / f"{file}.npz", np.random.default_rng(args.seed) if sampled else None
            )
            out = envs.collect(
                actor,
                env_id,
                out=args.out / name,
                steps=args.steps,
                noise=noise,
                seed=args.seed,
                progress=True,
            )
            episodes = data.load(out)
            print(f"{out}: {len(episodes)} episodes, mean return {episodes.mean_return:.0f}")
    except (FileNotFoundError, UserError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
