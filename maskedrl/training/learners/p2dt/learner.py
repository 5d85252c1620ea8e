"""P2DT (Algorithm 1): one transformer, with embeddings, a head and prompts for each task."""

from collections.abc import Generator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Windows
from maskedrl.errors import UserError
from maskedrl.models import DecisionTransformer
from maskedrl.models.diffusion import masked_mean
from maskedrl.models.transformer import Prompt
from maskedrl.nn import set_task
from maskedrl.training.core.config import Config
from maskedrl.training.core.examples import Batch, Examples
from maskedrl.training.core.method import Loss, Phase
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.learners.continual import Continual, Width
from maskedrl.training.learners.p2dt.acting import Conditioned, Units
from maskedrl.training.learners.p2dt.config import DTConfig, P2DTConfig


class P2DT(Continual):
    """`network` is the transformer, whose blocks serve all tasks, and `units[task]` a task's scales."""

    config_class: ClassVar[type[Config]] = P2DTConfig
    config: P2DTConfig

    def __init__(self, config: P2DTConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.start()

    @property
    def widths(self) -> list[Width]:
        return [Width(self.config.width, self.config.heads), Width(self.config.hidden, 1)]

    def build(self, sizes: Sequence[int]) -> None:
        config, (width, hidden) = self.config, sizes
        seed = derive_seed(config.seed, "transformer")
        with seeded(seed):
            self.network = DecisionTransformer(
                [task.obs_dim for task in self.tasks],
                [task.act_dim for task in self.tasks],
                width=width,
                heads=config.heads,
                hidden=hidden,
                general_blocks=config.general_blocks,
                expert_blocks=config.expert_blocks,
                prompt_length=config.prompt_length,
                max_timestep=config.max_timestep,
                dropout=config.dropout,
                masked=not self.strategy.shared,
                seed=seed,
                shared_experts=config.shared_experts,
            )
        self.units = nn.ModuleList()
        for task in self.tasks:
            self._admit(task)

    @property
    def core(self) -> nn.Module:
        return self.network.blocks

    def shared_parameters(self) -> list[nn.Parameter]:
        return self.network.shared_parameters()

    def slot(self, task: int) -> int:
        return task  # the network holds each task's embeddings, whoever owns the blocks

    def extend(self, task: TaskInfo) -> None:
        self.network.add_task(task.obs_dim, task.act_dim, seed=derive_seed(self.config.seed, "transformer"))
        self._admit(task)

    def keep_tasks(self, count: int) -> None:
        super().keep_tasks(count)
        del self.units[count:]

    def prepare(self, task: int, episodes: Episodes, steps: int) -> Generator[Phase, None, Examples]:
        yield from ()
        config = self.config
        returns, states, actions = self._units(task).fit(
            episodes, config.return_scale, config.target_quantile
        )
        windows = Windows(episodes.lengths, config.context, self.device)
        timesteps = windows.timestep(torch.arange(len(windows), device=self.device))
        if self.strategy.shared:
            self.network.inherit_prompts(task)
        columns = {"returns": returns, "states": states, "actions": actions, "timesteps": timesteps}
        return Examples(task, columns, windows)

    def predict(self, task: int, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        steps = batch["returns"], batch["states"], batch["actions"], batch["timesteps"]
        # Padding comes last, where no valid step can see it, so the network need not be told of it.
        return self.network(*steps, None, generator), batch["valid"]

    def loss(self, task: int, batch: Batch, generator: torch.Generator) -> Tensor:
        predicted, valid = self.predict(task, batch, generator)
        errors = predicted - batch["actions"]
        return masked_mean(
            (errors.square() if self.config.loss == "squared" else errors.abs()).mean(2), valid
        )

    def schedule(self, tasks: Sequence[int], steps: int, losses: Sequence[Loss]) -> Phase:
        config, rates = self.config, self._rates(tasks)
        for parameter in self.shared_parameters():
            parameter.requires_grad_(parameter in rates)
        return Phase(
            "transformer",
            steps,
            list(rates),
            losses,
            config.lr,
            config.lr_decay,
            max_grad_norm=config.max_grad_norm or None,
            warmup=config.warmup,
            weight_decay=config.weight_decay,
            own_lr=rates,
        )

    def actor(self, task: int) -> Conditioned:
        self.select(task)
        target = self.config.target_returns.get(self.tasks[task].name)
        return Conditioned(self.network, self._units(task), self.config.context, target)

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

    def _units(self, task: int) -> Units:
        units = self.units[task]
        assert isinstance(units, Units)
        return units

    def _rates(self, tasks: Sequence[int]) -> dict[Tensor, float]:
        """The parameters that train with `tasks`, each with its peak learning rate."""
        config, blocks = self.config, self.network.blocks
        prompts = {
            p for module in blocks.modules() if isinstance(module, Prompt) for p in module.parameters()
        }
        in_blocks = set(blocks.parameters()) - prompts
        rates: dict[Tensor, float] = {
            parameter: config.block_lr if parameter in in_blocks else config.lr
            for task in tasks
            for parameter in self.network.task_parameters(task)
        }
        if shared_lr := config.shared_lr if tasks[0] else config.block_lr:
            rates |= dict.fromkeys(self.network.shared_parameters(), shared_lr)
        return rates


class DT(P2DT):
    """The control: the same network with no prompts and, unless a strategy is named, no penalty."""

    config_class = DTConfig
