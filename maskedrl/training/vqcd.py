"""VQ-CD (Algorithm 1): align a task's spaces, then train its share of one diffuser on state sequences."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Normalizer, Windows
from maskedrl.errors import UserError
from maskedrl.models import Diffusion, InverseDynamics, QuantizedAutoencoder, Sampler, TemporalUNet
from maskedrl.models.diffusion import masked_mean
from maskedrl.nn import add_task, load, save, set_task, task_parameters
from maskedrl.training.config import Config
from maskedrl.training.method import Actor, Method, Phase
from maskedrl.training.seeds import derive_seed, seeded
from maskedrl.training.tasks import TaskInfo
from maskedrl.training.vqcd_config import VQCDConfig

# Rows encoded at a time, which bounds the memory of the encoder's activations.
BLOCK_ROWS = 1 << 14


class AlignedSpace(nn.Module):
    """One task's states or actions (B, dim) <-> standardised features (B, features) of a shared width."""

    def __init__(self, dim: int, latents: int, config: VQCDConfig, seed: int) -> None:
        super().__init__()
        self.autoencoder = None
        self.features = dim
        if config.alignment == "vq":
            self.autoencoder = QuantizedAutoencoder(
                dim,
                latents,
                code_dim=config.code_dim,
                codes=config.codes,
                hidden=config.hidden,
                commitment=config.commitment,
                max_sq_norm=config.max_sq_norm,
                seed=seed,
            )
            self.features = self.autoencoder.features
        self.raw, self.latent = Normalizer(dim), Normalizer(self.features)

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        x = self.raw(x)
        return self.latent(x if self.autoencoder is None else self.autoencoder.encode(x))

    def decode(self, z: Tensor) -> Tensor:
        z = self.latent.inverse(z)
        return self.raw.inverse(z if self.autoencoder is None else self.autoencoder.decode(z))

    def encode_data(self, data: Tensor) -> Tensor:
        """Encode all of a task's data, once, and standardise the features by it."""
        features = torch.cat([self.encode(block) for block in data.split(BLOCK_ROWS)])
        return self.latent.fit(features)(features)


class TaskModules(nn.Module):
    """What a task keeps outside the diffuser."""

    def __init__(self, task: TaskInfo, config: VQCDConfig) -> None:
        super().__init__()
        states, actions, weights = (
            derive_seed(config.seed, task.name, part) for part in ("state codes", "action codes", "weights")
        )
        with seeded(weights):
            self.states = AlignedSpace(task.obs_dim, config.state_latents, config, states)
            self.actions = AlignedSpace(task.act_dim, config.action_latents, config, actions)
            self.inverse = InverseDynamics(self.states.features, self.actions.features, config.hidden)


class Planner(Actor):
    """Generates the states that follow the present one, and takes the action that leads to the first."""

    def __init__(self, own: TaskModules, sampler: Sampler) -> None:
        self.own, self.sampler = own, sampler

    def __call__(self, observation: Tensor, reward: Tensor, generator: torch.Generator) -> Tensor:
        state = self.own.states.encode(observation)
        plan = self.sampler(state, generator)
        return self.own.actions.decode(self.own.inverse(state, plan[..., 1]))


class VQCD(Method):
    """`denoiser` is the one masked U-Net; `own[task]` holds a task's alignment and inverse dynamics."""

    config_class = VQCDConfig

    def __init__(self, config: VQCDConfig, tasks: Sequence[TaskInfo]) -> None:
        super().__init__(config, tasks)
        self.config = config
        own = [TaskModules(task, config) for task in tasks]
        self.own = nn.ModuleList(own)
        self.diffusion = Diffusion(config.diffusion_steps, config.target)
        seed = derive_seed(config.seed, "denoiser")
        with seeded(seed):
            self.denoiser = TemporalUNet(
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
        states = torch.as_tensor(episodes.observations, device=self.device)
        actions = torch.as_tensor(episodes.actions, device=self.device)
        for name, space, data in (("states", own.states, states), ("actions", own.actions, actions)):
            space.raw.fit(data)
            if space.autoencoder is not None:
                yield self._align(f"align {name}", space.autoencoder, space.raw, data, steps)
                space.autoencoder.requires_grad_(False).quantizer.freeze()
        states = own.states.encode_data(states)
        yield self._invert(own, states, actions, episodes, steps)
        yield self._diffuse(task, states, episodes, steps)

    def actor(self, task: int) -> Planner:
        config, own = self.config, self._select(task)
        sampler = Sampler(
            self.diffusion,
            self.denoiser,
            config.horizon,
            steps=config.sampling_steps,
            eta=float(config.sampler == "ddpm"),
            ret=None if self.tasks[task].data_return is None else config.target_return,
            guidance=config.guidance,
            temperature=config.temperature,
        )
        return Planner(own, sampler)

    def _width(self) -> int:
        widths = {own.states.features for own in self.own if isinstance(own, TaskModules)}
        if len(widths) > 1:
            raise UserError(
                f'alignment = "none" needs observations of one size, and the tasks have {sorted(widths)}. '
                'Use alignment = "vq".'
            )
        return widths.pop()

    def _select(self, task: int) -> TaskModules:
        set_task(self.denoiser, task)
        own = self.own[task]
        assert isinstance(own, TaskModules)
        return own

    def _align(
        self, name: str, autoencoder: QuantizedAutoencoder, normalize: Normalizer, data: Tensor, steps: int
    ) -> Phase:
        size = (self.config.mlp_batch_size,)

        def loss(generator: torch.Generator) -> Tensor:
            rows = torch.randint(len(data), size, generator=generator, device=data.device)
            return autoencoder.loss(normalize(data[rows]))

        updates = steps * self.config.align_ratio
        return self._mlp_phase(name, updates, autoencoder, loss, autoencoder.quantizer.project_)

    def _invert(
        self, own: TaskModules, states: Tensor, actions: Tensor, episodes: Episodes, steps: int
    ) -> Phase:
        config, pairs = self.config, Windows(episodes.lengths, 2, self.device)
        latents = own.actions.encode_data(actions)

        def loss(generator: torch.Generator) -> Tensor:
            rows, valid = pairs.sample(config.mlp_batch_size, generator)
            state, following = states[rows].unbind(1)
            # When acting, the next state is generated and so inexact.
            error = torch.randn(following.shape, generator=generator, device=following.device)
            predicted = own.inverse(state, following.add(error, alpha=config.inverse_noise))
            if config.inverse_loss == "latent":
                errors = (predicted - latents[rows[:, 0]]).square()
            else:
                # The absolute error gives the median. The mean of noisy actions that were clipped at their
                # bounds is weaker than what the policy meant.
                errors = (own.actions.decode(predicted) - actions[rows[:, 0]]).abs() / own.actions.raw.std
            return masked_mean(errors.mean(1), valid[:, 1])

        return self._mlp_phase("inverse dynamics", steps * config.inverse_ratio, own.inverse, loss)

    def _mlp_phase(
        self,
        name: str,
        updates: float,
        module: nn.Module,
        loss: Callable[[torch.Generator], Tensor],
        after_update: Callable[[], object] | None = None,
    ) -> Phase:
        rates = self.config.mlp_lr, self.config.mlp_lr_decay
        return Phase(
            name,
            math.ceil(updates),
            [*module.parameters()],
            loss,
            *rates,
            after_update=after_update,
            playable=False,
        )

    def _diffuse(self, task: int, states: Tensor, episodes: Episodes, steps: int) -> Phase:
        config, windows = self.config, Windows(episodes.lengths, self.config.horizon, self.device)
        returns = scaled_returns(episodes, config.discount).to(self.device)
        dropout = 1.0 if episodes.rewards is None else config.condition_dropout

        def loss(generator: torch.Generator) -> Tensor:
            rows, valid = windows.sample(config.batch_size, generator)
            clean = states[rows].transpose(1, 2)
            return self.diffusion.loss(self.denoiser, clean, valid, returns[rows[:, :1]], dropout, generator)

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
