"""P2DT in plain PyTorch, as the baseline for maskedrl's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maskedrl
from maskedrl.models import DecisionTransformer


class StockBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, prompt_length: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.prompt = nn.ParameterDict({"tokens": torch.zeros(prompt_length, width)} if prompt_length else {})

    def forward(self, x: Tensor, visible: Tensor, read: slice | None) -> Tensor:
        rate = self.dropout if self.training else 0.0
        normed = self.attention_norm(x)
        pairs = self.key_value(normed)
        if self.prompt:
            prompt = self.key_value(self.attention_norm(self.prompt["tokens"]))
            pairs = torch.cat([prompt.expand(len(x), -1, -1), pairs], 1)
            visible = F.pad(visible, (len(prompt), 0), value=True)
        if read:
            x, normed, visible = x[:, read], normed[:, read], visible[:, :, read]
        q, k, v = (
            t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in (self.query(normed), *pairs.chunk(2, 2))
        )
        mixed = F.scaled_dot_product_attention(q, k, v, visible, rate).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.output(mixed), rate)
        return x + F.dropout(self.narrow(self.widen(self.mlp_norm(x)).relu()), rate)


class StockTransformer(nn.Module):
    """The active task of `net` in stock layers.

    It takes the same short cuts: prompts are projected once a batch, and the last block computes the state
    tokens alone.
    """

    def __init__(self, net: DecisionTransformer) -> None:
        super().__init__()
        weights = maskedrl.export(net).state_dict()
        self.dropout, (timesteps, width) = net.dropout, weights["embed_time.weight"].shape
        self.embed_return = nn.Linear(1, width)
        self.embed_state = nn.Linear(weights["embed_state.weight"].shape[1], width)
        self.embed_action = nn.Linear(len(weights["head.bias"]), width)
        self.embed_time, self.embed_norm = nn.Embedding(timesteps, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList()
        for number, block in enumerate(net.blocks):
            hidden, prompt = (
                weights[f"blocks.{number}.widen.bias"],
                weights.get(f"blocks.{number}.prompt.tokens", ()),
            )
            self.blocks.append(StockBlock(width, block.heads, len(hidden), len(prompt), net.dropout))
        self.head_norm, self.head = nn.LayerNorm(width), nn.Linear(width, len(weights["head.bias"]))
        self.load_state_dict(weights, assign=True)

    def forward(
        self, returns_to_go: Tensor, states: Tensor, actions: Tensor, timesteps: Tensor, valid: Tensor
    ) -> Tensor:
        tokens = [
            self.embed_return(returns_to_go[..., None]),
            self.embed_state(states),
            self.embed_action(actions),
        ]
        x = (torch.stack(tokens, 2) + self.embed_time(timesteps)[:, :, None]).flatten(1, 2)
        x = F.dropout(self.embed_norm(x), self.dropout, self.training)
        order = torch.arange(x.shape[1], device=x.device)
        earlier = (order[:, None] > order) & valid.repeat_interleave(3, 1)[:, None, None]
        visible = earlier | (order[:, None] == order)
        for block in self.blocks:
            x = block(x, visible, slice(1, None, 3) if block is self.blocks[-1] else None)
        return self.head(self.head_norm(x))
