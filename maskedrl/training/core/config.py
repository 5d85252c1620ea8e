"""The settings that every method shares. Each method adds its own in a subclass of `Config`."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

Natural = Annotated[int, Field(ge=0, strict=True)]
Count = Annotated[int, Field(ge=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]

BACKSLASHES = "Between double quotes a backslash starts an escape: write a path with / or in single quotes"


class Section(BaseModel):
    """A table of settings: immutable, with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TaskConfig(Section):
    """One task: its data and, for roll-outs, its Gymnasium environment."""

    name: str
    data: Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]
    env: str | None = None
    env_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    steps: Count | None = None
    time_limit: Count | None = None  # of the data's episodes

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name or not name.isprintable() or name != name.strip():
            raise ValueError(f"a name must be printable text with no space at either end, not {name!r}")
        return name

    @field_validator("data")
    @classmethod
    def _unescaped(cls, data: str) -> str:
        if any(character < " " for character in data):
            raise ValueError(f"{data!r} holds a control character. {BACKSLASHES}")
        return data

    @model_validator(mode="after")
    def _kwargs_need_env(self) -> "TaskConfig":
        if self.env_kwargs and self.env is None:
            raise ValueError("env_kwargs is given without env")
        return self


class Config(Section):
    """A run's settings. A value comes from the user, else from the preset, else from its field."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    acting: ClassVar[frozenset[str]] = frozenset()  # the method's settings that may be edited after training

    method: str
    strategy: str = "finetune"  # against forgetting; its own settings join these
    preset: Literal["small", "paper"] = "small"
    seed: Natural = 0
    device: str = "cpu"
    steps: Count
    capacity: Count | None = Field(None, lt=2**15)
    episodes: Natural = 10
    eval_every: Natural = 0
    checkpoint_seconds: NonNegative = 60.0
    tensorboard: bool = Field(False, strict=True)
    tasks: tuple[TaskConfig, ...]

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {**cls.presets.get(str(given.get("preset", "small")), {}), **cls.implied(given), **given}

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Defaults that follow from what the user gave."""
        return {}

    @field_validator("tasks")
    @classmethod
    def _distinct(cls, tasks: tuple[TaskConfig, ...]) -> tuple[TaskConfig, ...]:
        names = [task.name for task in tasks]
        if not names:
            raise ValueError("at least one [[tasks]] entry is needed")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tasks are named {repeated[0]!r}; give each its own name")
        return tasks


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice most like `word`, or else all of them."""
    choices = list(choices)
    folded = {choice.casefold(): choice for choice in choices}
    if close := difflib.get_close_matches(word.casefold(), folded, n=1):
        return f" Did you mean {folded[close[0]]!r}?"
    return f" Choose from {', '.join(choices)}."
