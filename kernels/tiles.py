"""The tile of each matrix product, from the table in tiles.json: by architecture, pass, precision and width.

`default` is unmeasured, and serves every architecture that scripts/tune_tiles.py has not added. Nothing is
timed at run time, so results repeat to the bit.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from maskedrl.kernels.device import properties

PATH = Path(__file__).with_name("tiles.json")
NARROW = 16  # columns: acting on one environment, with guidance


class Tile(NamedTuple):
    """A program sums `rows` x `columns` results, `depth` terms a turn. Input channels go in 32s or 64s."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    waves: int  # a sum is split until each multiprocessor has this many programs,
    turns: int  # but into shares of no fewer turns than this

    def splits(self, device: torch.device, programs: int, turns: int) -> int:
        return max(1, min(self.waves * properties(device)[1] // programs, turns // self.turns))

    def constants(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


TABLE = {
    architecture: {name: Tile(*tile) for name, tile in entry["tiles"].items()}
    for architecture, entry in json.loads(PATH.read_text()).items()
}


def key(name: str, precision: str, columns: int) -> str:
    return f"{name} {precision} {'narrow' if columns <= NARROW else 'wide'}"


def choose(device: torch.device, name: str, precision: str, columns: int) -> Tile:
    return TABLE.get(properties(device)[0], TABLE["default"])[key(name, precision, columns)]
