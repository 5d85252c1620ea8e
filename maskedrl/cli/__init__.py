"""The `maskedrl` command."""

from maskedrl.cli.parser import main

__all__ = ["main"]
