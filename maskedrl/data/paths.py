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
    path = expand_home(given)
    try:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            path.stat()
    except OSError as error:
        raise UserError(f"Cannot reach {path}: {error.strerror}.") from error
    return path
