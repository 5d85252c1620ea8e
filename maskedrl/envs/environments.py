"""Making an environment, and what its observations and actions look like."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from maskedrl.data import Episodes
from maskedrl.data.observations import leaves
from maskedrl.data.optional import require
from maskedrl.errors import UserError

if TYPE_CHECKING:
    from gymnasium import Env, Space

EnvKwargs = Mapping[str, Any] | None


def make(env_id: str, env_kwargs: EnvKwargs = None) -> "Env":
    """`gymnasium.make`, with a wrong id or argument reported as a UserError."""
    gym = require("gymnasium", f"Running {env_id}")
    import_module("maskedrl.envs.registry")
    try:
        with _mujoco_warnings_logged():
            return gym.make(env_id, **{"disable_env_checker": True, **(env_kwargs or {})})
    except (gym.error.Error, AssertionError, ImportError, OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot make the environment {env_id!r}: {error}") from error


def succeeded(info: Mapping[str, Any], earlier: bool | None) -> bool | None:
    """Whether this step or an earlier one reported success; None while no step has reported either way."""
    reported = info.get("success", info.get("is_success"))
    return earlier if reported is None else earlier or bool(reported)


@contextmanager
def _mujoco_warnings_logged() -> Iterator[None]:
    """Left alone, MuJoCo prints its remarks on a model once a copy, and writes ./MUJOCO_LOG.TXT."""
    with ExitStack() as stack:
        if find_spec("mujoco"):
            import mujoco

            stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
        yield


@dataclass(frozen=True, eq=False)
class Spaces:
    """An environment's sizes, under the names that `Episodes` uses."""

    env_id: str
    obs_dim: int
    act_dim: int
    action_low: np.ndarray  # (act_dim,), possibly infinite
    action_high: np.ndarray
    observation_keys: tuple[str, ...]
    time_limit: int | None

    @classmethod
    def of(cls, env: "Env") -> "Spaces":
        assert env.spec is not None
        env_id = env.spec.id
        parts = leaves(_tree(env.observation_space))
        widths = [_width(part, f"{env_id}'s observation {key}".rstrip()) for key, part in parts.items()]
        action: Any = env.action_space
        act_dim = _width(action, f"{env_id}'s action")
        if action.dtype.kind != "f":
            raise UserError(f"{env_id}'s actions are whole numbers; discrete spaces are not supported.")
        keys = tuple(key for key in parts if key)
        low, high = action.low.ravel(), action.high.ravel()
        return cls(env_id, sum(widths), act_dim, low, high, keys, env.spec.max_episode_steps)

    def check(self, episodes: Episodes) -> None:
        """Refuse data that cannot have come from this environment."""
        for key, found, expected in (
            ("observations", episodes.obs_dim, self.obs_dim),
            ("actions", episodes.act_dim, self.act_dim),
        ):
            if found != expected:
                raise UserError(
                    f"{episodes.source}, key {key!r}: has {found} values a step, but {self.env_id} has "
                    f"{expected}. Check the environment's id and arguments."
                )
        if episodes.observation_keys != self.observation_keys:
            raise UserError(
                f"{episodes.source}, key 'observations': has the parts {list(episodes.observation_keys)}, "
                f"but {self.env_id} has {list(self.observation_keys)}."
            )

    def check_time_limit(self) -> None:
        if self.time_limit is None:
            raise UserError(
                f"{self.env_id} has no time limit, so an episode might never end. "
                "Set max_episode_steps in env_kwargs."
            )

    def actions(self, given: Any, *batch: int) -> np.ndarray:
        """A policy's output as (*batch, act_dim), checked and clipped to the action space."""
        shape = (*batch, self.act_dim)
        if given is None:  # NumPy would take it for NaN
            raise UserError("The policy returned None, not an action.")
        try:
            actions = np.asarray(given, dtype=self.action_low.dtype)
        except (RuntimeError, TypeError, ValueError) as error:  # the first is a tensor's, if it needs grad
            raise UserError(f"The policy must return an array of numbers, not {given!r}: {error}") from error
        if actions.shape != shape and not (self.act_dim == 1 and actions.shape == batch):
            raise UserError(f"The policy returned shape {actions.shape}, but {self.env_id} takes {shape}.")
        if not np.isfinite(actions).all():
            raise UserError(f"The policy returned a NaN or infinite action in {self.env_id}.")
        return self.clip(actions.reshape(shape))

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(actions, self.action_low), self.action_high, dtype=self.action_low.dtype)


def spaces(env_id: str, env_kwargs: EnvKwargs = None) -> Spaces:
    """The sizes of an environment that can take a step. Discrete and image spaces are refused."""
    with closing(make(env_id, env_kwargs)) as env:
        found = Spaces.of(env)
        try:
            env.reset(seed=0)
            env.step(found.actions(np.zeros(found.act_dim)).reshape(env.action_space.shape or ()))
        except Exception as error:  # many arguments are first read here, by anybody's code
            raise UserError(f"{env_id} cannot take a step: {error!r}. Check its arguments.") from error
        return found


def _tree(space: "Space") -> Any:
    from gymnasium.spaces import Dict, Tuple

    if isinstance(space, Dict):
        return {key: _tree(part) for key, part in space.items()}
    return tuple(map(_tree, space)) if isinstance(space, Tuple) else space


def _width(space: "Space", name: str) -> int:
    from gymnasium.spaces import Box

    if not isinstance(space, Box) or len(space.shape) > 1:
        found = f"a Box of shape {space.shape}" if isinstance(space, Box) else space
        raise UserError(
            f"{name} is {found}. Only continuous vectors are supported, not discrete spaces or images."
        )
    return math.prod(space.shape)
