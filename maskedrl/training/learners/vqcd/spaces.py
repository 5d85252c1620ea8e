"""What a VQ-CD task keeps outside the diffuser: its aligned spaces and its inverse dynamics."""

import math
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor, nn

from maskedrl.data import Episodes, Normalizer, Windows
from maskedrl.errors import UserError
from maskedrl.models import Autoencoder, InverseDynamics, QuantizedAutoencoder, VariationalAutoencoder
from maskedrl.models.diffusion import Denoiser, Padded, masked_mean
from maskedrl.training.core.method import Phase
from maskedrl.training.core.seeds import derive_seed, seeded
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.learners.vqcd.config import VQCDConfig

# Rows encoded at a time, which bounds the memory of the encoder's activations.
BLOCK_ROWS = 1 << 14


class AlignedSpace(nn.Module):
    """One task's states or actions (B, dim) <-> standardised features (B, features)."""

    def __init__(self, dim: int, latents: int, config: VQCDConfig, seed: int) -> None:
        super().__init__()
        self.config = config
        self.autoencoder = _autoencoder(dim, latents, config, seed)
        self.features = dim if self.autoencoder is None else self.autoencoder.features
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

    def align(self, name: str, data: Tensor, steps: int) -> Iterator[Phase]:
        config, autoencoder = self.config, self.autoencoder
        self.raw.fit(data)
        if autoencoder is None:
            return

        def loss(generator: torch.Generator) -> Tensor:
            rows = torch.randint(len(data), (config.mlp_batch_size,), generator=generator, device=data.device)
            return autoencoder.loss(self.raw(data[rows]), generator)

        yield _mlp_phase(name, steps * config.align_ratio, autoencoder, loss, config, autoencoder.constrain)
        autoencoder.freeze()


class TaskModules(nn.Module):
    """Translates between one task and the diffuser.

    A slot of the task's plans has `features` numbers: the state's, and then the action's if actions are
    diffused. They fill the `columns` of a denoiser that is `width` features wide.
    """

    columns: Tensor

    def __init__(self, task: TaskInfo, config: VQCDConfig) -> None:
        super().__init__()
        self.config = config
        states, actions, weights = (
            derive_seed(config.seed, task.name, part) for part in ("state codes", "action codes", "weights")
        )
        with seeded(weights):
            self.states = AlignedSpace(task.obs_dim, config.state_latents, config, states)
            self.actions = AlignedSpace(task.act_dim, config.action_latents, config, actions)
            sizes = self.states.features, self.actions.features
            present = task.obs_dim if config.inverse_context else sizes[0]
            inverts = config.diffuse == "states"
            self.inverse = InverseDynamics(present, *sizes, config.hidden) if inverts else None
        self.sizes = sizes if self.inverse is None else sizes[:1]
        self.widths = (
            _padded_widths(task, self.sizes, config) if config.alignment == "padding" else self.sizes
        )
        self.features, self.width = sum(self.sizes), sum(self.widths)
        columns = [torch.arange(size) + sum(self.widths[:part]) for part, size in enumerate(self.sizes)]
        self.register_buffer("columns", torch.cat(columns), persistent=False)

    def adapt(self, denoiser: Denoiser) -> Denoiser:
        """The shared denoiser, as one for this task's plans."""
        return denoiser if self.features == self.width else Padded(denoiser, self.columns, self.width)

    def action(self, plan: Tensor, observation: Tensor) -> Tensor:
        """The action that begins `plan` (B, features, H), which was made from `observation`."""
        if self.inverse is None:
            return self.actions.decode(plan[:, self.states.features :, 0])
        present = self.states.raw(observation) if self.config.inverse_context else plan[..., 0]
        return self.actions.decode(self.inverse(present, plan[..., 1]))

    def phases(self, episodes: Episodes, steps: int) -> Generator[Phase, None, Tensor]:
        """Learn these modules. Returns every step of the data as a slot of a plan, (N, features).

        They never see a return: told it, the inverse model becomes a policy that has no use for the plan.
        """
        observations = torch.as_tensor(episodes.observations, device=self.columns.device)
        recorded = torch.as_tensor(episodes.actions, device=self.columns.device)
        yield from self.states.align("align states", observations, steps)
        yield from self.actions.align("align actions", recorded, steps)
        states, actions = self.states.encode_data(observations), self.actions.encode_data(recorded)
        config, inverse = self.config, self.inverse
        if inverse is None:
            return torch.cat([states, actions], 1)
        pairs = Windows(episodes.lengths, 2, states.device, config.openings)

        def loss(generator: torch.Generator) -> Tensor:
            rows, valid = pairs.sample(config.mlp_batch_size, generator)
            now, following = rows[:, 0], states[rows[:, 1]]
            present = self.states.raw(observations[now]) if config.inverse_context else states[now]
            # When acting, the next state is generated and so inexact.
            error = torch.randn(following.shape, generator=generator, device=following.device)
            predicted = inverse(present, following.add(error, alpha=config.inverse_noise))
            if config.inverse_loss == "latent":
                errors = (predicted - actions[now]).square()
            else:
                # The absolute error gives the median. The mean of noisy actions that were clipped at their
                # bounds is weaker than what the policy meant.
                errors = (self.actions.decode(predicted) - recorded[now]).abs() / self.actions.raw.std
            return masked_mean(errors.mean(1), valid[:, 1])

        yield _mlp_phase("inverse dynamics", steps * config.inverse_ratio, inverse, loss, config)
        return states


def _autoencoder(dim: int, latents: int, config: VQCDConfig, seed: int) -> Autoencoder | None:
    features = latents * config.code_dim
    match config.alignment:
        case "vq":
            return QuantizedAutoencoder(
                dim,
                latents,
                code_dim=config.code_dim,
                codes=config.codes,
                hidden=config.hidden,
                commitment=config.commitment,
                max_sq_norm=config.max_sq_norm,
                seed=seed,
            )
        case "ae":
            return Autoencoder(dim, features, hidden=config.hidden)
        case "vae":
            return VariationalAutoencoder(dim, features, hidden=config.hidden, kl_weight=config.kl_weight)
        case "padding" | "none":
            return None


def _padded_widths(task: TaskInfo, sizes: tuple[int, ...], config: VQCDConfig) -> tuple[int, ...]:
    widths = {"states": config.padded_states, "actions": config.padded_actions}
    for (name, width), size in zip(widths.items(), sizes, strict=False):
        if size > width:
            raise UserError(
                f"The {name} of task {task.name!r} have {size} numbers, and padded_{name} is {width}. "
                f"Set it to {size} or more, in a new run: a run's denoiser cannot be widened."
            )
    return tuple(widths.values())[: len(sizes)]


def _mlp_phase(
    name: str,
    updates: float,
    module: nn.Module,
    loss: Callable[[torch.Generator], Tensor],
    config: VQCDConfig,
    after_update: Callable[[], object] | None = None,
) -> Phase:
    parameters, rates = [*module.parameters()], (config.mlp_lr, config.mlp_lr_decay)
    return Phase(
        name, math.ceil(updates), parameters, loss, *rates, after_update=after_update, playable=False
    )
