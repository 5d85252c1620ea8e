"""The settings and presets of P2DT and of the plain Decision Transformer."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from maskedrl.training.core.config import Config, Count, Fraction, Natural, NonNegative, Positive
from maskedrl.training.strategies import Multitask, find_strategy

Presets = Mapping[str, Mapping[str, Any]]

SMALL = {
    "steps": 2000,
    "width": 96,
    "hidden": 192,
    "general_blocks": 1,
    "expert_blocks": 2,
    "context": 3,
    "dropout": 0.0,
    "return_scale": 0,
    "loss": "absolute",
    "lr": 5e-3,
    "block_lr": 5e-3,
    "shared_lr": 1e-3,
    "lr_decay": 0.02,
    "warmup": 100,
}
# The rate of the original Decision Transformer.
DT_LR = 1e-4


class P2DTConfig(Config):
    """Progressive Prompt Decision Transformer (Wang et al., "P2DT: Mitigating Forgetting in task-incremental
    Learning with progressive prompt Decision Transformer").

    The fields' own values are the preset `paper`.
    """

    presets: ClassVar[Presets] = {"small": SMALL}
    acting: ClassVar[frozenset[str]] = frozenset({"target_returns", "context"})

    method: Literal["p2dt", "dt"] = "p2dt"
    strategy: str = "ewc"
    steps: Count = 20_000

    # The network (Equation 2)
    width: Count = 128
    heads: Count = 1
    hidden: Count = 512
    general_blocks: Natural = 2
    expert_blocks: Natural = 3
    shared_experts: bool = Field(True, strict=True)
    prompt_length: Natural = 20
    context: Count = 20
    max_timestep: Count = 1000
    dropout: Fraction = Field(0.1, lt=1)
    return_scale: NonNegative = 1000.0  # 0 takes the largest return-to-go in the data

    # Updates
    loss: Literal["squared", "absolute"] = "squared"
    batch_size: Count = 64
    lr: Positive = 1e-3  # embeddings, heads and prompts
    block_lr: Positive = 1e-6  # blocks that no earlier task uses
    shared_lr: NonNegative = 1e-6  # blocks that earlier tasks use; 0 freezes them
    lr_decay: Fraction = 1.0
    warmup: Natural = 10_000
    weight_decay: NonNegative = 1e-4
    max_grad_norm: NonNegative = 0.25

    # Acting
    target_quantile: Fraction = 1.0
    target_returns: dict[str, Annotated[float, Field(strict=True)]] = Field(default_factory=dict)

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if find_strategy(str(given.get("strategy", cls.model_fields["strategy"].default))).forgets:
            return {}
        # Nothing is left for a slow rate to protect.
        return {"block_lr": DT_LR if given.get("preset") == "paper" else SMALL["block_lr"]}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [task.name for task in self.tasks]
        if unknown := sorted(self.target_returns.keys() - set(names)):
            raise ValueError(f"target_returns names {unknown[0]!r}, and the tasks are {', '.join(names)}")
        if self.prompt_length and not self.expert_blocks:
            raise ValueError("prompts belong to expert blocks; add one, or set prompt_length = 0")
        if not (self.shared_experts or find_strategy(self.strategy).shared):
            raise ValueError(
                f'strategy = "{self.strategy}" already splits the expert blocks; leave out shared_experts'
            )
        # The preset's own value passes, since a run's config.json lists every setting.
        usual = self.presets.get(self.preset, {}).get(
            "shared_lr", P2DTConfig.model_fields["shared_lr"].default
        )
        if self.shared_lr != usual and (reason := self._why_no_shared_lr()):
            raise ValueError(
                f"shared_lr has no effect with {reason}. Remove it; block_lr is the blocks' rate"
            )
        return self

    def _why_no_shared_lr(self) -> str | None:
        """The choice, if any, under which no task trains blocks that an earlier one has trained."""
        strategy = find_strategy(self.strategy)
        if not strategy.shared or issubclass(strategy, Multitask):
            return f'strategy = "{self.strategy}"'
        if not (self.general_blocks or self.shared_experts):
            return "general_blocks = 0 and shared_experts = false"
        return None


class DTConfig(P2DTConfig):
    """The Decision Transformer (Chen et al., 2021) trained in sequence: no prompts, and no protection."""

    presets: ClassVar[Presets] = {
        "small": SMALL | {"block_lr": 2e-4, "shared_lr": 2e-4},
        "paper": dict.fromkeys(("lr", "block_lr", "shared_lr"), DT_LR),
    }

    method: Literal["dt"] = "dt"
    strategy: str = "finetune"
    prompt_length: Literal[0] = 0
