"""Paths that a user gives."""

import os
from contextlib import suppress
from pathlib import Path

from maskedrl.errors import UserError


def expand_home(given: str | os.PathLike[str]) -> Path:
    """As a shell does: where no user is called so, "~name" is a plain name. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def user_path(given: str | os.PathLike[str]) -> Path:
    """`expand_home` of a path that need not exist, but that the system is willing to look for."""
    return reachable(expand_home(given))


def reachable(path: Path) -> Path:
    """`path`, on which `exists` and `is_file` can be trusted: they are False too where access is denied."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            path.stat()
    except OSError as error:
        raise UserError(f"Cannot reach {path}: {error.strerror}.") from error
    return path


def holds_files(folder: Path) -> bool:
    try:
        return reachable(folder).is_dir() and any(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
