"""Recording behaviour policies as a Minari dataset."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskedrl.data.minari_folder import PARTIAL
from maskedrl.data.optional import require
from maskedrl.envs.environments import EnvKwargs, Spaces, make, succeeded
from maskedrl.envs.policies import Behaviour, Source
from maskedrl.errors import UserError
from maskedrl.paths import holds_files, user_path

if TYPE_CHECKING:
    from gymnasium import Env
    from minari.data_collector import EpisodeBuffer

Given = str | Path | Behaviour | Source

DEFAULT_STEPS = 100_000
MOST_FAILURES = 100  # in a row, before a search for successful episodes is given up


def collect(
    policy: Given | Sequence[Given],
    env_id: str | None = None,
    *,
    out: str | os.PathLike[str],
    steps: int | None = None,
    successes: int | None = None,
    noise: float | None = None,
    sample: bool = False,
    steer: bool = False,
    seed: int = 0,
    env_kwargs: EnvKwargs = None,
    progress: bool = False,
) -> Path:
    """Record a new Minari folder `out`, which appears whole or not at all.

    It holds exactly `steps` steps (default 100,000), or else `successes` successful episodes and no others.
    Several policies take equal shares in turn, changing between episodes. `noise`, `sample` and `steer`
    make a `Source` of each policy that is not one already. The recorded action is
    clip(clip(action) + noise * N(0, 1)), in the environment's units. Only a built-in policy needs no
    `env_id`. `progress` shows a bar if standard error is a terminal.
    """
    given = policy if isinstance(policy, Sequence) and not isinstance(policy, str) else [policy]
    sources = [each if isinstance(each, Source) else Source(each, noise, sample, steer) for each in given]
    if not sources:
        raise UserError("Give at least one policy.")
    env_id = env_id or next((source.builtin.env_id for source in sources if source.builtin), None)
    if env_id is None:
        raise UserError("Name the environment: only a built-in policy knows its own.")
    total = dataset_size(steps, successes)
    if seed < 0:
        raise UserError(f"seed must be at least 0, not {seed}.")
    folder = user_path(out).resolve()
    if holds_files(folder) or (folder.exists() and not folder.is_dir()):
        raise UserError(f"{out} already exists and is never overwritten. Choose a new folder.")

    description = f"{', '.join(map(str, sources))} in {env_id}, seed {seed}"
    unit = "episode" if successes else "step"
    tqdm = require("tqdm", "Collecting data").tqdm
    with make(env_id, env_kwargs) as env:
        recorder = _Recorder(env, sources, seed)
        with (
            _staging(folder) as staging,
            tqdm(total=total, desc=folder.name, unit=unit, disable=None if progress else True) as bar,
        ):
            # A folder of our own inside the private one, so that it has the usual permissions.
            draft = Path(staging, "dataset")
            storage = _new_storage(draft, env, folder.name, description)
            storage.update_episodes((recorder.successes if successes else recorder.steps)(total, bar))
            if recorder.cut_short:
                storage.update_episode_metadata([{PARTIAL: True}], [storage.total_episodes - 1])
            try:
                draft.rename(folder)  # fails, rather than replaces, if the folder was filled meanwhile
            except OSError as error:
                raise UserError(f"Cannot create {out}: {error.strerror}. Choose a new folder.") from error
    return user_path(out)


def dataset_size(steps: int | None, successes: int | None) -> int:
    """Whichever is given."""
    if steps is not None and successes is not None:
        raise UserError("Give steps or successes, not both.")
    size = next(amount for amount in (successes, steps, DEFAULT_STEPS) if amount is not None)
    if size < 1:
        raise UserError(f"{'steps' if successes is None else 'successes'} must be at least 1, not {size}.")
    return size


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
    def __init__(self, env: "Env", sources: Sequence[Source], seed: int) -> None:
        self.env, self.spaces = env, Spaces.of(env)
        # Separate streams, so that datasets of different noise share their initial states.
        samples = np.random.default_rng(seed)
        self.resets, self.errors = samples.spawn(2)
        self.players = [(source.behaviour(env, samples), source.std) for source in sources]
        self.cut_short = False

    def steps(self, total: int, bar: Any) -> Iterator["EpisodeBuffer"]:
        done = 0
        while done < total:
            episode, _ = self._episode(*self._player(done, total), most=total - done)
            done += len(episode)
            bar.update(len(episode))
            yield episode

    def successes(self, total: int, bar: Any) -> Iterator["EpisodeBuffer"]:
        self.spaces.check_time_limit()
        for done in range(total):
            yield self._success(*self._player(done, total))
            bar.update()

    def _player(self, done: int, total: int) -> tuple[Behaviour, float]:
        return self.players[done * len(self.players) // total]

    def _success(self, behaviour: Behaviour, noise: float) -> "EpisodeBuffer":
        for _ in range(MOST_FAILURES):
            episode, success = self._episode(behaviour, noise)
            if success is None:
                raise UserError(f"{self.spaces.env_id} does not report success. Give steps instead.")
            if success:
                return episode
        raise UserError(f"The policy failed {MOST_FAILURES} times in a row in {self.spaces.env_id}.")

    def _episode(
        self, behaviour: Behaviour, noise: float, most: int | None = None
    ) -> tuple["EpisodeBuffer", bool | None]:
        from minari.data_collector import EpisodeBuffer

        seed = int(self.resets.integers(2**31))
        observation, _ = self.env.reset(seed=seed)
        # Copies, since an environment may reuse its buffer and a policy may write in its argument.
        observations, rewards = [copy.deepcopy(observation)], []
        actions: list[np.ndarray] = []
        terminated = truncated = False
        success = None
        while not (terminated or truncated or len(actions) == most):
            action = self.spaces.actions(behaviour(observation))
            action = self.spaces.clip(action + self.errors.normal(0, noise, action.shape))
            action = action.reshape(self.env.action_space.shape or ())
            observation, reward, terminated, truncated, info = self.env.step(action.copy())
            success = succeeded(info, success)
            observations.append(copy.deepcopy(observation))
            actions.append(action)
            rewards.append(float(reward))
        self.cut_short = not (terminated or truncated)
        earlier = [False] * (len(actions) - 1)
        episode = EpisodeBuffer(
            seed=seed,
            observations=_stack(observations),
            actions=np.stack(actions),
            rewards=rewards,
            terminations=[*earlier, bool(terminated)],
            truncations=[*earlier, bool(truncated) or self.cut_short],
        )
        return episode, success


def _stack(steps: list[Any]) -> Any:
    """A list of nested observations -> the same nesting, of arrays over time."""
    if isinstance(steps[0], dict):
        return {key: _stack([step[key] for step in steps]) for key in steps[0]}
    if isinstance(steps[0], tuple):
        return tuple(_stack(list(part)) for part in zip(*steps, strict=True))
    return np.stack(steps)
