"""From the name of a data source to its episodes."""

import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

from maskedrl.data.columns import open_hdf5, open_npz
from maskedrl.data.episodes import Episodes
from maskedrl.data.flat import read_flat
from maskedrl.data.minari_folder import read_minari
from maskedrl.data.optional import require
from maskedrl.errors import UserError
from maskedrl.paths import reachable, user_path

MINARI_PREFIX = "minari:"
OPENERS = {".hdf5": open_hdf5, ".h5": open_hdf5, ".npz": open_npz}


def load(source: str | os.PathLike[str], *, time_limit: int | None = None) -> Episodes:
    """Read and check "minari:ID", a Minari folder, or an .hdf5, .h5 or .npz file in D4RL's layout.

    `time_limit` ends the episodes of a D4RL-layout file after that many steps. Only a file with none of
    'timeouts', 'episode_lengths' and 'next_observations' needs it, and is otherwise cut at D4RL's 1000.
    """
    if time_limit is not None and time_limit < 1:
        raise UserError(f"time_limit must be at least 1, not {time_limit}.")
    if isinstance(source, str) and source.startswith(MINARI_PREFIX):
        return read_minari(_minari_folder(source.removeprefix(MINARI_PREFIX)))
    path = user_path(source)
    if path.is_dir():
        return read_minari(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a file, a Minari folder, or '{MINARI_PREFIX}ID'.")
    if path.name == "main_data.hdf5" and path.with_name("metadata.json").exists():
        return read_minari(path.parent)
    if path.suffix.lower() not in OPENERS:
        raise UserError(f"{path}: data files must end in {', '.join(OPENERS)}. Pickles are never loaded.")
    with OPENERS[path.suffix.lower()](path) as file:
        return read_flat(file, str(path), time_limit)


def _minari_folder(dataset_id: str) -> Path:
    """The dataset's folder in Minari's local store, downloaded first if it is not there."""
    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", dataset_id):
        raise UserError(f"{dataset_id!r} is not a Minari id, such as 'mujoco/hopper/medium-v0'.")
    # Minari's own rule, repeated because importing Minari imports Gymnasium.
    folder = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"), dataset_id)
    if not reachable(folder).exists():
        minari = require("minari", f"Downloading {dataset_id}")
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                minari.download_dataset(dataset_id)
        except Exception as error:  # each remote has network errors of its own
            raise UserError(f"{dataset_id} is not in {folder}, and downloading it failed: {error}") from error
    return folder
