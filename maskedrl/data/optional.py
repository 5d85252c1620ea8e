"""Imports of the packages that only an extra brings, and of code that the user names."""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from maskedrl.errors import UserError


def require(module: str, purpose: str, extra: str = "sim") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}: pip install 'maskedrl[{extra}]'") from error


def import_named(name: str, kind: str) -> Any:
    """The object that "module:attribute" names."""
    # An installed command, unlike `python -m`, does not look for modules in the current folder.
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(f"Cannot import the {kind} {name!r}: {error}") from error
    finally:
        sys.path.remove(here)
