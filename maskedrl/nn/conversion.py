"""Making any model hold many tasks: each tensor is masked, copied per task, or shared."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import accumulate
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.nn.adoption import adopt, check_names
from maskedrl.nn.host import Slot, TaskModule
from maskedrl.nn.layers import MASKED, is_transposed_linear, weight_slot
from maskedrl.nn.stores import Seed, can_split, check_num_tasks, check_seed, deal, keep_packed, keep_whole
from maskedrl.nn.tasks import set_task

Patterns = str | Sequence[str]
Masks = Tensor | Sequence[Tensor]

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass(eq=False)
class _Entry:
    """A tensor of the stock model, the modules that hold it, and what is to become of it."""

    tensor: Any
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    fate: Literal["masked", "whole", "frozen", "shared"] = "whole"
    masks: list[Tensor] | None = None

    @property
    def trainable(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and self.tensor.requires_grad

    @property
    def was_shared(self) -> bool:
        return any(
            isinstance(host, TaskModule) and name in host._shared_by_name for host, name in self.places
        )

    @property
    def layers(self) -> list[nn.Module]:
        """The modules that use the tensor as a weight matrix or kernel."""
        if not (self.trainable and self.tensor.dim() >= 2 and self.tensor.is_floating_point()):
            return []
        return [module for module, name in self.places if _is_weight(module, name)]

    def matches(self, pattern: str) -> bool:
        paths = (path for name in self.names for path in accumulate(name.split("."), "{}.{}".format))
        return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def convert[Module: nn.Module](
    model: Module,
    num_tasks: int,
    seed: Seed = 0,
    *,
    pretrained: bool = False,
    density: float | Sequence[float] | None = None,
    include: Patterns | None = None,
    per_task: Patterns = (),
    shared: Patterns = (),
    masks: Mapping[str, Masks] | None = None,
    read_earlier: bool = False,
) -> Module:
    """Make `model` hold `num_tasks` tasks, in place. Create optimisers afterwards.

    The weights of linear, convolution, embedding and attention layers are split among the tasks. Frozen
    parameters stay shared. Each task gets a copy of every other parameter and buffer.

    seed: decides the masks.
    pretrained: freeze the weights as a shared base, to which each task adds a sparse delta that starts at
        zero. Embeddings are only frozen, unless `include` names them. If False, what the model knew is lost.
    density: the fraction of each weight that a task owns, or one fraction per task. Default: 1 / num_tasks.
    include: mask only these layers. The others are copied per task or, if `pretrained`, only frozen.
    per_task: copy these for each task.
    shared: let all tasks train one copy of these, and so forget.
    masks: your own, by weight or layer name: a bool mask per task, or integer owners (-1 for none).
    read_earlier: a task also computes with earlier tasks' weights, which must then be trained in order.

    Patterns are globs on a tensor's dotted name, or on that of any module around it.
    """
    check_num_tasks(num_tasks)
    seed = check_seed(seed)
    shares = _shares(density, num_tasks, may_overlap=pretrained)
    entries, active = _entries(model), _task_of_masked_parts(model, num_tasks)
    _decide(entries, pretrained, include, per_task, shared)
    for name, given in (masks or {}).items():
        _take_masks(entries, name, given, num_tasks)
    if not any(entry.trainable and entry.fate in ("masked", "whole") for entry in entries):
        raise UserError(
            "nothing to convert: every parameter is frozen, shared or converted already. Convert a model "
            "once, while it is trainable; pretrained=True does the freezing"
        )
    while entries:  # dropping each dense tensor as soon as it is packed
        entry = entries.pop(0)
        slot = _slot(entry, shares, pretrained, read_earlier) if entry.fate == "masked" else None
        places = [(adopt(module, num_tasks, MASKED.get(type(module))), name) for module, name in entry.places]
        if entry.fate == "shared":
            for host, name in places:
                host._shared_by_name += (name,)
        elif entry.fate == "frozen":
            entry.tensor.requires_grad_(False).grad = None
            for host, name in places:
                host._shared_frozen += (name,)
        elif slot is None:
            keep_whole(places, entry.tensor)
        elif entry.masks:
            keep_packed(places, entry.tensor, slot, entry.masks, None)
        else:
            dealt = _deal_rounds(slot, shares, (*seed, zlib.crc32(entry.names[0].encode())))
            keep_packed(places, entry.tensor, slot, dealt, shares)
    set_task(model, active)
    return model


def _shares(density: Any, num_tasks: int, may_overlap: bool) -> list[float]:
    density = 1 / num_tasks if density is None else density
    shares = list(density) if hasattr(density, "__len__") else [density] * num_tasks
    if len(shares) != num_tasks or not all(
        isinstance(share, Real) and 0 < float(share) <= 1 for share in shares
    ):
        raise UserError(f"density must be a fraction in (0, 1], or {num_tasks} of them; got {density!r}")
    if sum(shares) > 1 + 1e-9 and not may_overlap:
        raise UserError(
            f"the densities of {num_tasks} tasks add up to {sum(shares):g}, more than the model holds; lower "
            "them, or add overlapping tasks with add_task"
        )
    return [float(share) for share in shares]


def _entries(model: nn.Module) -> list[_Entry]:
    if not isinstance(model, nn.Module):
        raise UserError(f"convert takes a torch.nn.Module, got {type(model).__name__}")
    found: dict[Any, _Entry] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel):
            raise UserError(
                f"{path or 'the model'} is a {type(module).__name__}; convert the plain module first"
            )
        check_names(module, [*module._parameters, *module._buffers])
        done = (
            {*module._task_slots, *module._task_keys(), *module._shared_frozen}
            if isinstance(module, TaskModule)
            else ()
        )
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            # PyTorch's layers leave unused buffers empty for good; others' may fill them in later.
            unused = name in module._parameters or type(module).__module__.startswith("torch.nn.")
            if name in done or (tensor is None and unused):
                continue
            full_name = f"{path}.{name}" if path else name
            if tensor is not None and nn.parameter.is_lazy(tensor):
                raise UserError(f"{full_name} has no shape yet; run the model once before converting it")
            entry = found.setdefault((id(module), name) if tensor is None else id(tensor), _Entry(tensor))
            entry.names.append(full_name)
            if not any(module is other and name == key for other, key in entry.places):
                entry.places.append((module, name))
    return list(found.values())


def _task_of_masked_parts(model: nn.Module, num_tasks: int) -> int:
    """The active task of layers that hold tasks already, which conversion leaves as they are."""
    task = 0
    for path, module in model.named_modules():
        if isinstance(module, TaskModule) and module._task_slots:
            if module._task_count != num_tasks:
                raise UserError(
                    f"{path or 'the model'} already holds {module._task_count} tasks, not {num_tasks}; "
                    "add_task makes more"
                )
            task = module._active_task
    return task


def _is_weight(module: nn.Module, name: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return name in _ATTENTION_WEIGHTS
    if isinstance(module, nn.Embedding):  # either option works on the parameter itself
        return name == "weight" and not module.sparse and module.max_norm is None
    is_layer = isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or is_transposed_linear(module)
    return is_layer and name == "weight"


def _select(entries: list[_Entry], option: str, patterns: Patterns, kind: str) -> set[_Entry]:
    selected: set[_Entry] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {entry for entry in entries if isinstance(pattern, str) and entry.matches(pattern)}
        if not matched:
            names = [name for entry in entries for name in entry.names]
            near = [name for name in names if str(pattern).strip("*") in name] or names
            raise UserError(
                f"{option} pattern {pattern!r} matches no {kind}; patterns are globs on whole names such as "
                f"{', '.join(near[:3])}"
            )
        selected |= matched
    return selected


def _decide(
    entries: list[_Entry], pretrained: bool, include: Patterns | None, per_task: Patterns, shared: Patterns
) -> None:
    weights = [entry for entry in entries if entry.layers]
    to_share = _select(entries, "shared", shared, "parameter or buffer")
    to_copy = _select(entries, "per_task", per_task, "parameter or buffer")
    if both := [entry.names[0] for entry in entries if entry in to_share and entry in to_copy]:
        raise UserError(f"{both[0]} matches both shared and per_task; narrow one of the patterns")
    to_mask = set(weights) if include is None else _select(weights, "include", include, "trainable weight")
    for entry in entries:
        is_embedding = entry.trainable and any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag) for module, _ in entry.places
        )
        if entry in to_copy:
            entry.fate = "whole"
        elif entry in to_share or entry.was_shared:
            entry.fate = "shared"
        elif entry in to_mask and not (pretrained and is_embedding and include is None):
            entry.fate = "masked"
        elif isinstance(entry.tensor, nn.Parameter) and (
            not entry.trainable or (pretrained and (entry.layers or is_embedding))
        ):
            entry.fate = "frozen"


def _take_masks(entries: list[_Entry], name: str, given: Masks, num_tasks: int) -> None:
    entry = next((entry for entry in entries if {name, f"{name}.weight"} & set(entry.names)), None)
    if entry is None or not entry.trainable or entry.tensor.dim() < 2 or entry.fate == "shared":
        raise UserError(
            f"masks names {name!r}, which is no trainable, unshared weight of 2 or more dimensions"
        )
    shape = entry.tensor.shape
    if (
        isinstance(given, Tensor)
        and given.shape == shape
        and given.dtype in (torch.int16, torch.int32, torch.int64)
    ):
        if not -1 <= given.min() <= given.max() < num_tasks:
            raise UserError(f"the owners of {name} must be from -1 to {num_tasks - 1}")
        given = [given == task for task in range(num_tasks)]
    masks = [torch.as_tensor(mask, device="cpu") for mask in given]
    if len(masks) != num_tasks or any(mask.dtype != torch.bool or mask.shape != shape for mask in masks):
        raise UserError(
            f"masks[{name!r}] must be {num_tasks} bool masks of shape {tuple(shape)}, one per task"
        )
    if entry.masks and not all(map(torch.equal, entry.masks, masks)):
        raise UserError(f"{' and '.join(entry.names)} are one tied tensor, and were given different masks")
    entry.fate, entry.masks = "masked", masks


def _slot(entry: _Entry, shares: list[float], pretrained: bool, read_earlier: bool) -> Slot | None:
    """None for a weight too small to split."""
    slot, stride = weight_slot((entry.layers or [entry.places[0][0]])[0], entry.tensor)
    slot.pretrained, slot.read_earlier = pretrained, read_earlier
    # Frozen weights underneath give every output its inputs.
    fed = pretrained or can_split(slot, shares[0] if read_earlier else min(shares), stride)
    return slot if entry.masks or (fed and entry.tensor.numel() * min(shares) >= 1) else None


def _deal_rounds(slot: Slot, shares: list[float], seed: tuple[int, ...]) -> list[Tensor]:
    """Disjoint masks for as many tasks as fit, and then again for the rest."""
    if not shares:
        return []
    fit = sum(total <= 1 + 1e-9 for total in accumulate(shares))
    return deal(slot, shares[:fit], seed) + _deal_rounds(slot, shares[fit:], (*seed, 1))
