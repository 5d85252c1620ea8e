"""AveragedModel, DistributedDataParallel and SyncBatchNorm, taught about tasks as they meet them."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from maskedrl.errors import UserError
from maskedrl.nn.adoption import adopt
from maskedrl.nn.host import Slot, TaskModule
from maskedrl.nn.stores import stores
from maskedrl.nn.tasks import active_task, count_tasks, hosts, set_task
from maskedrl.ops import expand


class _TaskAverage:
    """`update_parameters` for the active task alone, with its own count. The copy switches to that task."""

    def __init__(self, averaged: AveragedModel, module: nn.Module) -> None:
        self.averaged = averaged
        self.counts: dict[int, int] = {}
        self.task: int | None = None
        self.revision = _revision(_all_slots(module))

    def __call__(self, model: nn.Module) -> None:
        averaged: Any = self.averaged
        task, revision = active_task(model), _revision(_all_slots(model))
        if revision != self.revision:
            _follow_masks(averaged.module, model)
        if self.task not in (None, task):
            self.counts[self.task] = int(averaged.n_averaged)
            averaged.n_averaged.fill_(self.counts.get(task, 0))
        self.task, self.revision = task, revision
        set_task(averaged.module, task)
        # The stock update pairs up all tensors of two modules, so it is shown two that hold only the right
        # ones.
        view, source = copy.copy(averaged), nn.Module()
        view._modules = {"module": nn.Module()}
        for index, (ours, theirs) in enumerate(_moving_pairs(averaged.module, model)):
            for holder, tensor in ((view.module, ours), (source, theirs)):
                (holder._parameters if isinstance(theirs, nn.Parameter) else holder._buffers)[str(index)] = (
                    tensor
                )
        type(averaged).update_parameters(view, source)


def _moving_pairs(averaged: nn.Module, model: nn.Module) -> list[tuple[Any, Any]]:
    """The tensors that training the active task can change. Averaging a constant would round it."""
    fixed = set()
    for host in hosts(model):
        moving = {host._task_prefix + name for name in host._task_slots}
        fixed |= {
            id(host._stored_tensor(key))
            for key in (*host._task_keys(), *host._shared_frozen)
            if key not in moving
        }
    ours: list[Tensor] = [*averaged.parameters(), *averaged.buffers()]
    pairs = zip(ours, [*model.parameters(), *model.buffers()], strict=True)
    return [pair for pair in pairs if id(pair[1]) not in fixed]


def _follow_masks(averaged: nn.Module, model: nn.Module) -> None:
    """After `release` or `add_task`: keep the average of each weight that its task still owns."""
    for host in hosts(averaged):
        while host._task_count < count_tasks(model):
            host._append_task()
    for ours, theirs in zip(stores(averaged), stores(model), strict=True):
        for task in theirs.tasks if theirs.slot.layout else ():
            old = ours.mask(task)
            mask = theirs.mask(task).to(old.device)
            if not torch.equal(old, mask):
                average, current = (
                    expand(store.values(task).detach(), store.get(f"task{task}", "_bits"), store.layout)
                    for store in (ours, theirs)
                )
                ours.replace(task, average.where(old, current.to(average)), mask, len(theirs.values(task)))


def _all_slots(model: nn.Module) -> list[Slot]:
    return [
        slot
        for module in model.modules()
        if isinstance(module, TaskModule)
        for slot in module._task_slots.values()
    ]


def _revision(slots: list[Slot]) -> int:
    return sum(slot.revision for slot in slots)


def _check_unchanged(slots: list[Slot], revision: int, module: nn.Module, args: Any) -> None:
    if _revision(slots) != revision:
        raise UserError(
            "add_task, release or load has changed the parameters, and this DistributedDataParallel would "
            "not reduce their gradients; wrap the model in a new one"
        )


def _take_over(module: nn.Module, replaced: TaskModule) -> None:
    """convert_sync_batchnorm carries over only the active task's tensors, for all tasks to share."""
    adopt(module, replaced._task_count)
    names = (*TaskModule._task_attributes, "_parameters", "_buffers")
    vars(module).update({name: value for name, value in vars(replaced).items() if name in names})


def _on_wrap(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if isinstance(module, nn.SyncBatchNorm) and not isinstance(module, TaskModule):
        replaced = wrapper._modules.get(name)
        if (
            isinstance(replaced, TaskModule)
            and isinstance(replaced, nn.modules.batchnorm._BatchNorm)
            and module.weight is replaced.weight
            and module.running_mean is replaced.running_mean
        ):
            _take_over(module, replaced)
    if not isinstance(wrapper, AveragedModel | nn.parallel.DistributedDataParallel):
        return
    if name != "module" or module is None or not (slots := _all_slots(module)):
        return
    if isinstance(wrapper, AveragedModel):
        vars(wrapper)["update_parameters"] = _TaskAverage(wrapper, module)
    else:
        wrapper.register_forward_pre_hook(partial(_check_unchanged, slots, _revision(slots)))


register_module_module_registration_hook(_on_wrap)
