"""More tasks than planned (VQ-CD, appendix B.4): free a task's smallest weights, and add tasks."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskedrl.errors import UserError
from maskedrl.masks import pack_values
from maskedrl.nn.optimizers import held_ids, hold_newest, keep_state
from maskedrl.nn.stores import Seed, Store, can_split, check_seed, deal, live_entries, stores
from maskedrl.nn.tasks import check_task, count_tasks, hosts, set_task, unwrap


@dataclass(frozen=True)
class Released:
    """What `release` took: by weight, the entries `taken` and those that the task `owned` before."""

    task: int
    taken: dict[str, int]
    owned: dict[str, int]
    largest: float

    @property
    def total(self) -> int:
        return sum(self.taken.values())

    def __repr__(self) -> str:
        return (
            f"released {self.total:,} of task {self.task}'s {sum(self.owned.values()):,} masked weights, "
            f"the largest of magnitude {self.largest:.3g}"
        )


def release(
    model: nn.Module, task: int, fraction: float | None = None, threshold: float | None = None
) -> Released:
    """Free the smallest `fraction` of `task`'s entries in each weight, or those below `threshold` in size.

    This changes the task's outputs. Optimisers keep their state for the entries that remain.
    """
    task = check_task(model, task)
    amount, most = (threshold, float("inf")) if fraction is None else (fraction, 1)
    if (fraction is None) == (threshold is None) or not (isinstance(amount, Real) and 0 <= amount <= most):
        raise UserError(
            f"give a fraction from 0 to 1 or a threshold of 0 or more, got {fraction=} and {threshold=}"
        )
    packed = [store for store in stores(unwrap(model)) if store.slot.layout]
    if not packed:
        raise UserError("the model has no masked weights to release; add_task needs none")
    for store in packed:
        if store.slot.read_earlier and (reader := int(store.get("task_trained"))) > task:
            raise UserError(
                f"task {reader} reads the weights of task {task} and would change with them; with "
                "read_earlier=True, release a task before training the next"
            )
    taken, owned, largest = {}, {}, 0.0
    for store in packed:
        mask, values = store.mask(task), store.values(task)
        # Where each packed value lies in the flat dense weight.
        where = pack_values(
            torch.arange(mask.numel(), device=mask.device).view(mask.shape), mask, store.layout
        )
        sizes, order = values.detach()[: len(where)].abs().sort(stable=True)
        count = int((sizes < amount).sum()) if fraction is None else round(fraction * len(where))
        taken[store.names[0]], owned[store.names[0]] = count, len(where)
        if count:
            largest = max(largest, float(sizes[count - 1]))
            dense = values.new_zeros(mask.numel()).index_put_((where,), values.detach()[: len(where)])
            mask.view(-1)[where[order[:count]]] = False
            kept = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, order[count:], True)
            store.replace(task, dense.view(mask.shape), mask)
            keep_state(store, task, kept)
    return Released(task, taken, owned, largest)


def add_task(
    model: nn.Module,
    density: float | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    seed: Seed = 0,
) -> int:
    """Add a task that owns the fraction `density` of each weight, and return its number for set_task.

    It takes free positions first. Any more overlap other tasks' positions, with values of its own, after
    which `assemble` no longer applies. The default density is that of the tasks planned or, if less is free,
    all that is. `optimizer`, or each of a list, gains the new parameters.
    """
    model, seed = unwrap(model), check_seed(seed)
    task, found = count_tasks(model), stores(model)
    if density is not None and not (isinstance(density, Real) and 0 < density <= 1):
        raise UserError(f"density must be a fraction in (0, 1], got {density!r}")
    if any(len(store.tasks) != task for store in found):
        raise UserError(
            "parts of the model hold different numbers of tasks; call add_task on the smaller ones"
        )
    optimizers = optimizer if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    for held in map(held_ids, optimizers):
        if not any(id(store.values(other)) in held for store in found for other in store.tasks):
            raise UserError(
                "the optimizer holds no task's parameters of this model; pass the one that trains it"
            )
    for host in hosts(model):
        host._append_task()
    for store in found:
        if store.slot.layout:
            mask = _new_mask(store, density, (*seed, task, zlib.crc32(store.names[0].encode())))
            # The length of the task before, where they differ by rounding, lets both use one compilation.
            length = len(store.values(task - 1))
            store.replace(task, new_weight(store, mask), mask, length if length - mask.sum() == 1 else 0)
        if isinstance(store.values(task), nn.Parameter):
            for each in optimizers:
                hold_newest(each, store)
    return task


def keep_tasks(model: nn.Module, count: int) -> None:
    """Drop the tasks after the first `count`, which frees their positions, and make task 0 the active one."""
    check_task(model, count - 1)
    set_task(model, 0)
    for host in hosts(model):
        host._keep_tasks(count)


def _new_mask(store: Store, density: float | None, seed: Seed) -> Tensor:
    slot, owned = store.slot, store.owned()
    live = live_entries(slot)
    free = live & ~owned.cpu()
    size, room = int(live.sum()), int(free.sum())
    share = density or slot.share
    if not (slot.pretrained or slot.read_earlier or can_split(slot, share)):
        share = store.layout.outputs * slot.groups / size  # an input for every output
    wanted = max(1, int(share * size + 1e-6))
    if wanted <= room:
        mask = deal(slot, [wanted / room], seed, free)[0]
    elif wanted - room <= min(room, max(1, 0.01 * wanted)) or (
        density is None and can_split(slot, room / size)
    ):
        mask = free
    else:
        mask = free | deal(slot, [(wanted - room) / (size - room)], seed, live & ~free)[0]
    return mask.to(owned.device)


def new_weight(store: Store, mask: Tensor) -> Tensor:
    """Uniform noise that gives the layer's outputs their first scale; zeros on a pretrained base."""
    scale = store.get("task_initial")
    weight = scale.new_zeros(mask.shape)
    if store.slot.pretrained:
        return weight
    read = mask | store.owned() if store.slot.read_earlier else mask
    weight.uniform_(-1, 1).mul_(
        scale * (3 * int(live_entries(store.slot).sum()) / max(1, int(read.sum()))) ** 0.5
    )
    for host, _ in store.places:
        if isinstance(host, nn.Embedding) and host.padding_idx is not None:
            weight[host.padding_idx] = 0
    return weight
