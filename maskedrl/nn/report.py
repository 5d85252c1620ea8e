"""What became of each tensor of a model, and how much room is left."""

from dataclasses import dataclass

from torch import Tensor, nn

from maskedrl.nn.layers import MaskedConv2d, MaskedLayer
from maskedrl.nn.stores import Store, live_entries, stores
from maskedrl.nn.tasks import active_task, count_tasks, hosts, unwrap
from maskedrl.ops.backend import select


@dataclass(frozen=True)
class Row:
    """One tensor. `used` and `free` count a masked one's entries with and without an owner."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    kind: str
    bytes: int
    used: int = 0
    free: int = 0
    backend: str = ""


@dataclass(frozen=True)
class Summary:
    num_tasks: int
    active_task: int
    rows: tuple[Row, ...]

    @property
    def used(self) -> int:
        return sum(row.used for row in self.rows)

    @property
    def free(self) -> int:
        return sum(row.free for row in self.rows)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def __repr__(self) -> str:
        return (
            f"{self.num_tasks} tasks, task {self.active_task} active; masked weights: {self.used:,} used, "
            f"{self.free:,} free; {self.bytes:,} bytes"
        )

    def __str__(self) -> str:
        table = [("tensor", "shape", "kept as", "used", "free", "bytes", "back end")]
        for row in self.rows:
            room = row.used + row.free
            used, free = (f"{count / room:.1%}" if room else "" for count in (row.used, row.free))
            shape = " x ".join(map(str, row.shape))
            table.append((" = ".join(row.names), shape, row.kind, used, free, f"{row.bytes:,}", row.backend))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>><", widths, strict=True))
        return "\n".join([*(line.format(*cells).rstrip() for cells in table), repr(self)])


def summary(model: nn.Module) -> Summary:
    """Print how each parameter and buffer is kept, the capacity used and free, bytes and back ends."""
    model = unwrap(model)
    rows = [_store_row(store) for store in stores(model)]
    of_tasks = {id(host._stored_tensor(key)) for host in hosts(model) for key in host._task_keys()}
    shared: dict[Tensor, list[str]] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            if id(tensor) not in of_tasks:
                shared.setdefault(tensor, []).append(name)
    for tensor, names in shared.items():
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        kind = "shared, frozen" if frozen else "shared, can forget"
        rows.append(Row(tuple(names), tuple(tensor.shape), kind, tensor.nbytes))
    order = {path: index for index, (path, _) in enumerate(model.named_modules(remove_duplicate=False))}
    rows.sort(key=lambda row: order[row.names[0].rpartition(".")[0]])
    result = Summary(count_tasks(model), active_task(model), tuple(rows))
    print(result)
    return result


def _store_row(store: Store) -> Row:
    (host, name), slot, first = store.places[0], store.slot, store.values(0)
    tensors = map(host._stored_tensor, host._task_keys([name]))
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    if slot.layout is None:
        return Row(tuple(store.names), () if first is None else tuple(first.shape), "per task", size)
    kind = "masked" + " delta" * slot.pretrained + ", reads earlier" * slot.read_earlier
    used = int(store.owned().sum())
    free = max(0, int(live_entries(slot).sum()) - used)
    spec = host._spec if isinstance(host, MaskedLayer) and not isinstance(host, MaskedConv2d) else None
    if spec and spec.groups == 1:
        backend = select("conv1d", first.device)
    else:
        backend = f"{select('expand', first.device)} expand + PyTorch"
    return Row(tuple(store.names), slot.layout.shape, kind, size, used, free, backend)
