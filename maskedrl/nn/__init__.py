"""Layers whose weights are split among tasks, and the calls that manage a model made of them."""

from maskedrl.nn import wrappers as wrappers  # importing it installs its hook
from maskedrl.nn.capacity import add_task, release
from maskedrl.nn.conversion import convert
from maskedrl.nn.exporting import assemble, export
from maskedrl.nn.files import load, save
from maskedrl.nn.layers import MaskedConv1d, MaskedConv2d, MaskedConvTranspose1d, MaskedLinear
from maskedrl.nn.quantizer import VectorQuantizer
from maskedrl.nn.report import summary
from maskedrl.nn.tasks import active_task, count_tasks, per_task, set_task, task_parameters

__all__ = [
    "MaskedConv1d",
    "MaskedConv2d",
    "MaskedConvTranspose1d",
    "MaskedLinear",
    "VectorQuantizer",
    "active_task",
    "add_task",
    "assemble",
    "convert",
    "count_tasks",
    "export",
    "load",
    "per_task",
    "release",
    "save",
    "set_task",
    "summary",
    "task_parameters",
]
