"""Behaviour policies for `collect`: the built-in ones, and the user's by name."""

import json
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from maskedrl.errors import UserError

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


def resolve(policy: str | Behaviour) -> Behaviour:
    """A built-in name, "module:function" or a callable -> the callable."""
    if not isinstance(policy, str):
        found = policy
    elif policy in BUILTIN_POLICIES:
        found = BUILTIN_POLICIES[policy]
    elif ":" in policy:
        found = _import(policy)
    else:
        raise UserError(
            f"Unknown policy {policy!r}. Give {', '.join(BUILTIN_POLICIES)} or 'module:function'."
        )
    if not callable(found):
        raise UserError(f"The policy {policy!r} is not a function from an observation to an action.")
    return found


def _import(name: str) -> Behaviour:
    # An installed command, unlike `python -m`, does not look for modules in the current folder.
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(f"Cannot import the policy {name!r}: {error}") from error
    finally:
        sys.path.remove(here)
