"""VQ-CD's settings and presets."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from maskedrl.training.core.config import Config, Count, Fraction, NonNegative, Positive

SMALL = {
    "steps": 3000,
    "openings": 0.2,
    "mlp_batch_size": 256,
    "mlp_lr": 3e-3,
    "mlp_lr_decay": 0.02,
    "align_ratio": 1.0,
    "inverse_ratio": 4.0,
    "inverse_loss": "action",
    "inverse_noise": 1.0,
    "inverse_context": True,
    "base": 64,
    "mults": (1, 2),
    "horizon": 4,
    "target": "clean",
    "condition_dropout": 0.1,
    "discount": 0.999,
    "batch_size": 128,
    "lr": 4e-3,
    "lr_decay": 0.01,
    "max_grad_norm": 1.0,
    "ema_decay": 0.9,
    "sampling_steps": 5,
    "temperature": 0.5,
}

QUANTIZER = ("codes", "commitment", "max_sq_norm")
AUTOENCODER = ("code_dim", "state_latents", "action_latents", "align_ratio")
INVERSE = ("inverse_ratio", "inverse_loss", "inverse_noise", "inverse_context")
MLPS = ("hidden", "mlp_batch_size", "mlp_lr", "mlp_lr_decay")
OPTIONAL = {*QUANTIZER, *AUTOENCODER, *INVERSE, *MLPS, "kl_weight", "padded_states", "padded_actions"}


class VQCDConfig(Config):
    """Vector-Quantized Continual Diffuser (Hu et al., "Solving Continual Offline RL through Selective
    Weights Activation on Aligned Spaces").

    The fields' own values are the preset `paper`: Table 3 wherever it has the setting.
    """

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"small": SMALL}
    acting = frozenset({"sampler", "sampling_steps", "target_return", "guidance", "temperature"})

    method: Literal["vqcd"] = "vqcd"
    strategy: str = "masks"
    steps: Count = 500_000
    openings: Fraction = 0.0

    # Space alignment (Equation 2) and inverse dynamics
    alignment: Literal["vq", "ae", "vae", "padding", "none"] = "vq"
    codes: Count = 512
    code_dim: Count = 2
    state_latents: Count = 10
    action_latents: Count = 5
    commitment: NonNegative = 0.25
    max_sq_norm: Positive = 3.0
    kl_weight: Positive = 0.01
    padded_states: Count = 20
    padded_actions: Count = 10
    hidden: Count = 256
    mlp_batch_size: Count = 32
    mlp_lr: Positive = 1e-3
    mlp_lr_decay: Fraction = 0.1
    align_ratio: Positive = 1.0
    inverse_ratio: Positive = 1.0
    inverse_loss: Literal["latent", "action"] = "latent"
    inverse_noise: NonNegative = 0.0
    inverse_context: bool = Field(False, strict=True)

    # The diffuser (Equations 1 and 3)
    denoiser: Literal["unet", "mlp"] = "unet"
    diffuse: Literal["states", "states-and-actions"] = "states"
    base: Count = 128
    mults: tuple[Count, ...] = Field((1, 4, 8), min_length=1)
    horizon: Count = Field(8, gt=1)
    diffusion_steps: Count = 200
    target: Literal["noise", "clean"] = "noise"
    condition_dropout: Fraction = Field(0.25, lt=1)
    discount: Fraction = 0.99
    batch_size: Count = 32
    lr: Positive = 3e-4
    lr_decay: Fraction = 1.0
    max_grad_norm: NonNegative = 0.0
    ema_decay: Fraction = Field(0.995, lt=1)
    ema_every: Count = 10

    # Acting
    sampler: Literal["ddim", "ddpm"] = "ddim"
    sampling_steps: Count = 10
    target_return: NonNegative = 0.95
    guidance: NonNegative = 1.2
    temperature: NonNegative = 1.0

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given.get("sampler") != "ddpm":
            return {}
        return {"sampling_steps": given.get("diffusion_steps", cls.model_fields["diffusion_steps"].default)}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sampling_steps > self.diffusion_steps:
            raise ValueError(f"sampling_steps must be at most diffusion_steps ({self.diffusion_steps})")
        if self.condition_dropout == 0 and self.guidance != 1:
            raise ValueError("with condition_dropout = 0 no unconditioned model is learned; set guidance = 1")
        return self

    def unused(self) -> dict[str, str]:
        """The settings that this variant never reads, each with the choice that makes it so."""
        alignment, diffuse = f'alignment = "{self.alignment}"', f'diffuse = "{self.diffuse}"'
        encodes, inverts = self.alignment in ("vq", "ae", "vae"), self.diffuse == "states"
        rules = [
            (QUANTIZER, self.alignment == "vq", alignment),
            (AUTOENCODER, encodes, alignment),
            (["kl_weight"], self.alignment == "vae", alignment),
            (["padded_actions"], not inverts, diffuse),
            (["padded_states", "padded_actions"], self.alignment == "padding", alignment),
            (INVERSE, inverts, diffuse),
            (MLPS, encodes or inverts, f"{alignment} and {diffuse}"),
        ]
        return {key: reason for keys, used, reason in rules if not used for key in keys}

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unused(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, Mapping):
            return validate(given)
        given = {key: value for key, value in given.items() if value is not None or key not in OPTIONAL}
        config = validate(given)
        if found := [
            f"{key} has no effect with {why}" for key, why in config.unused().items() if key in given
        ]:
            raise ValueError(f"{'; '.join(found)}. Remove {'them' if len(found) > 1 else 'it'}")
        return config

    @model_serializer(mode="wrap")
    def _blank_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Unused settings are written as null, so that what a run saves can be read again."""
        unused = self.unused()
        return {key: None if key in unused else value for key, value in dump(self).items()}
