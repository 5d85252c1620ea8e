"""VQ-CD (Algorithm 1): align a task's spaces, then train its share of one diffuser on their sequences."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Windows
from maskedrl.errors import UserError
from maskedrl.models import Diffusion, MLPDenoiser, Sampler, TemporalUNet
from maskedrl.nn import add_task, load, save, set_task, task_parameters
from maskedrl.training.config import Config
from maskedrl.training.method import Actor, Method, Phase
from maskedrl.training.seeds import derive_seed, seeded
from maskedrl.training.tasks import TaskInfo
from maskedrl.training.vqcd_config import VQCDConfig
from maskedrl.training.vqcd_spaces import TaskModules

DENOISERS: dict[str, type[TemporalUNet | MLPDenoiser]] = {"unet": TemporalUNet, "mlp": MLPDenoiser}


class Planner(Actor):
    """Generates a plan that starts in the present state, and takes its first action."""

    def __init__(self, own: TaskModules, sampler: Sampler) -> None:
        self.own, self.sampler = own, sampler

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        state = self.own.states.encode(observation)
        return self.own.action(self.sampler(state, generator, self.own.features))


class VQCD(Method):
    """`denoiser` is the one masked network; `own[task]` holds a task's alignment and inverse dynamics."""

    config_class = VQCDConfig

    def __init__(self, config: VQCDConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.config = config
        own = [TaskModules(task, config) for task in tasks]
        self.own = nn.ModuleList(own)
        self.diffusion = Diffusion(config.diffusion_steps, config.target)
        seed = derive_seed(config.seed, "denoiser")
        with seeded(seed):
            self.denoiser = DENOISERS[config.denoiser](
                self._width(), config.base, config.mults, config.horizon, len(tasks), seed=seed
            )

    def save(self, path: Path) -> None:
        save(self, path)

    def load(self, path: Path) -> None:
        load(self, path)

    @classmethod
    def check(cls, episodes: Episodes) -> None:
        if episodes.lengths.max() < 2:
            raise UserError(f"{episodes.source}: every episode has one step, and VQ-CD learns transitions.")

    @classmethod
    def dependence(cls, config: Config) -> None:
        return None

    def add_task(self, task: TaskInfo) -> None:
        super().add_task(task)
        self.own.append(TaskModules(task, self.config))
        self._width()
        add_task(self.denoiser, seed=derive_seed(self.config.seed, "denoiser"))

    def keep_tasks(self, count: int) -> None:
        super().keep_tasks(count)
        del self.own[count:]

    def phases(self, task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        own = self._select(task)
        slots = yield from own.phases(episodes, steps)
        yield self._diffuse(task, own, slots, episodes, steps)

    def actor(self, task: int) -> Planner:
        config, own = self.config, self._select(task)
        sampler = Sampler(
            self.diffusion,
            own.adapt(self.denoiser),
            config.horizon,
            steps=config.sampling_steps,
            eta=float(config.sampler == "ddpm"),
            ret=None if self.tasks[task].data_return is None else config.target_return,
            guidance=config.guidance,
            temperature=config.temperature,
        )
        return Planner(own, sampler)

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

    def _select(self, task: int) -> TaskModules:
        set_task(self.denoiser, task)
        own = self.own[task]
        assert isinstance(own, TaskModules)
        return own

    def _diffuse(self, task: int, own: TaskModules, slots: Tensor, episodes: Episodes, steps: int) -> Phase:
        config, windows = self.config, Windows(episodes.lengths, self.config.horizon, self.device)
        returns = scaled_returns(episodes, config.discount).to(self.device)
        dropout = 1.0 if episodes.rewards is None else config.condition_dropout
        net, given = own.adapt(self.denoiser), own.states.features

        def loss(generator: torch.Generator) -> Tensor:
            rows, valid = windows.sample(config.batch_size, generator)
            clean = slots[rows].transpose(1, 2)
            return self.diffusion.loss(net, clean, valid, returns[rows[:, :1]], dropout, generator, given)

        return Phase(
            "diffuser",
            steps,
            list(task_parameters(self.denoiser, task)),
            loss,
            config.lr,
            config.lr_decay,
            max_grad_norm=config.max_grad_norm or None,
            ema_decay=config.ema_decay or None,
            ema_every=config.ema_every,
        )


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
