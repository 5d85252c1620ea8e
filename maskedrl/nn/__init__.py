"""Layers whose weights are split among tasks, and the calls that manage a model made of them."""

from maskedrl.nn.exporting import assemble, export
from maskedrl.nn.files import load, save
from maskedrl.nn.layers import MaskedConv1d, MaskedConv2d, MaskedConvTranspose1d, MaskedLinear
from maskedrl.nn.tasks import active_task, count_tasks, per_task, set_task, task_parameters

__all__ = [
    "MaskedConv1d",
    "MaskedConv2d",
    "MaskedConvTranspose1d",
    "MaskedLinear",
    "active_task",
    "assemble",
    "count_tasks",
    "export",
    "load",
    "per_task",
    "save",
    "set_task",
    "task_parameters",
]
