"""D4RL's layout: all steps end to end, one array a key, with flags where episodes end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maskedrl.data.columns import Column, check_fits, memory_limit
from maskedrl.data.episodes import Episodes
from maskedrl.errors import UserError

D4RL_TIME_LIMIT = 1000
TERMINALS = ("terminals", "terminations")
TIMEOUTS = ("timeouts", "truncations")
# Ignoring one of these for want of the flag's own name would join episodes.
LOOKALIKES = {TERMINALS: ("terminal", "terminated", "done", "dones"), TIMEOUTS: ("timeout", "truncated")}


def read_flat(file: Mapping[str, Any], source: str, time_limit: int | None) -> Episodes:
    states = Column(file, "observations", source).continuous()
    actions = Column(file, "actions", source).continuous()
    steps = actions.rows
    if not steps:
        raise UserError(f"{actions.where}: holds no steps.")
    states.expect(steps)
    check_fits(source, steps, states.width + actions.width, memory_limit())

    def optional(*keys: str, width: int = 1) -> Column | None:
        return next((Column(file, k, source).expect(steps, width=width) for k in keys if k in file), None)

    rewards, terminals, timeouts = optional("rewards"), optional(*TERMINALS), optional(*TIMEOUTS)
    following = optional("next_observations", width=states.width)
    if "episode_lengths" not in file:
        _check_flag_names(file, source)
    if not (terminals or timeouts or time_limit or "episode_lengths" in file):
        raise UserError(
            f"{source}: nothing says where episodes end. "
            "Add the key 'terminals', 'timeouts' or 'episode_lengths', or give a time_limit."
        )

    observations = states.read()
    terminal = terminals.flags() if terminals else np.zeros(steps, bool)
    last = terminal | (timeouts.flags() if timeouts else False)
    assumed = None
    if "episode_lengths" in file:
        last[_listed_ends(Column(file, "episode_lengths", source), steps) - 1] = True
    elif not timeouts and following:
        last |= _jumps(observations, following, last)
    elif not (timeouts or time_limit):
        marked = last.sum()
        _cut_at_time_limit(last, D4RL_TIME_LIMIT)
        assumed = D4RL_TIME_LIMIT if last.sum() > marked else None
    if time_limit:
        _cut_at_time_limit(last, time_limit)

    ends = np.append(np.flatnonzero(last[:-1]) + 1, steps)
    lengths = np.diff(ends, prepend=0)
    return Episodes(
        observations=observations,
        actions=actions.read(),
        rewards=rewards.read()[:, 0] if rewards else None,
        lengths=lengths,
        terminated=terminal[ends - 1],
        final_observations=_take(following, ends - 1) if following else None,
        observation_keys=states.keys,
        last_is_partial=bool(not last[-1] and lengths[-1] < lengths[:-1].max(initial=0)),
        assumed_time_limit=assumed,
        source=source,
    )


def _check_flag_names(file: Mapping[str, Any], source: str) -> None:
    for names, others in LOOKALIKES.items():
        if not any(key in file for key in names) and (found := [key for key in others if key in file]):
            raise UserError(
                f"{source}, key {found[0]!r}: is not read, and there is no {names[0]!r}. Store terminal "
                "states as 'terminals' and time limits as 'timeouts'."
            )


def _listed_ends(column: Column, steps: int) -> np.ndarray:
    problem = UserError(f"{column.where}: must be positive whole numbers that add up to the {steps} steps.")
    if column.width != 1 or column.rows > steps:
        raise problem
    lengths = column.read()[:, 0].astype(np.float64)
    if not ((lengths >= 1) & (lengths == lengths.round())).all() or lengths.sum() != steps:
        raise problem
    return lengths.astype(np.int64).cumsum()


def _jumps(observations: np.ndarray, following: Column, last: np.ndarray) -> np.ndarray:
    """The rows whose next observation is not the next row: there the environment was reset."""
    jumps = np.zeros_like(last)
    for rows, block in following.blocks():
        actual = observations[rows.start + 1 : rows.stop + 1]
        same = np.isclose(block[: len(actual)], actual, rtol=1e-5, atol=1e-6)
        # A NaN is no reset; it is reported later, in its own episode.
        jumps[rows.start : rows.start + len(actual)] = ~(same | ~np.isfinite(actual)).all(1)
    unflagged = jumps[:-1][~last[:-1]]
    if len(unflagged) > 1 and unflagged.mean() > 0.5:
        raise UserError(
            f"{following.where}: most rows do not lead to the next row of 'observations', so these are "
            "shuffled transitions, not episodes. Store the steps in order, with the key 'timeouts'."
        )
    return jumps


def _cut_at_time_limit(last: np.ndarray, time_limit: int) -> None:
    """Also flag every `time_limit`-th step since the latest flag."""
    starts = np.append(0, np.flatnonzero(last) + 1)
    stops = np.append(starts[1:], len(last))
    long = stops - starts >= time_limit
    for start, stop in zip(starts[long], stops[long], strict=True):
        last[start + time_limit - 1 : stop : time_limit] = True


def _take(column: Column, wanted: np.ndarray) -> np.ndarray:
    """The given ascending rows, without holding the whole column."""
    taken = np.empty((len(wanted), column.width), np.float32)
    for rows, block in column.blocks():
        inside = slice(*np.searchsorted(wanted, [rows.start, rows.stop]))
        taken[inside] = block[wanted[inside] - rows.start]
    return taken
