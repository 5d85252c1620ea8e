"""Imports of the packages that only an extra brings."""

from importlib import import_module
from typing import Any

from maskedrl.errors import UserError


def require(module: str, purpose: str, extra: str = "sim") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}: pip install 'maskedrl[{extra}]'") from error
