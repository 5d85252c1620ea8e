"""Arrays on disk: checked from their headers, then read a block at a time into float32."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from maskedrl.data.observations import leaves
from maskedrl.data.optional import require
from maskedrl.errors import UserError

BLOCK_VALUES = 1 << 18
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# What h5py, zipfile and NumPy raise on a damaged file.
DAMAGE = (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn a library's complaint about a file into a UserError that says where."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"{where}: cannot be read ({error}).") from error
    except DAMAGE as error:
        raise UserError(f"{where}: cannot be read ({error}). Is the file truncated or damaged?") from error


class NpyMember:
    """An array in an .npz file. Unlike `np.load`, it shows its header first and streams its rows."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._stream = archive.open(name)
        old = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        self.shape, self.fortran_order, self.dtype = read_header(self._stream)
        self._origin = self._stream.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Ascending slices are cheap; a column-major array must be asked for whole."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._origin + rows.start * row_bytes)
        values = np.frombuffer(self._stream.read((rows.stop - rows.start) * row_bytes), self.dtype)
        shape = (rows.stop - rows.start, *self.shape[1:])
        return values.reshape(shape, order="F" if self.fortran_order else "C")


@contextmanager
def open_hdf5(path: Path) -> Iterator[Mapping[str, Any]]:
    h5py = require("h5py", f"Reading {path}")
    with reading(str(path)), h5py.File(path, "r") as file:
        # Every group is visited once; left to grow, HDF5's cache of their headers outweighs the data.
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = 1 << 20
        file.id.set_mdc_config(cache)
        yield file


@contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, Any]]:
    """Members named "observations/goal" are nested as HDF5 would nest them."""
    with reading(str(path)), zipfile.ZipFile(path) as archive:
        arrays: dict[str, Any] = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                key, _, part = name.removesuffix(".npy").partition("/")
                with reading(f"{path}, key {key!r}"):
                    member = NpyMember(archive, name)
                earlier = arrays.get(key, {})
                arrays[key] = {**earlier, part: member} if part and isinstance(earlier, dict) else member
        yield arrays


class Column:
    """One key of a file or an episode, as `rows` x `width` numbers; a dict's parts lie side by side."""

    def __init__(self, group: Mapping[str, Any], key: str, where: str) -> None:
        if key not in group:
            raise UserError(f"{where}: key {key!r} is missing; found {', '.join(group) or 'nothing'}.")
        self.where = f"{where}, key {key!r}"
        with reading(self.where):
            self.parts = leaves(group[key])
            shapes = [_shape(array, where, f"{key}/{path}".rstrip("/")) for path, array in self.parts.items()]
        if len({rows for rows, _ in shapes}) != 1:
            lengths = {path: rows for path, (rows, _) in zip(self.parts, shapes, strict=True)}
            raise UserError(f"{self.where}: its parts must have one length, but have {lengths}.")
        self.rows = shapes[0][0]
        self.widths = [width for _, width in shapes]
        self.width = sum(self.widths)
        self.keys = tuple(path for path in self.parts if path)

    def expect(self, *rows: int, width: int | None = None) -> "Column":
        if self.rows not in rows:
            expected = " or ".join(map(str, rows))
            raise UserError(f"{self.where}: has {self.rows} rows, but the actions call for {expected}.")
        if width not in (None, self.width):
            raise UserError(f"{self.where}: has {self.width} values a step; expected {width}.")
        return self

    def continuous(self) -> "Column":
        if all(array.dtype.kind != "f" for array in self.parts.values()):
            raise UserError(
                f"{self.where}: holds whole numbers, and discrete spaces are not supported. "
                "If these are continuous values, store them as floats."
            )
        return self

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """(rows, float32 values) in order, so that a float64 file is never in memory whole."""
        whole = any(getattr(array, "fortran_order", False) for array in self.parts.values())
        size = max(1, self.rows if whole else BLOCK_VALUES // self.width)
        for start in range(0, self.rows, size):
            rows = slice(start, min(start + size, self.rows))
            # Overflow becomes infinity, which `Episodes` reports with its episode and step.
            with reading(self.where), np.errstate(over="ignore"):
                parts = [array[rows].reshape(rows.stop - start, -1) for array in self.parts.values()]
                block = np.concatenate(parts, axis=1, dtype=np.float32)
            yield rows, block

    def read(self) -> np.ndarray:
        """(rows, width) float32."""
        values = np.empty((self.rows, self.width), np.float32)
        for rows, block in self.blocks():
            values[rows] = block
        return values

    def flags(self) -> np.ndarray:
        """(rows,) bool, from a one-wide column of any number type."""
        values = self.read()[:, 0]
        bad = np.flatnonzero((values != 0) & (values != 1))
        if len(bad):
            raise UserError(f"{self.where}: row {bad[0]} is {values[bad[0]]}, but a flag must be 0 or 1.")
        return values == 1


def _shape(array: Any, where: str, key: str) -> tuple[int, int]:
    """(rows, width) of an array of numbers or vectors. Anything else is refused unread."""
    shape, dtype = getattr(array, "shape", None), getattr(array, "dtype", np.dtype(object))
    if dtype.kind == "O":
        problem = "holds pickled objects or ragged rows, which are never loaded. Store one array of numbers"
    elif dtype.kind not in "biuf":
        problem = f"holds {dtype}, not real numbers"
    elif not shape or 0 in shape[1:]:
        problem = f"has shape {shape}; expected a number or a vector for each step"
    elif len(shape) > 2:
        problem = (
            f"has shape {shape}; expected a number or a vector for each step. Images are not supported, "
            "and episodes must lie end to end along the first axis"
        )
    else:
        return shape[0], math.prod(shape[1:])
    raise UserError(f"{where}, key {key!r}: {problem}.")


def memory_limit() -> float:
    """Bytes of memory that this machine or container has."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if CGROUP_LIMIT.exists() and (text := CGROUP_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)


def check_fits(where: str, steps: int, width: int, limit: float) -> None:
    """Refuse data that memory cannot hold twice over: training keeps a normalised copy."""
    needed = 2 * 4 * steps * (width + 1)
    if needed > limit:
        raise UserError(
            f"{where}: {steps:,} steps of {width} values need {needed / 2**30:,.1f} GiB of memory, and this "
            f"machine has {limit / 2**30:,.1f} GiB. Use a part of the data or a larger machine."
        )
