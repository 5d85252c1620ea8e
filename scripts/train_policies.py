"""Train the built-in linear policies by augmented random search (Mania, Guy and Recht, 2018; V2-t).

These commands, run in the repository's root with Gymnasium 1.4.0 and MuJoCo 4.2.0, made the shipped weights:

    python scripts/train_policies.py hopper-medium --seed 0 --iterations 300
    python scripts/train_policies.py walker2d-medium --seed 0 --iterations 140
    python scripts/train_policies.py halfcheetah-medium --seed 2 --iterations 26

The iterations were picked for a medium return that holds up under noise.

Every iteration is seeded and saved in --state, so a search that is stopped and started again ends
with the same weights; empty that folder after changing SEARCHES. The search adds action noise, which
makes the gait tolerate the errors of a policy cloned from it.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from maskedrl import envs


@dataclass(frozen=True)
class Search:
    env_id: str
    step_size: float
    perturbation: float
    directions: int
    elite: int
    horizon: int
    # Taken off every reward: with its whole survival bonus, the robot learns to stand still.
    reward_shift: float
    noise: float = 0.1
    # Times the torso's squared pitch: nothing else stops the cheetah from risking a somersault.
    pitch_cost: float = 0.0


SEARCHES = {
    "hopper-medium": Search("Hopper-v5", 0.015, 0.025, 8, 4, 600, 0.8),
    "walker2d-medium": Search("Walker2d-v5", 0.025, 0.025, 16, 8, 500, 0.8),
    "halfcheetah-medium": Search("HalfCheetah-v5", 0.02, 0.03, 12, 6, 400, 0.0, noise=0.2, pitch_cost=15.0),
}


def standardizer(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation from the (3, obs_dim) sums of x^0, x^1 and x^2."""
    mean, square = moments[1:] / moments[0]
    return mean, np.sqrt(square - mean**2)


def play(
    env: gym.Env, search: Search, weight: np.ndarray, moments: np.ndarray, seed: int
) -> tuple[float, np.ndarray]:
    """One noisy episode's shifted return and observations."""
    mean, std = standardizer(moments)
    noise = np.random.default_rng(seed).normal(0, search.noise, (search.horizon, len(weight)))
    observation, _ = env.reset(seed=seed)
    total, seen = 0.0, []
    for error in noise:
        seen.append(observation)
        action = ((weight @ ((observation - mean) / std)).clip(-1, 1) + error).clip(-1, 1)
        observation, reward, terminated, _, _ = env.step(action)
        total += float(reward) - search.reward_shift - search.pitch_cost * min(observation[1] ** 2, 1)
        if terminated:
            break
    return total, np.array(seen)


def iterate(
    env: gym.Env, search: Search, weight: np.ndarray, moments: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, str]:
    """One update: the new weight and moments, and a line for the log."""
    deltas = rng.standard_normal((search.directions, *weight.shape))
    # Both signs of a direction meet the same start and noise, so their difference is the direction's doing.
    episodes = [
        play(env, search, weight + sign * search.perturbation * delta, moments, int(seed))
        for delta, seed in zip(deltas, rng.integers(2**31, size=search.directions), strict=True)
        for sign in (1, -1)
    ]
    returns = np.array([total for total, _ in episodes]).reshape(-1, 2)
    elite = np.argsort(-returns.max(1))[: search.elite]
    gain = (returns[elite, 0] - returns[elite, 1]) / returns[elite].std()
    seen = np.concatenate([observations for _, observations in episodes])
    return (
        weight + search.step_size / search.elite * np.tensordot(gain, deltas[elite], 1),
        moments + [(seen**power).sum(0) for power in range(3)],
        f"shifted return {returns.mean():.0f}, length {len(seen) / len(episodes):.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SEARCHES)
    parser.add_argument("--iterations", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state", type=Path, default=Path("runs/search"), help="folder of checkpoints")
    parser.add_argument("--out", type=Path, default=Path("maskedrl/envs/weights"), help="gets NAME.json")
    args = parser.parse_args()

    search = SEARCHES[args.name]
    env = envs.make(search.env_id).unwrapped
    (obs_dim,), (act_dim,) = env.observation_space.shape, env.action_space.shape
    weight, moments = np.zeros((act_dim, obs_dim)), np.outer([1.0, 0.0, 1.0], np.ones(obs_dim))
    args.state.mkdir(parents=True, exist_ok=True)
    for iteration in range(args.iterations):
        checkpoint = args.state / f"{args.name}-{args.seed}-{iteration}.npy"
        if checkpoint.exists():
            weight, moments = np.split(np.load(checkpoint), [act_dim])
            continue
        rng = np.random.default_rng([args.seed, iteration])
        weight, moments, line = iterate(env, search, weight, moments, rng)
        np.save(checkpoint, np.concatenate([weight, moments]))
        print(f"{args.name} {iteration + 1}: {line}", flush=True)

    mean, std = standardizer(moments)
    policy = {"weight": (weight / std).tolist(), "bias": (-(weight / std) @ mean).tolist()}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.name}.json").write_text(json.dumps(policy) + "\n")


if __name__ == "__main__":
    main()
