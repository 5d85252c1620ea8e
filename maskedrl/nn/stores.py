"""One stock tensor as all the tasks hold it: how it is split among them, read and changed."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.masks import Layout, balanced_owners, pack_bits, pack_values, unpack_bits
from maskedrl.nn.host import Registry, Slot, TaskModule, copy_of, like, resize
from maskedrl.ops.expand import pack

Seed = int | Sequence[int]


@dataclass
class Store:
    """The modules that hold one tensor, with its name in each, and its dotted `names` in the stock model."""

    places: list[tuple[TaskModule, str]]
    names: list[str]

    @property
    def slot(self) -> Slot:
        host, name = self.places[0]
        return host._task_slots[name]

    @property
    def layout(self) -> Layout:
        assert self.slot.layout is not None
        return self.slot.layout

    @property
    def tasks(self) -> range:
        return range(self.places[0][0]._task_count)

    def get(self, role: str, suffix: str = "") -> Tensor:
        host, name = self.places[0]
        return host._stored_tensor(f"{role}_{name}{suffix}")

    def values(self, task: int) -> Tensor:
        return self.get(f"task{task}")

    def mask(self, task: int) -> Tensor:
        return unpack_bits(self.get(f"task{task}", "_bits"), self.layout)

    def owned(self) -> Tensor:
        """The entries that any task owns."""
        bits = reduce(operator.or_, (self.get(f"task{task}", "_bits") for task in self.tasks))
        return unpack_bits(bits, self.layout)

    def total(self, tasks: range) -> Tensor:
        """The base, if any, plus the weights of `tasks`."""
        host, name = self.places[0]
        return host._sum_tasks(name, tasks)

    def dense(self, task: int) -> Tensor:
        """A copy of the tensor that `task` computes with."""
        if self.slot.layout is None:
            return copy_of(self.values(task))
        return self.total(range(0 if self.slot.read_earlier else task, task + 1))

    def replace(self, task: int, dense: Tensor, mask: Tensor, length: int = 0) -> None:
        """Give `task` the entries of `dense` under `mask`, padded to at least `length`."""
        values = pack_values(dense, mask, self.layout)
        resize(self.values(task), F.pad(values, (0, max(0, length - len(values)))))
        self.slot.revision += 1
        bits = pack_bits(mask, self.layout)
        for host, name in self.places:
            host._register_stored(f"task{task}_{name}_bits", bits, name)
            host._bind_task()


def stores(model: nn.Module) -> list[Store]:
    """Every per-task tensor of `model`, a tied one once."""
    found: dict[Slot, Store] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TaskModule):
            for name, slot in module._task_slots.items():
                store = found.setdefault(slot, Store([], []))
                store.places.append((module, name))
                store.names.append(f"{path}.{name}" if path else name)
    return list(found.values())


def keep_whole(places: Sequence[tuple[TaskModule, str]], tensor: Tensor | None) -> None:
    """Give each task a copy of `tensor`."""
    entries = {("task_initial", ""): copy_of(tensor)}
    for task in range(places[0][0]._task_count):
        entries[f"task{task}", ""] = like(tensor, copy_of(tensor))
    _install(places, Slot(), entries)


def keep_packed(
    places: Sequence[tuple[TaskModule, str]],
    tensor: Tensor,
    slot: Slot,
    masks: Sequence[Tensor],
    shares: Sequence[float] | None,
) -> None:
    """Give each task the entries of `tensor` under its mask, or zeros on top of a pretrained `tensor`.

    A task that reads the fraction s of the weights has its own multiplied by s ** -0.5, which keeps the
    scale of the layer's outputs. With no `shares`, the weights stay as they are.
    """
    assert slot.layout is not None
    dense = tensor.detach()
    entries = {
        ("task_initial", ""): (torch.linalg.vector_norm(dense.float()) / dense.numel() ** 0.5).to(dense)
    }
    if slot.pretrained:
        entries["task_base", ""] = nn.Parameter(dense, requires_grad=False)
    if slot.read_earlier:
        entries["task_trained", ""] = dense.new_zeros((), dtype=torch.int64)
    counts = [int(mask.count_nonzero()) for mask in masks]
    slot.share = shares[-1] if shares else counts[-1] / dense.numel()
    for task, mask in enumerate(masks):
        mask = mask.to(dense.device)
        if slot.pretrained or dense.is_meta:
            values, bits = dense.new_zeros(counts[task]), pack_bits(mask, slot.layout)
        else:
            values, bits = pack(dense, mask, slot.layout)
        if shares:
            values *= (sum(shares[: task + 1]) if slot.read_earlier else shares[task]) ** -0.5
            # Equal shares get equal lengths despite rounding, so that one compilation serves them all.
            length = max(count for count, share in zip(counts, shares, strict=True) if share == shares[task])
            values = F.pad(values, (0, length - counts[task])) if length > counts[task] else values
        entries[f"task{task}", ""] = like(tensor, values)
        entries[f"task{task}", "_bits"] = bits
    _install(places, slot, entries)


def _install(
    places: Sequence[tuple[TaskModule, str]], slot: Slot, entries: dict[tuple[str, str], Tensor]
) -> None:
    for host, name in places:
        if (stock := host._parameters.get(name)) is not None:
            Registry.replaced[id(stock)] = stock
        # The empty entry keeps the tensor's place in the order of an export.
        (host._parameters if name in host._parameters else host._buffers)[name] = None
        for (role, suffix), tensor in entries.items():
            host._register_stored(f"{role}_{name}{suffix}", tensor, name)
        host._task_slots[name] = slot
        host._bind_task()


def can_split(slot: Slot, share: float, stride: int = 1) -> bool:
    """Whether a task with this share of the weights has an input for every output."""
    assert slot.layout is not None
    layout = slot.layout
    taps = layout.taps if slot.live_taps is None else len(slot.live_taps)
    fan_in = layout.inputs // slot.groups * max(1, taps // stride)
    return layout.numel > 0 and fan_in * share > 1 - 1e-9


def live_entries(slot: Slot) -> Tensor:
    """The entries that a task may own."""
    assert slot.layout is not None
    live = torch.zeros(slot.layout.taps, dtype=torch.bool, device="cpu")
    live[slice(None) if slot.live_taps is None else list(slot.live_taps)] = True
    return live.view(slot.layout.shape[2:]).expand(slot.layout.shape)


def deal(slot: Slot, shares: Sequence[float], seed: Seed, free: Tensor | None = None) -> list[Tensor]:
    """Disjoint balanced masks on the CPU, each a share of the `free` entries (default: the live ones)."""
    assert slot.layout is not None
    if free is None and slot.live_taps is not None:
        free = live_entries(slot)
    if slot.groups == 1:
        owners = balanced_owners(slot.layout, shares, seed, free)
    else:
        # A transposed weight stacks its groups along the inputs; to balance each output, set them side by
        # side.
        free = None if free is None else torch.cat(free.chunk(slot.groups), 1)
        inputs, outputs, *kernel = slot.layout.shape
        layout = Layout((inputs // slot.groups, outputs * slot.groups, *kernel), transposed=True)
        owners = torch.cat(balanced_owners(layout, shares, seed, free).chunk(slot.groups, 1))
    return [owners == task for task in range(len(shares))]


def check_num_tasks(num_tasks: int) -> None:
    if isinstance(num_tasks, bool) or not isinstance(num_tasks, Integral) or not 0 < num_tasks < 2**15:
        raise UserError(f"num_tasks must be a whole number from 1 to {2**15 - 1}, got {num_tasks!r}")


def check_seed(seed: Seed) -> tuple[int, ...]:
    parts = tuple(seed) if isinstance(seed, Sequence) else (seed,)
    if not parts or not all(isinstance(part, Integral) and int(part) >= 0 for part in parts):
        raise UserError(f"seed must be a non-negative integer or a sequence of them, got {seed!r}")
    return parts
