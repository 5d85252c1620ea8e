"""One network that learns task after task, forgets nothing, and pays only for the weights in use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskedrl.nn import active_task as active_task
    from maskedrl.nn import add_task as add_task
    from maskedrl.nn import assemble as assemble
    from maskedrl.nn import convert as convert
    from maskedrl.nn import count_tasks as count_tasks
    from maskedrl.nn import export as export
    from maskedrl.nn import load as load
    from maskedrl.nn import release as release
    from maskedrl.nn import save as save
    from maskedrl.nn import set_task as set_task
    from maskedrl.nn import summary as summary
    from maskedrl.nn import task_parameters as task_parameters
    from maskedrl.training import load_policy as load_policy
    from maskedrl.training import train as train

__version__ = "0.1.0"

# Names load on first use, so that `maskedrl --help` does not wait for torch and the layers need no simulator.
_PACKAGES = ("data", "envs", "masks", "models", "nn", "ops", "optim", "report", "training")
_FUNCTIONS = {
    "active_task": "nn",
    "add_task": "nn",
    "assemble": "nn",
    "convert": "nn",
    "count_tasks": "nn",
    "export": "nn",
    "load": "nn",
    "release": "nn",
    "save": "nn",
    "set_task": "nn",
    "summary": "nn",
    "task_parameters": "nn",
    "load_policy": "training",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_PACKAGES, *_FUNCTIONS, "__version__"])
