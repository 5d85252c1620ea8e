"""The one order in which dict and tuple observations are flattened, for files and environments alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from maskedrl.errors import UserError


def leaves(tree: Any) -> dict[str, Any]:
    """The parts of a nested value by path ("goal/position"), sorted. A plain value has the path ""."""
    return dict(sorted(_walk(tree, ()), key=lambda item: item[0]))


def _walk(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, tuple):
        tree = {f"_index_{i}": part for i, part in enumerate(tree)}  # Minari's names for a tuple's parts
    if isinstance(tree, Mapping):
        for key, part in tree.items():
            yield from _walk(part, (*path, str(key)))
    else:
        yield "/".join(path), tree


def flatten_observation(observation: Any, keys: Sequence[str] = ()) -> np.ndarray:
    """One observation or a batch -> float32 (obs_dim,) or (B, obs_dim).

    `keys` is `Episodes.observation_keys`. An observation that is flat already passes through.
    """
    if not isinstance(observation, Mapping) and not (keys and isinstance(observation, tuple)):
        return np.atleast_1d(_numbers(observation))
    parts = leaves(observation)
    if set(parts) != set(keys):
        expected = f"the keys {list(keys)}" if keys else "a flat array"
        raise UserError(f"The observation has the keys {list(parts)}; expected {expected}.")
    arrays = [_numbers(parts[key]) for key in keys]
    batch = max((array.shape[:-1] for array in arrays), key=len)
    if any(batch not in (array.shape, array.shape[:-1]) for array in arrays):
        shapes = {key: array.shape for key, array in zip(keys, arrays, strict=True)}
        raise UserError(f"The observation's parts must all be single or all one batch, but are {shapes}.")
    return np.concatenate([array.reshape(*batch, -1) for array in arrays], axis=-1)


def _numbers(given: Any) -> np.ndarray:
    try:
        return np.asarray(given, dtype=np.float32)
    except (RuntimeError, TypeError, ValueError) as error:
        pair = isinstance(given, tuple) and isinstance(given[-1], dict)
        remedy = "`env.reset` returns (observation, info): pass the first." if pair else str(error)
        raise UserError(f"The observation is not an array of numbers. {remedy}") from error
