"""VQ-CD (Algorithm 1): align a task's spaces, then train the one diffuser on their sequences."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Windows
from maskedrl.errors import UserError
from maskedrl.models import Diffusion, MLPDenoiser, Sampler, TemporalUNet
from maskedrl.models.denoiser import GROUPS
from maskedrl.models.diffusion import Denoiser, Told
from maskedrl.nn import add_task, task_parameters
from maskedrl.training.core.examples import Batch, Examples
from maskedrl.training.core.method import Actor, Loss, Phase
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.learners.continual import Continual, Width
from maskedrl.training.learners.vqcd.config import VQCDConfig
from maskedrl.training.learners.vqcd.spaces import TaskModules

DENOISERS: dict[str, type[TemporalUNet | MLPDenoiser]] = {"unet": TemporalUNet, "mlp": MLPDenoiser}


class Planner(Actor):
    """Generates a plan that starts in the present state, and takes its first action."""

    def __init__(self, own: TaskModules, sampler: Sampler) -> None:
        self.own, self.sampler = own, sampler

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        state = self.own.states.encode(observation)
        return self.own.action(self.sampler(state, generator, self.own.features), observation)


class VQCD(Continual):
    """`denoiser` serves all tasks, and `own[task]` holds a task's alignment and inverse dynamics.

    If the tasks share the denoiser's weights, `embeddings[task]` tells it the task.
    """

    config_class = VQCDConfig
    config: VQCDConfig

    def __init__(self, config: VQCDConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.own = nn.ModuleList(TaskModules(task, config) for task in tasks)
        self.diffusion = Diffusion(config.diffusion_steps, config.target)
        self.start()

    @classmethod
    def check(cls, episodes: Episodes) -> None:
        if episodes.lengths.max() < 2:
            raise UserError(f"{episodes.source}: every episode has one step, and VQ-CD learns transitions.")

    @property
    def widths(self) -> list[Width]:
        base = self.config.base
        return [*(Width(base * mult, GROUPS) for mult in self.config.mults), Width(base, 2)]

    def build(self, sizes: Sequence[int]) -> None:
        config, (*levels, base) = self.config, sizes
        mults, shares = [width / base for width in levels], self.slot(len(self.tasks) - 1) + 1
        seed = derive_seed(config.seed, "denoiser")
        with seeded(seed):
            self.denoiser = DENOISERS[config.denoiser](
                self._width(), base, mults, config.horizon, shares, seed=seed
            )
        self.embeddings = nn.ParameterList(self._embedding() for _ in self.tasks if self.strategy.shared)

    @property
    def core(self) -> nn.Module:
        return self.denoiser

    def extend(self, task: TaskInfo) -> None:
        self.own.append(TaskModules(task, self.config))
        self._width()
        if self.strategy.shared:
            self.embeddings.append(self._embedding())
        else:
            add_task(self.denoiser, seed=derive_seed(self.config.seed, "denoiser"))

    def keep_tasks(self, count: int) -> None:
        super().keep_tasks(count)
        del self.own[count:]
        self.embeddings = self.embeddings[:count]

    def prepare(self, task: int, episodes: Episodes, steps: int) -> Generator[Phase, None, Examples]:
        returns = scaled_returns(episodes, self.config.discount).to(self.device)
        slots = yield from self._own(task).phases(episodes, steps)
        windows = Windows(episodes.lengths, self.config.horizon, self.device, self.config.openings)
        return Examples(task, {"slots": slots, "returns": returns}, windows)

    def loss(self, task: int, batch: Batch, generator: torch.Generator) -> Tensor:
        net, clean, returns, dropout, given = self._problem(task, batch)
        return self.diffusion.loss(net, clean, batch["valid"], returns, dropout, generator, given)

    def predict(self, task: int, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        net, clean, returns, dropout, given = self._problem(task, batch)
        outputs = self.diffusion.predict(net, clean, returns, dropout, generator, given)[0].transpose(1, 2)
        first = int(given == outputs.shape[2])  # slot 0 counts only if it holds an action
        return outputs[:, first:], batch["valid"][:, first:]

    def schedule(self, tasks: Sequence[int], steps: int, losses: Sequence[Loss]) -> Phase:
        config, told = self.config, [self.embeddings[task] for task in tasks if self.embeddings]
        return Phase(
            "diffuser",
            steps,
            task_parameters(self.denoiser, self.slot(tasks[0])) + told,
            losses,
            config.lr,
            config.lr_decay,
            max_grad_norm=config.max_grad_norm or None,
            ema_decay=config.ema_decay or None,
            ema_every=config.ema_every,
        )

    def actor(self, task: int) -> Planner:
        config = self.config
        self.select(task)
        ret = config.target_return if config.guidance and self._dropout(task) < 1 else None
        sampler = Sampler(
            self.diffusion,
            self._net(task),
            config.horizon,
            steps=config.sampling_steps,
            eta=float(config.sampler == "ddpm"),
            ret=ret,
            guidance=config.guidance,
            temperature=config.temperature,
        )
        return Planner(self._own(task), sampler)

    def _width(self) -> int:
        widths = sorted({own.widths for own in self.own if isinstance(own, TaskModules)})
        if len(widths) > 1:
            spaces = "observations" if self.config.diffuse == "states" else "observations and actions"
            sizes = ", ".join(" + ".join(map(str, parts)) for parts in widths)
            raise UserError(
                f'alignment = "none" needs {spaces} of one size, and the tasks have {sizes}. '
                'Use alignment = "vq" or "padding".'
            )
        return sum(widths[0])

    def _own(self, task: int) -> TaskModules:
        own = self.own[task]
        assert isinstance(own, TaskModules)
        return own

    def _embedding(self) -> nn.Parameter:
        return nn.Parameter(torch.zeros(sum(self.denoiser.shift_widths)))

    def _net(self, task: int) -> Denoiser:
        net = Told(self.denoiser, self.embeddings[task]) if self.embeddings else self.denoiser
        return self._own(task).adapt(net)

    def _problem(self, task: int, batch: Batch) -> tuple[Denoiser, Tensor, Tensor, float, int]:
        """The denoiser, clean sequences, their returns, the condition's dropout and the features given."""
        clean, returns = batch["slots"].transpose(1, 2), batch["returns"][:, :1].contiguous()
        return self._net(task), clean, returns, self._dropout(task), self._own(task).states.features

    def _dropout(self, task: int) -> float:
        return 1.0 if self.tasks[task].data_return is None else self.config.condition_dropout


def scaled_returns(episodes: Episodes, discount: float) -> Tensor:
    """(N,) discounted returns-to-go, mapped onto [0, 1]; zeros for data without rewards."""
    if episodes.rewards is None:
        return torch.zeros(len(episodes.actions))
    returns = torch.from_numpy(episodes.returns_to_go(discount))
    low, high = returns.aminmax()
    # Equal returns are all the best; dividing by their spread would magnify rounding.
    if high - low <= 1e-5 * max(-low, high):
        return torch.ones_like(returns)
    return (returns - low) / (high - low)
