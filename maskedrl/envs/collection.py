"""Recording a behaviour policy as a Minari dataset."""

import copy
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskedrl.data.minari_folder import PARTIAL
from maskedrl.data.optional import require
from maskedrl.data.paths import user_path
from maskedrl.envs.environments import EnvKwargs, Spaces, make
from maskedrl.envs.policies import Behaviour, BuiltinPolicy, resolve
from maskedrl.errors import UserError

if TYPE_CHECKING:
    from gymnasium import Env
    from minari.data_collector import EpisodeBuffer


def collect(
    policy: str | Behaviour,
    env_id: str | None = None,
    *,
    out: str | os.PathLike[str],
    steps: int = 100_000,
    noise: float | None = None,
    seed: int = 0,
    env_kwargs: EnvKwargs = None,
    progress: bool = False,
) -> Path:
    """Record exactly `steps` steps in a new Minari folder `out`, which appears whole or not at all.

    `policy` is a key of BUILTIN_POLICIES, "module:function", or a callable from one observation to one
    action. The recorded action is clip(clip(action) + noise * N(0, 1)), in the environment's units.
    A built-in policy has its own `env_id` and `noise`; any other needs `env_id` and has noise 0.
    `progress` shows a bar if standard error is a terminal.
    """
    behaviour = resolve(policy)
    if isinstance(behaviour, BuiltinPolicy):
        env_id, noise = env_id or behaviour.env_id, behaviour.noise if noise is None else noise
    noise = noise or 0.0
    if env_id is None:
        raise UserError("Name the environment: only a built-in policy knows its own.")
    if steps < 1 or seed < 0:
        raise UserError(f"steps must be at least 1 and seed at least 0, not {steps} and {seed}.")
    if not 0 <= noise < math.inf:
        raise UserError(f"noise must be a standard deviation of 0 or more, not {noise}.")
    folder = user_path(out).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} already exists and is never overwritten. Choose a new folder.")

    name = policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)
    description = f"{name} in {env_id}, action noise {noise}, seed {seed}"
    tqdm = require("tqdm", "Collecting data").tqdm
    with make(env_id, env_kwargs) as env:
        spaces = Spaces.of(env)
        with (
            _staging(folder) as staging,
            tqdm(total=steps, desc=f"collect {name}", unit="step", disable=None if progress else True) as bar,
        ):
            # A folder of our own inside the private one, so that it has the usual permissions.
            draft = Path(staging, "dataset")
            storage = _new_storage(draft, env, folder.name, description)
            recorder = _Recorder(env, spaces, behaviour, noise, seed)
            storage.update_episodes(recorder.episodes(steps, bar))
            if recorder.cut_short:
                storage.update_episode_metadata([{PARTIAL: True}], [storage.total_episodes - 1])
            try:
                draft.rename(folder)  # fails, rather than replaces, if the folder was filled meanwhile
            except OSError as error:
                raise UserError(f"Cannot create {out}: {error.strerror}. Choose a new folder.") from error
    return user_path(out)


def _staging(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".collecting-", dir=folder.parent)
    except OSError as error:
        raise UserError(f"Cannot write in {folder.parent}: {error.strerror}.") from error


def _new_storage(folder: Path, env: "Env", name: str, description: str) -> Any:
    minari = require("minari", "Collecting data")
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir()
    # An environment registered by class rather than by import path has no spec that can be stored.
    spec = env.spec if env.spec and isinstance(env.spec.entry_point, str) else None
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space, spec)
    name = re.sub(r"[^-\w]", "_", name)
    storage.update_metadata(
        {
            "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
            "minari_version": minari.__version__,
            "description": description,
        }
    )
    return storage


class _Recorder:
    def __init__(self, env: "Env", spaces: Spaces, behaviour: Behaviour, noise: float, seed: int) -> None:
        self.env, self.spaces, self.behaviour, self.noise = env, spaces, behaviour, noise
        # Separate streams, so that datasets of different noise share their initial states.
        self.resets, self.errors = np.random.default_rng(seed).spawn(2)
        self.cut_short = False

    def episodes(self, steps: int, bar: Any) -> Iterator["EpisodeBuffer"]:
        while steps:
            episode = self._episode(steps)
            steps -= len(episode)
            bar.update(len(episode))
            yield episode

    def _episode(self, most: int) -> "EpisodeBuffer":
        from minari.data_collector import EpisodeBuffer

        seed = int(self.resets.integers(2**31))
        observation, _ = self.env.reset(seed=seed)
        # Copies, since an environment may reuse its buffer and a policy may write in its argument.
        observations, rewards = [copy.deepcopy(observation)], []
        actions: list[np.ndarray] = []
        terminated = truncated = False
        while not (terminated or truncated or len(actions) == most):
            action = self.spaces.actions(self.behaviour(observation))
            action = self.spaces.clip(action + self.errors.normal(0, self.noise, action.shape))
            action = action.reshape(self.env.action_space.shape or ())
            observation, reward, terminated, truncated, _ = self.env.step(action.copy())
            observations.append(copy.deepcopy(observation))
            actions.append(action)
            rewards.append(float(reward))
        self.cut_short = not (terminated or truncated)
        earlier = [False] * (len(actions) - 1)
        return EpisodeBuffer(
            seed=seed,
            observations=_stack(observations),
            actions=np.stack(actions),
            rewards=rewards,
            terminations=[*earlier, bool(terminated)],
            truncations=[*earlier, bool(truncated) or self.cut_short],
        )


def _stack(steps: list[Any]) -> Any:
    """A list of nested observations -> the same nesting, of arrays over time."""
    if isinstance(steps[0], dict):
        return {key: _stack([step[key] for step in steps]) for key in steps[0]}
    if isinstance(steps[0], tuple):
        return tuple(_stack(list(part)) for part in zip(*steps, strict=True))
    return np.stack(steps)
