"""Behaviour policies for `collect`: the built-in ones, actor files, and the user's by name."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskedrl.data.optional import import_named
from maskedrl.envs.actors import Actor
from maskedrl.errors import UserError
from maskedrl.paths import user_path

if TYPE_CHECKING:
    from gymnasium import Env

Behaviour = Callable[[Any], Any]  # one observation, as the environment gives it -> one action


@dataclass(frozen=True)
class BuiltinPolicy:
    """action = clip(weight @ observation + bias, -1, 1), trained by scripts/train_policies.py."""

    name: str
    env_id: str
    noise: float

    @cached_property
    def _parameters(self) -> tuple[np.ndarray, np.ndarray]:
        stored = json.loads((files("maskedrl.envs") / "weights" / f"{self.name}.json").read_bytes())
        return np.array(stored["weight"]), np.array(stored["bias"])

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        """(..., obs_dim) -> (..., act_dim), without noise."""
        weight, bias = self._parameters
        if np.shape(observation)[-1:] != weight.shape[1:]:
            raise UserError(
                f"{self.name} takes the {weight.shape[1]} observations of {self.env_id}, "
                f"not shape {np.shape(observation)}."
            )
        return (observation @ weight.T + bias).clip(-1, 1)


BUILTIN_POLICIES = {
    policy.name: policy
    for policy in (
        BuiltinPolicy("hopper-medium", "Hopper-v5", noise=0.1),
        BuiltinPolicy("walker2d-medium", "Walker2d-v5", noise=0.1),
        BuiltinPolicy("halfcheetah-medium", "HalfCheetah-v5", noise=0.1),
    )
}


SCRIPTED = "scripted"  # the expert that comes with a Meta-World task


@dataclass(frozen=True)
class Source:
    """A policy, and how it is played for a dataset.

    `policy` is a key of BUILTIN_POLICIES, "scripted", an .npz actor file, "module:function", or a callable.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012  (for files of recipes)

    policy: str | Path | Behaviour
    noise: float | None = None  # of a Gaussian added to the action; None: a built-in policy's own, else 0
    sample: bool = False  # draw from an actor file's own distribution
    steer: bool = False  # turn a forward-running Ant policy towards Ant-dir's goal

    def __post_init__(self) -> None:
        named = self.builtin or self.file or self.policy == SCRIPTED
        if isinstance(self.policy, str) and not named and ":" not in self.policy:
            raise UserError(
                f"Unknown policy {self.policy!r}. Give {', '.join(BUILTIN_POLICIES)}, {SCRIPTED}, "
                "an .npz actor file or 'module:function'."
            )
        if not 0 <= self.std < math.inf:
            raise UserError(f"noise must be a standard deviation of 0 or more, not {self.noise}.")
        if self.sample and self.file is None:
            raise UserError(f"Only an .npz actor file can be sampled, not {self.name}. Give noise instead.")

    def __str__(self) -> str:
        ways = ["sampled"] * self.sample + ["steered"] * self.steer + [f"action noise {self.std}"]
        return f"{self.name} ({', '.join(ways)})"

    @property
    def name(self) -> str:
        if self.file or isinstance(self.policy, str):
            return str(self.file.stem if self.file else self.policy)
        return getattr(self.policy, "__name__", type(self.policy).__name__)

    @property
    def file(self) -> Path | None:
        named = isinstance(self.policy, str) and self.policy.lower().endswith(".npz")
        return user_path(str(self.policy)) if named or isinstance(self.policy, Path) else None

    @property
    def builtin(self) -> BuiltinPolicy | None:
        found = BUILTIN_POLICIES.get(self.policy) if isinstance(self.policy, str) else self.policy
        return found if isinstance(found, BuiltinPolicy) else None

    @property
    def std(self) -> float:
        default = self.builtin.noise if self.builtin else 0.0
        return default if self.noise is None else self.noise

    def behaviour(self, env: "Env", rng: np.random.Generator) -> Behaviour:
        """The policy in `env`, without the added noise."""
        found = self._find(env, rng)
        if not callable(found):
            raise UserError(f"The policy {self.name!r} is not a function from an observation to an action.")
        if not self.steer:
            return found
        from maskedrl.envs.ant_dir import AntDir, steer

        if not isinstance(env.unwrapped, AntDir):
            raise UserError("A policy can be steered only in maskedrl/AntDir-v0.")
        return steer(found, env.unwrapped.goal)

    def _find(self, env: "Env", rng: np.random.Generator) -> object:
        if self.file:
            return Actor(self.file, rng if self.sample else None)
        if self.builtin or not isinstance(self.policy, str):
            return self.builtin or self.policy
        if self.policy == SCRIPTED:
            from maskedrl.envs.meta_world import MetaWorld

            if not isinstance(env.unwrapped, MetaWorld):
                raise UserError("Only maskedrl/MetaWorld-v0 has scripted experts.")
            return env.unwrapped.expert
        return import_named(self.policy, "policy")
