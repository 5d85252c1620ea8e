"""The Decision Transformer (Chen et al., 2021) with P2DT's general and expert blocks and task prompts."""

from collections.abc import Iterator, Sequence
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn import MaskedLinear, count_tasks, per_task, set_task, task_parameters
from maskedrl.nn.stores import stores
from maskedrl.nn.tasks import check_task

TOKENS = 3  # a step's return-to-go, state and action, in that order
STATES = slice(1, None, TOKENS)


def _drop(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    return (
        x * ((torch.rand(x.shape, generator=generator, device=x.device) >= rate) / (1 - rate)) if rate else x
    )


class _Layers:
    """Makes a block's layers: shared by all tasks, whole for each, or split among them by masks."""

    def __init__(self, num_tasks: int, shared: bool, seeds: Iterator[tuple[int, int]] | None) -> None:
        self.num_tasks, self.shared, self.seeds = num_tasks, shared, seeds

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        if self.seeds is not None:
            return MaskedLinear(inputs, outputs, num_tasks=self.num_tasks, seed=next(self.seeds))
        layer = nn.Linear(inputs, outputs)
        return layer if self.shared else per_task(layer, self.num_tasks)

    def norm(self, width: int) -> nn.LayerNorm:
        layer = nn.LayerNorm(width)
        return layer if self.shared else per_task(layer, self.num_tasks)


def _linear_per_task(inputs: Sequence[int], outputs: Sequence[int]) -> nn.Linear:
    """A layer whose weight has another shape for each task."""
    layers = [nn.Linear(*sizes) for sizes in zip(inputs, outputs, strict=True)]
    tensors = [(layer.weight, layer.bias) for layer in layers]
    host = per_task(layers[0], len(layers))
    for task in reversed(range(len(layers))):
        set_task(host, task)
        host.weight, host.bias = tensors[task]
    return host


class Prompt(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(length, width))


class Block(nn.Module):
    """GPT-2's block, with a norm before the attention and another before the MLP."""

    def __init__(self, layers: _Layers, width: int, heads: int, hidden: int, prompt_length: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = layers.norm(width)
        self.query = layers.linear(width, width)
        self.key_value = layers.linear(width, 2 * width)
        self.output = layers.linear(width, width)
        self.mlp_norm = layers.norm(width)
        self.widen = layers.linear(width, hidden)
        self.narrow = layers.linear(hidden, width)
        self.prompt = per_task(Prompt(prompt_length, width), layers.num_tasks) if prompt_length else None

    def forward(
        self, x: Tensor, visible: Tensor, rows: slice, rate: float, generator: torch.Generator | None
    ) -> Tensor:
        normed = self.attention_norm(x)
        query, pairs, visible = self.query(normed[:, rows]), self.key_value(normed), visible[:, None, rows]
        if self.prompt is not None:
            prompt = self.key_value(self.attention_norm(self.prompt.tokens))
            pairs = torch.cat([prompt.expand(len(x), -1, -1), pairs], 1)
            visible = F.pad(visible, (len(prompt), 0), value=True)
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in (query, *pairs.chunk(2, 2)))
        weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf).softmax(-1)
        mixed = (_drop(weights, rate, generator) @ v).transpose(1, 2).flatten(2)
        x = x[:, rows] + _drop(self.output(mixed), rate, generator)
        return x + _drop(self.narrow(self.widen(self.mlp_norm(x)).relu()), rate, generator)


class DecisionTransformer(nn.Module):
    """Predicts each step's action from the returns-to-go, states and actions up to that step's state.

    Every task has its own embeddings and head, for its `obs_dims` and `act_dims`; `maskedrl.set_task` chooses
    one. Each expert block also holds `prompt_length` tokens for each task, which every position attends to and
    which attend to nothing. With none, this is the plain Decision Transformer.

    The blocks are shared by all tasks, except that `shared_experts=False` gives each task whole expert blocks,
    and `masked=True` splits all blocks among the tasks, which then share nothing. Masks come from `seed`, and
    initial weights from torch's generator.
    """

    def __init__(
        self,
        obs_dims: Sequence[int],
        act_dims: Sequence[int],
        width: int = 128,
        heads: int = 1,
        hidden: int = 512,
        general_blocks: int = 2,
        expert_blocks: int = 3,
        prompt_length: int = 20,
        max_timestep: int = 1000,
        dropout: float = 0.1,
        masked: bool = False,
        seed: int = 0,
        shared_experts: bool = True,
    ) -> None:
        super().__init__()
        tasks = len(obs_dims)
        if not tasks or len(act_dims) != tasks or min(*obs_dims, *act_dims) < 1:
            raise UserError(
                f"each task needs a positive state and action size; got {obs_dims} and {act_dims}"
            )
        if min(width, heads, hidden, max_timestep) < 1 or width % heads:
            raise UserError(
                "a transformer needs positive sizes and a width divisible by its heads; "
                f"got {width=}, {heads=}, {hidden=}, {max_timestep=}"
            )
        if min(general_blocks, expert_blocks, prompt_length) < 0 or not general_blocks + expert_blocks:
            raise UserError(
                "a transformer needs at least one block and no negative count; "
                f"got {general_blocks=}, {expert_blocks=}, {prompt_length=}"
            )
        if not 0 <= dropout < 1:
            raise UserError(f"dropout must be in [0, 1), not {dropout}")
        self.dropout = dropout

        self.embed_return = per_task(nn.Linear(1, width), tasks)
        self.embed_state = _linear_per_task(obs_dims, [width] * tasks)
        self.embed_action = _linear_per_task(act_dims, [width] * tasks)
        times = nn.Embedding.from_pretrained(0.02 * torch.randn(max_timestep, width), freeze=False)
        self.embed_time = per_task(times, tasks)
        self.embed_norm = per_task(nn.LayerNorm(width), tasks)

        seeds = ((seed, layer) for layer in count()) if masked else None
        general = _Layers(tasks, not masked, seeds)
        expert = _Layers(tasks, shared_experts and not masked, seeds)
        self.blocks = nn.ModuleList(
            [Block(general, width, heads, hidden, 0) for _ in range(general_blocks)]
            + [Block(expert, width, heads, hidden, prompt_length) for _ in range(expert_blocks)]
        )
        self.head_norm = per_task(nn.LayerNorm(width), tasks)
        self.head = _linear_per_task([width] * tasks, act_dims)

    def forward(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        valid: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Returns-to-go (B, K), states (B, K, S), actions (B, K, A) and timesteps (B, K) to actions (B, K, A).

        Steps where the bool `valid` (B, K) is False are padding: they may hold anything, and their results mean
        nothing. Timesteps past the last embedding share it. In train mode, dropout draws from `generator` alone.
        """
        self._check(returns_to_go, states, actions, timesteps, valid)
        rate = self.dropout if self.training else 0.0
        if rate and generator is None:
            raise UserError("dropout needs a torch.Generator: pass generator=, or call eval() first")
        return self._predict([returns_to_go, states, actions, timesteps], valid, STATES, rate, generator)

    def act(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        valid: Tensor | None = None,
    ) -> Tensor:
        """The action (B, A) of each last valid step, without dropout. That step's own action must be finite."""
        self._check(returns_to_go, states, actions, timesteps, valid)
        steps, (batch, length) = [returns_to_go, states, actions, timesteps], timesteps.shape
        if valid is not None:
            # Only timesteps tell positions, so turning the padding round to the left changes nothing.
            order = torch.arange(length, device=valid.device)
            turned = (order + 1 + (order * valid).amax(1, keepdim=True)) % length
            index = torch.arange(batch, device=valid.device)[:, None], turned
            steps, valid = [tensor[index] for tensor in steps], valid[index]
        return self._predict(steps, valid, slice(TOKENS * length - 2, None, TOKENS), 0.0, None)[:, 0]

    def shared_parameters(self) -> list[nn.Parameter]:
        """The parameters that every task trains: none if `masked`."""
        owned = {p for task in range(count_tasks(self)) for p in self.task_parameters(task)}
        return [p for p in self.parameters() if p not in owned]

    def task_parameters(self, task: int) -> list[nn.Parameter]:
        """The parameters that belong to `task` alone."""
        return task_parameters(self, task)

    def inherit_prompts(self, task: int) -> None:
        """Start `task`'s prompts from those of the task before it, if there is one."""
        if check_task(self, task):
            for prompt in (module for module in self.modules() if isinstance(module, Prompt)):
                (store,) = stores(prompt)
                store.values(task).detach().copy_(store.values(task - 1).detach())

    def _check(
        self, returns_to_go: Tensor, states: Tensor, actions: Tensor, timesteps: Tensor, valid: Tensor | None
    ) -> None:
        steps = tuple(timesteps.shape)
        state, action = self.embed_state.weight.shape[1], self.embed_action.weight.shape[1]
        shapes = [tuple(tensor.shape) for tensor in (returns_to_go, states, actions, timesteps)]
        if len(steps) != 2 or 0 in steps or shapes != [steps, (*steps, state), (*steps, action), steps]:
            raise UserError(
                f"the active task takes returns-to-go (B, K), states (B, K, {state}), actions (B, K, {action}) "
                f"and timesteps (B, K), with B and K positive; got {', '.join(map(str, shapes))}"
            )
        if timesteps.is_floating_point():
            raise UserError(f"timesteps must be integers, not {timesteps.dtype}")
        if valid is not None and (valid.shape != steps or valid.dtype != torch.bool):
            raise UserError(f"valid must be bool of shape {steps}, not {valid.dtype} of {tuple(valid.shape)}")

    def _embed(self, steps: list[Tensor], valid: Tensor | None) -> Tensor:
        """The interleaved tokens, (B, 3 K, width)."""
        returns_to_go, states, actions, timesteps = steps
        parts = [returns_to_go[..., None], states, actions]
        if valid is not None:
            parts = [torch.where(valid[..., None], part, 0) for part in parts]
            timesteps = timesteps * valid
        times = self.embed_time(timesteps.long().clamp(0, self.embed_time.num_embeddings - 1))
        layers = self.embed_return, self.embed_state, self.embed_action
        tokens = [layer(part) + times for layer, part in zip(layers, parts, strict=True)]
        return self.embed_norm(torch.stack(tokens, 2).flatten(1, 2))

    def _predict(
        self,
        steps: list[Tensor],
        valid: Tensor | None,
        rows: slice,
        rate: float,
        generator: torch.Generator | None,
    ) -> Tensor:
        """The head's output at the tokens `rows`, which are all that the last block computes."""
        x = _drop(self._embed(steps, valid), rate, generator)
        order = torch.arange(x.shape[1], device=x.device)
        visible = (order[:, None] >= order)[None]
        if valid is not None:
            visible = visible & valid.repeat_interleave(TOKENS, 1)[:, None] | (order[:, None] == order)
        for block in self.blocks:
            x = block(x, visible, rows if block is self.blocks[-1] else slice(None), rate, generator)
        return self.head(self.head_norm(x))
