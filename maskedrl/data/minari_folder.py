"""Minari's layout: data/metadata.json, and one HDF5 group an episode.

It is read with h5py alone. Minari's own reader imports Gymnasium, and may build the environment that
the file names, which runs code of the file's choosing.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from maskedrl.data.columns import Column, check_fits, memory_limit, open_hdf5, reading
from maskedrl.data.episodes import Episodes
from maskedrl.errors import UserError
from maskedrl.paths import reachable

# The attribute by which `collect` marks an episode that it cut short; Minari has no flag for that.
PARTIAL = "partial"


def read_minari(folder: Path) -> Episodes:
    """`folder` is the dataset, or its data/ folder."""
    data = folder / "data" if (folder / "data").is_dir() else folder
    metadata_path, path = data / "metadata.json", data / "main_data.hdf5"
    if not reachable(metadata_path).is_file():
        raise UserError(f"{folder} is not a Minari dataset: it has no data/metadata.json.")
    with reading(str(metadata_path)):
        metadata = json.loads(metadata_path.read_bytes())
        try:
            action_space = _check_metadata(metadata, str(metadata_path))
        except (AttributeError, TypeError) as error:
            raise UserError(f"{metadata_path}: is not Minari's metadata ({error}).") from error

    with open_hdf5(path) as file:
        count = metadata.get("total_episodes", len(file))
        if count != len(file) or not count:
            raise UserError(f"{path}: holds {len(file)} episodes, and metadata.json lists {count}.")
        reader = _EpisodeReader(str(path), metadata.get("total_steps", 0))
        for number in range(len(file)):
            where = f"{path}: episode {number}"
            with reading(where):
                group = file[f"episode_{number}"]
                reader.add(group, where)
        partial = not reader.finished or bool(group.attrs.get(PARTIAL, False))

    observations = np.frombuffer(reader.observations, np.float32).reshape(reader.steps, -1)
    finals = np.frombuffer(reader.finals, np.float32).reshape(-1, observations.shape[1])
    episodes = Episodes(
        observations=observations,
        actions=np.frombuffer(reader.actions, np.float32).reshape(reader.steps, -1),
        rewards=np.frombuffer(reader.rewards, np.float32) if reader.rewards else None,
        lengths=np.array(reader.lengths),
        terminated=np.array(reader.terminated),
        final_observations=finals if len(finals) == count else None,
        observation_keys=reader.layout["observations"][0],
        action_space=action_space,
        last_is_partial=partial,
        source=str(path),
    )
    if action_space and any(len(bound) != episodes.act_dim for bound in action_space):
        raise UserError(
            f"{path}: episode 0, key 'actions': has {episodes.act_dim} values a step, but the action space "
            f"in metadata.json has {len(action_space[0])}."
        )
    return episodes


def _check_metadata(metadata: dict[str, Any], where: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Refuse what cannot be trained on; return the action space's bounds if they are declared."""
    if metadata.get("data_format", "hdf5") != "hdf5":
        raise UserError(
            f"{where}: the data is stored as {metadata['data_format']!r}. "
            "Only data_format='hdf5', Minari's default, can be read."
        )
    if not isinstance(metadata.get("total_steps", 0), int):
        raise UserError(f"{where}, key 'total_steps': must be a whole number.")
    spaces = {
        key: json.loads(metadata[key]) for key in ("observation_space", "action_space") if key in metadata
    }
    for key, space in spaces.items():
        _check_space(space, f"{where}, key {key!r}", nested=key == "observation_space")
    if "action_space" not in spaces:
        return None
    low, high = (np.array(spaces["action_space"][side], np.float32).ravel() for side in ("low", "high"))
    return low, high


def _check_space(space: dict[str, Any], where: str, *, nested: bool) -> None:
    if nested and space["type"] in ("Dict", "Tuple"):
        parts = space["subspaces"]
        for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            _check_space(part, f"{where}, part {name!r}", nested=True)
    elif space["type"] != "Box" or len(space["shape"]) > 1:
        found = f"a Box of shape {tuple(space['shape'])}" if space["type"] == "Box" else space["type"]
        raise UserError(
            f"{where}: is {found}. Only continuous vectors are supported, not discrete spaces or images."
        )


class _EpisodeReader:
    """Gathers episodes, holding each to the layout of the first."""

    def __init__(self, source: str, declared_steps: int) -> None:
        self.source, self.declared_steps, self.memory = source, declared_steps, memory_limit()
        # A bytearray grows in place, where joining a list of arrays would hold the data twice.
        self.observations, self.actions, self.rewards, self.finals = (bytearray() for _ in range(4))
        self.lengths: list[int] = []
        self.terminated: list[bool] = []
        self.layout: dict[str, Any] = {}
        self.steps = 0
        self.finished = True

    def add(self, group: Any, where: str) -> None:
        actions = Column(group, "actions", where).continuous()
        steps = actions.rows
        if not steps:
            raise UserError(f"{actions.where}: holds no steps.")
        # Minari stores the observation after the last action too, but some published datasets lack it.
        states = Column(group, "observations", where).continuous().expect(steps, steps + 1)
        rewards = Column(group, "rewards", where).expect(steps, width=1) if "rewards" in group else None
        for key, column in (("observations", states), ("actions", actions), ("rewards", rewards)):
            layout = (column.keys, column.widths) if column else None
            if self.layout.setdefault(key, layout) != layout:
                raise UserError(
                    f"{where}, key {key!r}: has {_describe(layout)}, "
                    f"but episode 0 has {_describe(self.layout[key])}."
                )
        self.steps += steps
        check_fits(
            self.source, max(self.steps, self.declared_steps), states.width + actions.width, self.memory
        )

        terminated, truncated = (
            Column(group, key, where).expect(steps, width=1).flags()[-1]
            for key in ("terminations", "truncations")
        )
        self.terminated.append(terminated)
        self.finished = terminated or truncated
        observations = states.read()
        self.lengths.append(steps)
        self.observations += observations[:steps].tobytes()
        self.finals += observations[steps:].tobytes()
        self.actions += actions.read().tobytes()
        if rewards:
            self.rewards += rewards.read().tobytes()


def _describe(layout: tuple[tuple[str, ...], list[int]] | None) -> str:
    if layout is None:
        return "none"
    keys, widths = layout
    return f"the parts {dict(zip(keys, widths, strict=True))}" if keys else f"{widths[0]} values a step"
