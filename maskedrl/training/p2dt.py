"""P2DT (Algorithm 1): one transformer, prompts for each task, and a penalty on moving the shared blocks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Windows
from maskedrl.errors import UserError
from maskedrl.models import DecisionTransformer
from maskedrl.models.diffusion import masked_mean
from maskedrl.models.transformer import Prompt
from maskedrl.nn import load, save, set_task
from maskedrl.training.config import Config
from maskedrl.training.method import Method, Phase
from maskedrl.training.p2dt_acting import Conditioned, Units
from maskedrl.training.p2dt_config import DTConfig, P2DTConfig
from maskedrl.training.p2dt_penalty import Consolidation, Predictor, estimate_fisher
from maskedrl.training.seeds import derive_seed, seeded
from maskedrl.training.tasks import TaskInfo


class P2DT(Method):
    """`network` is the transformer, `units[task]` a task's scales, and `consolidation` the folded penalty."""

    config_class: ClassVar[type[Config]] = P2DTConfig

    def __init__(self, config: P2DTConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.config = config
        self.network = _build_network(config, tasks)
        self.units = nn.ModuleList()
        for task in tasks:
            self._admit(task)
        protected = self.network.shared_parameters() if config.strategy == "ewc" else []
        self.consolidation = Consolidation(protected) if protected else None

    @classmethod
    def dependence(cls, config: Config) -> str | None:
        return None if config.strategy == "masks" else "each task trains the blocks that all share"

    def save(self, path: Path) -> None:
        save(self, path)

    def load(self, path: Path) -> None:
        load(self, path)

    def add_task(self, task: TaskInfo) -> None:
        super().add_task(task)
        self.network.add_task(task.obs_dim, task.act_dim, seed=derive_seed(self.config.seed, "transformer"))
        self._admit(task)

    def keep_tasks(self, count: int) -> None:
        super().keep_tasks(count)
        del self.units[count:]

    def phases(self, task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        config, network = self.config, self.network
        predict, shared = self._predictor(task, episodes), network.shared_parameters()
        if config.strategy != "masks":
            network.inherit_prompts(task)

        def loss(generator: torch.Generator) -> Tensor:
            predicted, actions, valid = predict(generator)
            errors = (
                (predicted - actions).square() if config.loss == "squared" else (predicted - actions).abs()
            )
            return masked_mean(errors.mean(2), valid)

        rates = self._rates(task)
        for parameter in shared:
            parameter.requires_grad_(parameter in rates)
        held = self.consolidation if task and config.penalty and config.shared_lr else None
        yield Phase(
            "transformer",
            steps,
            list(rates),
            loss,
            config.lr,
            config.lr_decay,
            max_grad_norm=config.max_grad_norm or None,
            warmup=config.warmup,
            weight_decay=config.weight_decay,
            own_lr=rates,
            penalty={} if held is None else held.penalty(shared, config.penalty),
        )
        for parameter in shared:
            parameter.requires_grad_(True)
        # After the last task too, since a run can be given more.
        if self.consolidation is not None:
            seed = derive_seed(config.seed, self.tasks[task].name, "fisher")
            fisher = estimate_fisher(network, shared, predict, config.fisher_batches, seed)
            self.consolidation.add(shared, fisher)

    def actor(self, task: int) -> Conditioned:
        target = self.config.target_returns.get(self.tasks[task].name)
        return Conditioned(self.network, self._select(task), self.config.context, target)

    def _admit(self, task: TaskInfo) -> None:
        if task.data_return is None and task.name in self.config.target_returns:
            raise UserError(
                f"The data of {task.name!r} has no rewards, so no return can be asked of it. "
                "Remove it from target_returns."
            )
        set_task(self.network, len(self.units))
        self.units.append(Units(task))
        # Drawn again by name, so that a task starts from the same weights whatever the others are.
        with seeded(derive_seed(self.config.seed, task.name, "weights")):
            for layer in (self.network.embed_state, self.network.embed_action, self.network.head):
                layer.reset_parameters()

    def _select(self, task: int) -> Units:
        set_task(self.network, task)
        units = self.units[task]
        assert isinstance(units, Units)
        return units

    def _predictor(self, task: int, episodes: Episodes) -> Predictor:
        config, units = self.config, self._select(task)
        returns, states, actions = units.fit(episodes, config.return_scale, config.target_quantile)
        windows = Windows(episodes.lengths, config.context, self.device)

        def predict(generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
            rows, valid = windows.sample(config.batch_size, generator)
            taken = actions[rows]
            # Padding comes last, where no valid step can see it, so the network need not be told of it.
            predicted = self.network(
                returns[rows], states[rows], taken, windows.timestep(rows), None, generator
            )
            return predicted, taken, valid

        return predict

    def _rates(self, task: int) -> dict[Tensor, float]:
        """The parameters that `task` trains, each with its peak learning rate."""
        config, blocks = self.config, self.network.blocks
        prompts = {
            p for module in blocks.modules() if isinstance(module, Prompt) for p in module.parameters()
        }
        in_blocks = set(blocks.parameters()) - prompts
        rates: dict[Tensor, float] = {
            parameter: config.block_lr if parameter in in_blocks else config.lr
            for parameter in self.network.task_parameters(task)
        }
        if shared_lr := config.shared_lr if task else config.block_lr:
            rates |= dict.fromkeys(self.network.shared_parameters(), shared_lr)
        return rates


class DT(P2DT):
    """The control: the same network with no prompts and, unless a strategy is named, no penalty."""

    config_class = DTConfig


def _build_network(config: P2DTConfig, tasks: Sequence[TaskInfo]) -> DecisionTransformer:
    seed = derive_seed(config.seed, "transformer")
    with seeded(seed):
        return DecisionTransformer(
            [task.obs_dim for task in tasks],
            [task.act_dim for task in tasks],
            width=config.width,
            heads=config.heads,
            hidden=config.hidden,
            general_blocks=config.general_blocks,
            expert_blocks=config.expert_blocks,
            prompt_length=config.prompt_length,
            max_timestep=config.max_timestep,
            dropout=config.dropout,
            masked=config.strategy == "masks",
            seed=seed,
            shared_experts=config.shared_experts,
        )
