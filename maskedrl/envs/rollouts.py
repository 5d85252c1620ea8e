"""Evaluation episodes, run side by side so that the policy acts on a batch."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from maskedrl.data import flatten_observation
from maskedrl.envs.environments import EnvKwargs, Spaces, make, succeeded
from maskedrl.errors import UserError

Watch = Callable[[Any], object]


class Policy(Protocol):
    def reset(self, seed: int | None = None) -> None: ...

    def act(self, observation: np.ndarray, /, reward: Any = 0.0) -> np.ndarray:
        """(B, obs_dim) observations and the (B,) rewards of the step before -> (B, act_dim) actions."""


@dataclass(frozen=True, eq=False)
class Rollouts:
    returns: np.ndarray  # (episodes,) float64
    lengths: np.ndarray  # (episodes,) int64
    successes: np.ndarray | None  # (episodes,) bool: at any step. None if the environment reports none

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def success(self) -> float | None:
        """The share of episodes that succeeded."""
        return None if self.successes is None else float(self.successes.mean())


def rollout(
    policy: Policy,
    env_id: str,
    *,
    episodes: int = 10,
    seed: int = 0,
    env_kwargs: EnvKwargs = None,
    watch: Watch | None = None,
) -> Rollouts:
    """Play one episode in each of `episodes` environments, the i-th reset with seed + i.

    A finished environment keeps its row, with its last observation and no reward: the batch never
    changes shape, so an episode does not depend on when the others end. Actions are clipped to the space.
    `watch` is given the first environment, ready to render, before each of its steps.
    """
    if episodes < 1 or seed < 0:
        raise UserError(f"episodes must be at least 1 and seed at least 0, not {episodes} and {seed}.")
    with ExitStack() as stack:
        first = {**(env_kwargs or {}), "render_mode": "rgb_array"} if watch else env_kwargs
        envs = [stack.enter_context(make(env_id, env_kwargs if i else first)) for i in range(episodes)]
        spaces = Spaces.of(envs[0])
        spaces.check_time_limit()
        keys, action_shape = spaces.observation_keys, envs[0].action_space.shape
        observations = np.stack(
            [flatten_observation(env.reset(seed=seed + i)[0], keys) for i, env in enumerate(envs)]
        )
        rewards, returns, lengths = np.zeros(episodes), np.zeros(episodes), np.zeros(episodes, np.int64)
        running = np.ones(episodes, bool)
        successes: list[bool | None] = [None] * episodes
        policy.reset(seed=seed)
        while running.any():
            if watch and running[0]:
                watch(envs[0])
            # Copies, since a policy may keep what it is given as its history.
            given = policy.act(observations.copy(), reward=rewards.astype(np.float32))
            actions = spaces.actions(given, episodes)
            rewards[:] = 0
            lengths += running
            for i in np.flatnonzero(running):
                observation, rewards[i], terminated, truncated, info = envs[i].step(
                    actions[i].reshape(action_shape)
                )
                observations[i] = flatten_observation(observation, keys)
                successes[i] = succeeded(info, successes[i])
                running[i] = not (terminated or truncated)
            returns += rewards
    reported = any(success is not None for success in successes)
    return Rollouts(returns, lengths, np.array(successes, bool) if reported else None)
