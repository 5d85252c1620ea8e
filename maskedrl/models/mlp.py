"""Small dense networks, of which every task has its own."""

import torch
from torch import Tensor, nn


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Two hidden layers of width `hidden`."""
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


class InverseDynamics(nn.Module):
    """The action that leads from one state to the next, a_t = Psi(s_t, s_t+1): (B, S), (B, S) -> (B, A)."""

    def __init__(self, state_features: int, action_features: int, hidden: int = 256) -> None:
        super().__init__()
        self.net = mlp(2 * state_features, hidden, action_features)

    def forward(self, state: Tensor, following: Tensor) -> Tensor:
        return self.net(torch.cat([state, following], -1))
