"""Imports of the packages that only the `sim` extra brings."""

from importlib import import_module
from typing import Any

from maskedrl.errors import UserError


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}: pip install 'maskedrl[sim]'") from error
