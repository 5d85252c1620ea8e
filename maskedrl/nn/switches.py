"""Recent changes of task, kept so that activation checkpointing never recomputes with the wrong one."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from maskedrl.errors import UserError

REMEMBERED = 64


class Switch(NamedTuple):
    """A change from the task `left` (None if forgotten), when `thread` had made `nodes` autograd nodes."""

    thread: int
    nodes: int
    left: int | None


def record_switch(switches: tuple[Switch, ...], left: int) -> tuple[Switch, ...]:
    new = Switch(threading.get_ident(), torch.autograd._get_sequence_nr(), left)
    if switches and switches[0].thread != new.thread:  # each thread numbers its own nodes
        return (new._replace(left=None),)
    if len(switches) == REMEMBERED:
        switches = (switches[1]._replace(left=None), *switches[2:])
    return (*switches, new)


def check_recomputation(switches: tuple[Switch, ...], active: int, tensor: Tensor | None) -> None:
    """A read of `tensor` during backward is a recomputation, which must find the forward pass's task."""
    node = torch._C._current_autograd_node()
    # An accelerator's backward pass runs on a thread of the engine's, whichever thread made the nodes.
    comparable = switches[0].thread == threading.get_ident() or (tensor is not None and not tensor.is_cpu)
    if not comparable or node is None:
        return
    made = node._sequence_nr()
    if made < switches[-1].nodes and next(s.left for s in switches if made < s.nodes) != active:
        raise UserError(
            "set_task was called between a checkpointed forward pass and its backward pass, which would "
            "recompute with another task's weights; call backward() with the forward pass's task active"
        )
