"""The Decision Transformer (Chen et al., 2021) with P2DT's general and expert blocks and task prompts."""

from collections.abc import Iterator, Sequence
from itertools import count, repeat

import torch
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn import MaskedLinear, add_task, count_tasks, per_task, task_parameters
from maskedrl.nn.tasks import assign_parameters, check_task
from maskedrl.ops.attention import EVERY_TOKEN, attention
from maskedrl.ops.backend import REFERENCE
from maskedrl.ops.dropout import NO_DROPOUT, Dropout
from maskedrl.ops.dropout_add_norm import dropout_add_norm
from maskedrl.ops.linear import linear
from maskedrl.ops.tokens import backend_for

TOKENS = 3  # a step's return-to-go, state and action, in that order
STATES = slice(1, None, TOKENS)


class Linear(nn.Linear):
    """nn.Linear on (L, C, B)."""

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)


class PackedLinear(MaskedLinear):
    """MaskedLinear on (L, C, B), which the packed kernels take as L sequences of length B."""

    _stock_class = Linear

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        if backend_for("linear", input) == REFERENCE:
            y = super().forward(input.mT).mT
        elif self._spec is None or not self._packed_wins(input.shape[2], self._spec.layout.numel):
            return linear(input, self._tensor("weight"), self.bias, relu)
        else:
            y = self._convolve(input, self._spec)
        return y.relu_() if relu else y

    def _packed_wins(self, batch: int, weights: int) -> bool:
        """Against the dense kernel. The packed ones read batches of these sizes in place, and copy others."""
        limit = 0.4 if batch == 64 or batch >= 96 else 0.15
        return self._task_tensor("weight").shape[0] < limit * weights


class Norm(nn.LayerNorm):
    def join(
        self, x: Tensor, residual: Tensor | None = None, dropout: Dropout = NO_DROPOUT
    ) -> tuple[Tensor, Tensor]:
        """residual + dropout(x), and the same normalised."""
        return dropout_add_norm(x, residual, self.weight, self.bias, self.eps, dropout)


class _Layers:
    """Makes a block's layers: shared by all tasks, whole for each, or split among them by masks."""

    def __init__(self, num_tasks: int, shared: bool, seeds: Iterator[tuple[int, int]] | None) -> None:
        self.num_tasks, self.shared, self.seeds = num_tasks, shared, seeds

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        if self.seeds is not None:
            return PackedLinear(inputs, outputs, num_tasks=self.num_tasks, seed=next(self.seeds))
        layer = Linear(inputs, outputs)
        return layer if self.shared else per_task(layer, self.num_tasks)

    def norm(self, width: int) -> Norm:
        layer = Norm(width)
        return layer if self.shared else per_task(layer, self.num_tasks)


def _check_sizes(obs_dims: Sequence[int], act_dims: Sequence[int]) -> None:
    if not len(obs_dims) == len(act_dims) > 0 or min(*obs_dims, *act_dims) < 1:
        raise UserError(f"each task needs a positive state and action size; got {obs_dims} and {act_dims}")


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
        self,
        update: Tensor,
        stream: Tensor | None,
        valid: Tensor | None,
        rows: slice,
        masks: Iterator[Dropout],
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream with its latest update apart, for the next norm to add in.

        Activations are (tokens, channels, batch). The result holds the tokens `rows`.
        """
        stream, x = self.attention_norm.join(update, stream, next(masks))
        pairs, prompt = self.key_value(x), None
        if self.prompt is not None:
            prompt = self.key_value(self.attention_norm(self.prompt.tokens).t()[None]).squeeze(0).t()
        if rows != EVERY_TOKEN:
            stream, x = stream[rows], x[rows]
        mixed = attention(self.query(x), pairs, prompt, valid, self.heads, rows, next(masks))
        stream, x = self.mlp_norm.join(self.output(mixed), stream, next(masks))
        return self.narrow(self.widen(x, relu=True)), stream


class DecisionTransformer(nn.Module):
    """Predicts each step's action from the returns-to-go, states and actions up to that step's state.

    Every task has its own embeddings and head, for its `obs_dims` and `act_dims`; `maskedrl.set_task` chooses
    one. Each expert block also holds `prompt_length` tokens for each task, which every position attends to
    and which attend to nothing. With none, this is the plain Decision Transformer.

    The blocks are shared by all tasks, except that `shared_experts=False` gives each task whole expert
    blocks, and `masked=True` splits all blocks among the tasks, which then share nothing. Masks come from
    `seed`, and initial weights from torch's generator.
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
        _check_sizes(obs_dims, act_dims)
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

        self.embed_return = per_task(Linear(1, width), tasks)
        times = nn.Embedding.from_pretrained(0.02 * torch.randn(max_timestep, width), freeze=False)
        self.embed_time = per_task(times, tasks)
        self.embed_norm = per_task(Norm(width), tasks)

        seeds = ((seed, layer) for layer in count()) if masked else None
        general = _Layers(tasks, not masked, seeds)
        expert = _Layers(tasks, shared_experts and not masked, seeds)
        self.blocks = nn.ModuleList(
            [Block(general, width, heads, hidden, 0) for _ in range(general_blocks)]
            + [Block(expert, width, heads, hidden, prompt_length) for _ in range(expert_blocks)]
        )
        self.head_norm = per_task(Norm(width), tasks)
        # These come last, so that no other initial weight depends on the tasks' sizes.
        self.embed_state = per_task(Linear(obs_dims[0], width), tasks)
        self.embed_action = per_task(Linear(act_dims[0], width), tasks)
        self.head = per_task(Linear(width, act_dims[0]), tasks)
        for task in range(1, tasks):
            self._fit(task, obs_dims[task], act_dims[task])

    def forward(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        valid: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Returns-to-go (B, K), states (B, K, S), actions (B, K, A), timesteps (B, K) -> (B, K, A).

        Steps where the bool `valid` (B, K) is False are padding: they may hold anything, and their results
        mean nothing. Timesteps past the last embedding share it. In train mode, dropout draws from
        `generator` alone.
        """
        self._check(returns_to_go, states, actions, timesteps, valid)
        masks = Dropout.draw(self.dropout if self.training else 0.0, 3 * len(self.blocks) + 1, generator)
        return self._predict([returns_to_go, states, actions, timesteps], valid, STATES, iter(masks))

    def act(
        self,
        returns_to_go: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        valid: Tensor | None = None,
    ) -> Tensor:
        """The action (B, A) of each last valid step, without dropout. Give zeros as that step's action."""
        self._check(returns_to_go, states, actions, timesteps, valid)
        steps, (batch, length) = [returns_to_go, states, actions, timesteps], timesteps.shape
        if valid is not None:
            # Only timesteps tell positions, so turning the padding round to the left changes nothing.
            order = torch.arange(length, device=valid.device)
            turned = (order + 1 + (order * valid).amax(1, keepdim=True)) % length
            index = torch.arange(batch, device=valid.device)[:, None], turned
            steps, valid = [tensor[index] for tensor in steps], valid[index]
        return self._predict(steps, valid, slice(TOKENS * length - 2, None, TOKENS), repeat(NO_DROPOUT))[:, 0]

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
                assign_parameters(prompt, task, task_parameters(prompt, task - 1))

    def add_task(self, obs_dim: int, act_dim: int, density: float | None = None, seed: int = 0) -> int:
        """`maskedrl.add_task` for a task of these sizes. Returns its number."""
        _check_sizes([obs_dim], [act_dim])
        task = add_task(self, density, seed=seed)
        self._fit(task, obs_dim, act_dim)
        return task

    def _fit(self, task: int, obs_dim: int, act_dim: int) -> None:
        """Draw `task`'s embeddings and head in its own sizes."""
        width = self.embed_time.embedding_dim
        sizes = {
            self.embed_state: (obs_dim, width),
            self.embed_action: (act_dim, width),
            self.head: (width, act_dim),
        }
        for layer, size in sizes.items():
            assign_parameters(layer, task, nn.Linear(*size).parameters())

    def _check(
        self, returns_to_go: Tensor, states: Tensor, actions: Tensor, timesteps: Tensor, valid: Tensor | None
    ) -> None:
        steps = tuple(timesteps.shape)
        state, action = self.embed_state.weight.shape[1], self.embed_action.weight.shape[1]
        shapes = [tuple(tensor.shape) for tensor in (returns_to_go, states, actions, timesteps)]
        if len(steps) != 2 or 0 in steps or shapes != [steps, (*steps, state), (*steps, action), steps]:
            raise UserError(
                f"the active task takes returns-to-go (B, K), states (B, K, {state}), "
                f"actions (B, K, {action}) and timesteps (B, K), with B and K positive; "
                f"got {', '.join(map(str, shapes))}"
            )
        if timesteps.is_floating_point():
            raise UserError(f"timesteps must be integers, not {timesteps.dtype}")
        if valid is not None and (valid.shape != steps or valid.dtype != torch.bool):
            raise UserError(f"valid must be bool of shape {steps}, not {valid.dtype} of {tuple(valid.shape)}")

    def _embed(self, steps: list[Tensor], valid: Tensor | None) -> Tensor:
        """The interleaved tokens, (3 K, width, B)."""
        returns_to_go, states, actions, timesteps = steps
        parts = [returns_to_go[..., None], states, actions]
        if valid is not None:
            parts = [torch.where(valid[..., None], part, 0) for part in parts]
            timesteps = timesteps * valid
        times = self.embed_time(
            timesteps.t().long().clamp(0, self.embed_time.num_embeddings - 1)
        ).mT.contiguous()
        layers = self.embed_return, self.embed_state, self.embed_action
        tokens = [layer(part.permute(1, 2, 0)) + times for layer, part in zip(layers, parts, strict=True)]
        return self.embed_norm.join(torch.stack(tokens, 1).flatten(0, 1))[1]

    def _predict(
        self, steps: list[Tensor], valid: Tensor | None, rows: slice, masks: Iterator[Dropout]
    ) -> Tensor:
        """The head's output at the tokens `rows`, which are all that the last block computes."""
        update, stream = self._embed(steps, valid), None
        valid = None if valid is None else valid.t().repeat_interleave(TOKENS, 0)
        for number, block in enumerate(self.blocks, 1):
            update, stream = block(
                update, stream, valid, rows if number == len(self.blocks) else EVERY_TOKEN, masks
            )
        return self.head(self.head_norm.join(update, stream, next(masks))[1]).permute(2, 0, 1).contiguous()
