"""Plain MLP cloning of each task of a config, played with that config's seeds: what a score is worth.

python -m benchmarks.cloning CONFIG
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

from maskedrl import data, envs
from maskedrl.models.mlp import mlp
from maskedrl.optim import MaskedAdam
from maskedrl.training import load_config
from maskedrl.training.seeds import derive_seed

UPDATES, BATCH, HIDDEN = 10_000, 256, 256


class Clone:
    """Squared error on actions, at a rate that falls from 1e-3 along a cosine."""

    def __init__(self, episodes: data.Episodes) -> None:
        states, actions = torch.from_numpy(episodes.observations), torch.from_numpy(episodes.actions)
        normalize = data.Normalizer(episodes.obs_dim).fit(states)
        self.net = torch.nn.Sequential(normalize, mlp(episodes.obs_dim, HIDDEN, episodes.act_dim))
        optimizer = MaskedAdam(self.net.parameters(), lr=1e-3, weight_decay=0)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UPDATES)
        for rows in torch.randint(len(states), (UPDATES, BATCH)):
            optimizer.zero_grad()
            F.mse_loss(self.net(states[rows]), actions[rows]).backward()
            optimizer.step()
            schedule.step()

    def reset(self, seed: int | None = None) -> None:
        pass

    @torch.no_grad()
    def act(self, observation: np.ndarray, reward: np.ndarray) -> np.ndarray:
        return self.net(torch.as_tensor(observation, dtype=torch.float32)).numpy()


if __name__ == "__main__":
    config = load_config(sys.argv[1])
    torch.manual_seed(config.seed)
    for task in config.tasks:
        episodes, seed = data.load(task.data), derive_seed(config.seed, task.name, "evaluation")
        played = envs.rollout(
            Clone(episodes), task.env, episodes=config.episodes, seed=seed, env_kwargs=task.env_kwargs
        )
        print(f"{task.name}: {played.mean_return:.0f} +- {played.returns.std():.0f}")
