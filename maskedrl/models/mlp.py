"""Small dense networks, of which every task has its own."""

import torch
from torch import Tensor, nn

from maskedrl.ops.linear import linear


class MLP(nn.Module):
    """Two hidden layers of width `hidden` with ReLU: (B, inputs) -> (B, outputs)."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.first, self.middle = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
        self.last = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.T[None]
        for layer in (self.first, self.middle, self.last):
            x = linear(x, layer.weight, layer.bias, relu=layer is not self.last)
        return x[0].T


class InverseDynamics(nn.Module):
    """The action that leads from one state to the next, a_t = Psi(s_t, s_t+1): (B, P), (B, S) -> (B, A)."""

    def __init__(self, present: int, state_features: int, action_features: int, hidden: int = 256) -> None:
        super().__init__()
        self.net = MLP(present + state_features, hidden, action_features)

    def forward(self, present: Tensor, following: Tensor) -> Tensor:
        return self.net(torch.cat([present, following], -1))
