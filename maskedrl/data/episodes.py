"""Episodes held end to end in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np

from maskedrl.errors import UserError


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of T steps, as views of the flat arrays."""

    observations: np.ndarray  # (T, obs_dim); row t is what action t was chosen from
    actions: np.ndarray  # (T, act_dim)
    rewards: np.ndarray | None  # (T,)
    terminated: bool  # it reached a terminal state, rather than being cut off
    final_observation: np.ndarray | None  # (obs_dim,), after the last action

    def __len__(self) -> int:
        return len(self.actions)


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(Sequence[Episode]):
    """E episodes of N steps in all. Values are float32 and finite."""

    observations: np.ndarray  # (N, obs_dim)
    actions: np.ndarray  # (N, act_dim), as recorded: they may lie outside the action space
    rewards: np.ndarray | None  # (N,)
    lengths: np.ndarray  # (E,) int64
    terminated: np.ndarray  # (E,) bool
    final_observations: np.ndarray | None = None  # (E, obs_dim)
    observation_keys: tuple[str, ...] = ()  # a dict observation's parts, in the order of the columns
    action_space: tuple[np.ndarray, np.ndarray] | None = None  # (low, high), where the source declares them
    last_is_partial: bool = False  # recording stopped in the middle of the last episode
    assumed_time_limit: int | None = None  # set if the source left ends unmarked, and this limit made some
    source: str = "the data"

    def __post_init__(self) -> None:
        for key in ("observations", "actions", "rewards", "final_observations"):
            values = getattr(self, key)
            # The extremes expose any NaN or infinity without a temporary the size of the data.
            if values is None or np.isfinite([values.min(), values.max()]).all():
                continue
            row = int(np.isfinite(values).reshape(len(values), -1).all(1).argmin())
            if key == "final_observations":
                key, episode, step = "observations", row, self.lengths[row]
            else:
                episode = int(np.searchsorted(self.ends, row, side="right"))
                step = row - self.starts[episode]
            raise UserError(
                f"{self.source}: episode {episode}, key {key!r}: step {step} is NaN, infinite or too large "
                "for float32. Repair or remove that episode."
            )

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        steps = slice(self.starts[index], self.ends[index])
        return Episode(
            self.observations[steps],
            self.actions[steps],
            None if self.rewards is None else self.rewards[steps],
            bool(self.terminated[index]),
            None if self.final_observations is None else self.final_observations[index],
        )

    def __repr__(self) -> str:
        return (
            f"Episodes({self.source!r}, episodes={len(self)}, steps={len(self.actions)}, "
            f"obs_dim={self.obs_dim}, act_dim={self.act_dim})"
        )

    @property
    def obs_dim(self) -> int:
        return self.observations.shape[1]

    @property
    def act_dim(self) -> int:
        return self.actions.shape[1]

    @cached_property
    def ends(self) -> np.ndarray:
        """(E,) the row after each episode's last."""
        return np.cumsum(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """(E,) each episode's first row."""
        return self.ends - self.lengths

    @cached_property
    def action_low(self) -> np.ndarray:
        """(act_dim,) the action space's bound; the least recorded action where no finite one is declared."""
        return self._bound(0, self.actions.min(0))

    @cached_property
    def action_high(self) -> np.ndarray:
        """(act_dim,) likewise from above."""
        return self._bound(1, self.actions.max(0))

    def _bound(self, side: int, recorded: np.ndarray) -> np.ndarray:
        declared = recorded if self.action_space is None else self.action_space[side]
        return np.where(np.isfinite(declared), declared, recorded).astype(np.float32)

    @cached_property
    def returns(self) -> np.ndarray | None:
        """(E,) float64 undiscounted returns, or None without rewards."""
        return None if self.rewards is None else np.add.reduceat(self.rewards, self.starts, dtype=np.float64)

    @property
    def mean_return(self) -> float | None:
        """The mean return, leaving out a partial last episode unless it is the only one."""
        if self.returns is None:
            return None
        return float(self.returns[: max(1, len(self) - self.last_is_partial)].mean())

    def returns_to_go(self, discount: float = 1.0) -> np.ndarray:
        """(N,) float32: G_t = r_t + discount * G_(t+1) within each episode.

        After a terminal state G is 0. After a time limit it is r / (1 - discount), with r the mean of
        the episode's last 1 / (1 - discount) rewards, so that running out of time does not look like a
        fall. With discount 1 that has no finite value, and G is the plain sum of the remaining rewards.
        """
        if self.rewards is None:
            raise UserError(f"{self.source} has no rewards, and so no returns-to-go.")
        if not 0 <= discount <= 1:
            raise UserError(f"discount must be between 0 and 1, not {discount}.")
        result = np.empty_like(self.rewards)
        # Whole episodes in groups that fit the cache: the scan passes over each group several times.
        firsts = np.unique(np.searchsorted(self.ends, np.arange(0, len(result), 1 << 15), side="right"))
        for first, stop in zip(firsts, [*firsts[1:], len(self)], strict=True):
            rows, group = slice(self.starts[first], self.ends[stop - 1]), slice(first, stop)
            result[rows] = _scan(self.rewards[rows], self.lengths[group], self.terminated[group], discount)
        return result


def _scan(rewards: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, discount: float) -> np.ndarray:
    """Returns-to-go by doubling: after the pass with shift s, row t sums the next 2s rewards."""
    value = rewards.astype(np.float64)
    ends = np.cumsum(lengths)
    remaining = np.repeat(ends, lengths) - np.arange(len(value))
    if discount < 1:
        reach = round(1 / (1 - discount))
        recent = np.add.reduceat(value * (remaining <= reach), ends - lengths) / np.minimum(lengths, reach)
        value[ends - 1] += np.where(terminated, 0, discount * recent / (1 - discount))
    for shift in (1 << bit for bit in range(int(lengths.max() - 1).bit_length())):
        value[:-shift] += discount**shift * value[shift:] * (remaining[:-shift] > shift)
    return value
