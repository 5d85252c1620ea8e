"""A learned task behind a NumPy interface."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskedrl.data import flatten_observation
from maskedrl.errors import UserError
from maskedrl.ops.graphs import Graphed
from maskedrl.training.core.method import Method


class Policy:
    """Acts in one task, in the environment's own units. It starts as after `reset(seed=0)`."""

    def __init__(self, method: Method, task: int) -> None:
        self.task, self.device = method.tasks[task], method.device
        self._actor = method.eval().actor(task)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._low, self._high = torch.tensor(
            [self.task.action_low, self.task.action_high], device=self.device
        )
        self._graphs: dict[int, Graphed] = {}
        self._rows: int | None = None  # of the episode under way

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. A seed restarts the sampling noise; without one, its stream goes on."""
        self._actor.reset()
        self._rows = None
        if seed is not None:
            self._generator.manual_seed(int(seed))

    def act(self, observation: Any, reward: ArrayLike = 0.0) -> np.ndarray:
        """(obs_dim,) -> (act_dim,), or (B, obs_dim) -> (B, act_dim). Dict observations are flattened.

        `reward` is that of the step before: one number, or one for each row.
        """
        observation = flatten_observation(observation, self.task.observation_keys)
        batch, dim = observation.shape[:-1], self.task.obs_dim
        if len(batch) > 1 or observation.shape[-1] != dim or not observation.size:
            raise UserError(
                f"Task {self.task.name!r} takes observations of shape ({dim},) or (B, {dim}), "
                f"not {observation.shape}."
            )
        rewards = np.asarray(reward, np.float32)
        if rewards.shape not in ((), batch):
            raise UserError(f"reward must be one number or have shape {batch}, not {rewards.shape}.")
        # One array, so that a step makes one transfer to the device.
        inputs = np.empty((observation.size // dim, dim + 1), np.float32)
        inputs[:, :-1], inputs[:, -1] = observation, rewards
        if not np.isfinite(inputs).all():
            raise UserError("The observation or the reward is NaN or infinite.")
        if self._actor.remembers and self._rows not in (None, len(inputs)):
            raise UserError(
                f"This episode began with {self._rows} observation(s) a step, not {len(inputs)}, and the "
                "policy remembers each row's history. Call reset() before changing the batch size."
            )
        self._rows = len(inputs)
        if len(inputs) not in self._graphs:
            self._graphs[len(inputs)] = Graphed(self.step, self._generator)
        action = self._graphs[len(inputs)](torch.from_numpy(inputs).to(self.device))
        return action.cpu().numpy().reshape(*batch, -1)

    @torch.no_grad()
    def step(self, inputs: Tensor) -> Tensor:
        """The device's share of `act`: observations and rewards (B, obs_dim + 1) -> (B, act_dim)."""
        return self._actor(inputs[:, :-1], inputs[:, -1], self._generator).clamp(self._low, self._high)
