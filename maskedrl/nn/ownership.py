"""Other ways to hold masked weights than equal random shares: those that the baselines need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from maskedrl.nn.capacity import new_weight
from maskedrl.nn.stores import Store, live_entries, stores


def count_weights(model: nn.Module) -> int:
    """The trainable numbers of all tasks together. Positions that no task owns do not count."""
    values = {store.values(task) for store in _packed(model) for task in store.tasks}
    return count_masked(model) + sum(p.numel() for p in model.parameters() if p not in values)


def count_masked(model: nn.Module) -> int:
    """The share of `count_weights` that lies under masks."""
    return sum(int(store.mask(task).count_nonzero()) for store in _packed(model) for task in store.tasks)


def own_all(model: nn.Module, task: int) -> None:
    """Give `task` a value of its own at every position, drawn from torch's generator."""
    for store in _packed(model):
        mask = _live(store)
        store.replace(task, new_weight(store, mask), mask)


def own_free(model: nn.Module, task: int) -> None:
    """Give `task`, which owns nothing, a zero at every position that has no owner."""
    for store in _packed(model):
        _own_zeros(store, task, _live(store) & ~store.owned())


def own_nothing(model: nn.Module, task: int) -> None:
    for store in _packed(model):
        _own_zeros(store, task, torch.zeros_like(_live(store)))


def read_earlier(model: nn.Module) -> None:
    """From now on each task also computes with the earlier tasks' weights, as after `convert`'s option."""
    for store in _packed(model):
        store.slot.read_earlier = True
        trained = store.values(0).new_zeros((), dtype=torch.int64)
        for host, name in store.places:
            host._register_stored(f"task_trained_{name}", trained, name)
            host._bind_task()


def inherit(model: nn.Module, task: int) -> None:
    """Start what `task` has whole, such as biases and norms, from the values of the task before."""
    for store in stores(model):
        if store.slot.layout is None:
            store.values(task).detach().copy_(store.values(task - 1).detach())


@contextmanager
def unpacked(model: nn.Module, task: int) -> Iterator[dict[Tensor, Tensor]]:
    """Compute with `mask * W` for dense leaves W, given by the packed parameter that each stands in for.

    W starts as all tasks' weights assembled. At the end, the entries under `task`'s mask become its values.
    """
    packed, dense = _packed(model), {}
    for store in packed:
        mask = store.mask(task)
        weight = torch.where(mask, store.dense(task), store.total(store.tasks)).requires_grad_()
        dense[store.values(task)] = weight
        _stand_in(store, (mask.to(weight.dtype), weight))
    try:
        yield dense
    finally:
        for store in packed:
            _stand_in(store, None)
    for store in packed:
        values = store.values(task)
        store.replace(task, dense[values].detach(), store.mask(task), len(values))


def _packed(model: nn.Module) -> list[Store]:
    return [store for store in stores(model) if store.slot.layout]


def _live(store: Store) -> Tensor:
    return live_entries(store.slot).to(store.values(0).device).contiguous()


def _own_zeros(store: Store, task: int, mask: Tensor) -> None:
    store.replace(task, store.values(task).new_zeros(mask.shape), mask)


def _stand_in(store: Store, factors: tuple[Tensor, Tensor] | None) -> None:
    store.slot.unpacked = factors
    for host, _ in store.places:
        host._bind_task()
