"""From packed tasks back to dense weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn.adoption import disown
from maskedrl.nn.host import TaskModule, like
from maskedrl.nn.stores import stores
from maskedrl.nn.tasks import active_task, check_task, hosts, unwrap


def export(model: nn.Module, task: int | None = None) -> nn.Module:
    """A copy of `model` in stock layers, with the weights of `task` (default: the active one)."""
    model = unwrap(model)
    task = active_task(model) if task is None else check_task(model, task)
    for host in hosts(model):
        _check_stock_class(host)
    plain = copy.deepcopy(model, _copy_memo(model))
    dense = {store.slot: like(store.values(task), store.dense(task)) for store in stores(plain)}
    for host in hosts(plain):
        disown(host, {name: dense[slot] for name, slot in host._task_slots.items()})
    return plain


def _check_stock_class(host: TaskModule) -> None:
    masked: Any = next(cls for cls in type(host).__mro__ if "_stock_class" in vars(cls))
    if type(host).forward is not masked.forward:
        raise UserError(
            f"{type(host).__name__} has a forward of its own, which an export would lose; "
            "subclass the stock layer and convert that"
        )


def _copy_memo(model: nn.Module) -> dict[int, Any]:
    """Spares deepcopy the tasks' tensors, which an export drops, and the graph that weight_norm leaves."""
    memo = {
        id(tensor): tensor for host in hosts(model) for tensor in map(host._stored_tensor, host._task_keys())
    }
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return memo


def assemble(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """W = sum over tasks i of M_i * W_i for each masked weight, and each entry's owner (-1 for none).

    Both are keyed by the stock model's names. A pretrained base is added in; per-task copies are left out.
    """
    weights, owners = {}, {}
    hosts(model)
    for store in stores(unwrap(model)):
        if store.slot.layout is None:
            continue
        weight = store.total(store.tasks)
        owner = torch.full_like(weight, -1, dtype=torch.int16)
        for task in store.tasks:
            mask = store.mask(task)
            if (mask & (owner >= 0)).any():
                raise UserError(
                    f"task {task} overlaps an earlier task in {store.names[0]}, so no one weight holds them "
                    "all; export each task instead"
                )
            owner.masked_fill_(mask, task)
        for name in store.names:
            weights[name], owners[name] = weight, owner
    return weights, owners
