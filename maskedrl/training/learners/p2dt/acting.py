"""Return-conditioned acting, and the units in which a transformer sees a task."""

import numpy as np
import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Normalizer
from maskedrl.models import DecisionTransformer
from maskedrl.training.core.method import Actor
from maskedrl.training.core.tasks import TaskInfo


class Units(nn.Module):
    """What a task keeps of its data: normalisers, and the returns and timesteps that the network has seen."""

    action_bounds: Tensor
    return_scale: Tensor
    return_range: Tensor
    target: Tensor
    last_timestep: Tensor

    def __init__(self, task: TaskInfo) -> None:
        super().__init__()
        self.states, self.actions = Normalizer(task.obs_dim), Normalizer(task.act_dim)
        bounds = torch.tensor([task.action_low, task.action_high])
        self.register_buffer("action_bounds", bounds, persistent=False)
        self.register_buffer("return_scale", torch.ones(()))
        self.register_buffer("return_range", torch.zeros(2))
        self.register_buffer("target", torch.zeros(()))
        self.register_buffer("last_timestep", torch.tensor(0))

    def fit(
        self, episodes: Episodes, return_scale: float, target_quantile: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take the data's statistics, and give its returns-to-go (N,), states and actions in these units."""
        device = self.target.device
        states = torch.as_tensor(episodes.observations, device=device)
        actions = self.clip(torch.as_tensor(episodes.actions, device=device))
        returns = torch.zeros(len(states), device=device)
        if episodes.returns is not None:
            returns = torch.as_tensor(episodes.returns_to_go(), device=device)
            whole = episodes.returns[: max(1, len(episodes) - episodes.last_is_partial)]
            self.target.fill_(float(np.quantile(whole, target_quantile)))
        self.return_range.copy_(torch.stack(returns.aminmax()))
        self.return_scale.fill_(return_scale or float(returns.abs().max()) or 1)
        self.last_timestep.fill_(int(episodes.lengths.max()) - 1)
        return (
            returns / self.return_scale,
            self.states.fit(states)(states),
            self.actions.fit(actions)(actions),
        )

    def clip(self, actions: Tensor) -> Tensor:
        return actions.clamp(*self.action_bounds)


class Conditioned(Actor):
    """Asks the network for the action that earns the rest of `target`, given the last `context` steps.

    The return-to-go and the timestep stop at the ends of the data's range, so an episode may outlast or outdo
    all that were recorded. The range is widened to take in the target. Without rewards it is [0, 0].
    """

    remembers = True

    def __init__(
        self, network: DecisionTransformer, units: Units, context: int, target: float | None
    ) -> None:
        self.network, self.units = network, units
        self.target = units.target if target is None else torch.full_like(units.target, target)
        self.low, self.high = torch.cat([units.return_range, self.target[None]]).aminmax()
        self.offsets = torch.arange(1 - context, 1, device=self.target.device)
        self.timestep = torch.zeros_like(units.last_timestep)
        # By batch size, and never replaced, since each size's graph holds their addresses.
        self.memories: dict[int, tuple[Tensor, Tensor]] = {}
        self.columns = [1, len(units.states.mean), len(units.actions.mean)]

    def reset(self) -> None:
        self.timestep.zero_()
        for memory in self.memories.values():
            for tensor in memory:
                tensor.zero_()

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        units, batch = self.units, len(observation)
        if batch not in self.memories:
            shape = batch, len(self.offsets), sum(self.columns)
            self.memories[batch] = observation.new_zeros(batch), observation.new_zeros(shape)
        earned, history = self.memories[batch]
        returns, states, actions = history.split(self.columns, 2)

        # A reward given with the first observation belongs to the episode before.
        earned += reward * (self.timestep > 0)
        history.copy_(history.roll(-1, 1))
        returns[:, -1, 0] = (self.target - earned).clamp(self.low, self.high) / units.return_scale
        states[:, -1] = units.states(observation)
        timesteps = (self.timestep + self.offsets).expand(batch, -1)
        predicted = self.network.act(
            returns[..., 0], states, actions, timesteps.clamp(max=units.last_timestep), timesteps >= 0
        )
        action = units.clip(units.actions.inverse(predicted))
        actions[:, -1] = units.actions(action)
        self.timestep += 1
        return action
