"""What keeps an optimiser, any optimiser, to the active task: a hook that runs before every step."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Adagrad, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from maskedrl.errors import UserError
from maskedrl.nn.host import Registry, TaskModule
from maskedrl.nn.stores import Store


@dataclass
class _Survey:
    """An optimiser's parameters, sorted out once for each change of task."""

    stamp: tuple[int, int]
    # Other tasks' parameters and pretrained bases, each with its name, or None if it may train jointly.
    idle: list[tuple[str | None, Tensor]] = field(default_factory=list)
    frozen: list[tuple[str, Tensor]] = field(default_factory=list)
    searched: list[tuple[int, int]] | None = None


_SURVEYS: "WeakKeyDictionary[Optimizer, _Survey]" = WeakKeyDictionary()
# Whether each optimiser held any parameter of a converted model, and the stamp of that finding.
_CONCERNED: "WeakKeyDictionary[Optimizer, tuple[tuple[int, int], bool]]" = WeakKeyDictionary()


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not Registry.hosts or not _is_concerned(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _guard(optimizer)
        return None
    # A closure makes the gradients, and may choose the task, so the guard comes after it. LBFGS cannot wait.
    searched = _guard(optimizer).searched if isinstance(optimizer, LBFGS) else None

    def guarded(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        if _guard(optimizer).searched != searched:
            raise UserError("LBFGS cannot change task within a step; call set_task outside the closure")
        return loss

    return ((args[0], guarded, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": guarded})


def _count(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


def held_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _is_concerned(optimizer: Optimizer) -> bool:
    stamp = Registry.adoptions, _count(optimizer)
    last, concerned = _CONCERNED.get(optimizer, (None, False))
    if last != stamp:
        ours = {id(tensor) for host in Registry.live() for tensor in host._parameters.values()}
        concerned = not held_ids(optimizer).isdisjoint([*ours, *Registry.replaced])
        _CONCERNED[optimizer] = stamp, concerned
    return concerned


def _guard(optimizer: Optimizer) -> _Survey:
    stamp = Registry.changes, _count(optimizer)
    survey = last = _SURVEYS.get(optimizer)
    if survey is None or survey.stamp != stamp:
        survey = _SURVEYS[optimizer] = _survey(optimizer, stamp)
        if isinstance(optimizer, LBFGS):
            _confine_lbfgs(optimizer, survey, last)
    for name, parameter in survey.idle:
        if parameter.grad is None:
            continue
        if not parameter.grad.any():  # as zero_grad may leave it; momentum and weight decay would act on that
            parameter.grad = None
        elif name is not None:
            raise UserError(
                f"{name} has a gradient, but is not the active task's, and this step would change another "
                "task. Take a penalty over maskedrl.task_parameters(model, task), not model.parameters(), "
                "and run other tasks under no_grad; to train several at once, use set_task(..., jointly=True)"
            )
    for name, parameter in survey.frozen:
        if parameter.requires_grad:
            raise UserError(
                f"{name} is shared by all tasks because it was frozen, and training it would change them "
                "all; freeze it again, or convert with it named in per_task= or shared="
            )
    return survey


def _survey(optimizer: Optimizer, stamp: tuple[int, int]) -> _Survey:
    held = held_ids(optimizer)
    if not held.isdisjoint(Registry.replaced):
        raise UserError(
            f"this {type(optimizer).__name__} was made before convert, and holds parameters that the model "
            "no longer uses; make a new one"
        )
    survey = _Survey(stamp)
    marks = []
    for host in Registry.live():
        label = type(host).__name__
        frozen = [(f"{label}.{name}", host._parameters.get(name)) for name in host._shared_frozen]
        survey.frozen += [
            (name, tensor) for name, tensor in frozen if tensor is not None and id(tensor) in held
        ]
        for name, slot in host._task_slots.items():
            active = host._active_task
            entries = [host._parameters.get(f"task{task}_{name}") for task in range(host._task_count)]
            own = {
                task: entry for task, entry in enumerate(entries) if entry is not None and id(entry) in held
            }
            for task in own.keys() & slot.cuts.keys():
                _cut_state(optimizer, own[task], slot.cuts[task])
            jointly = host._trains_jointly and not isinstance(optimizer, LBFGS)
            survey.idle += [
                (None if jointly else f"{label}.task{task}_{name}", entry)
                for task, entry in own.items()
                if task != active
            ]
            if slot.pretrained and id(base := host._stored_tensor(f"task_base_{name}")) in held:
                survey.idle.append((f"{label}.task_base_{name}", base))
            # A stock optimiser made for one task may idle; one made for several was meant to serve them all.
            if active not in own and len(own) > (0 if getattr(optimizer, "needs_active_task", False) else 1):
                raise UserError(
                    f"this {type(optimizer).__name__} lacks the parameters of the active task, {active}; "
                    "pass it to add_task(..., optimizer=), or make a new one from model.parameters()"
                )
            if slot.read_earlier and active in own and own[active].requires_grad:
                marks.append((_check_order(host, name), active))
    for trained, task in marks:
        trained.fill_(task)
    return survey


def _check_order(host: TaskModule, name: str) -> Tensor:
    trained = host._stored_tensor(f"task_trained_{name}")
    if trained > host._active_task:
        raise UserError(
            f"task {int(trained)} reads the weights of task {host._active_task}, so training that now would "
            "change it; with read_earlier=True, train tasks in order"
        )
    return trained


def _confine_lbfgs(optimizer: Any, survey: _Survey, last: _Survey | None) -> None:
    """LBFGS moves every parameter it holds, gradient or not, along directions from earlier steps."""
    if not survey.idle and (last is None or last.searched is None):
        return
    idle = {id(parameter) for _, parameter in survey.idle}
    live = [p for p in optimizer.param_groups[0]["params"] if id(p) not in idle and p.requires_grad]
    if not live:
        raise UserError("this LBFGS holds only other tasks' parameters; make one for the active task")
    survey.searched = [(id(parameter), parameter.numel()) for parameter in live]
    optimizer._params, optimizer._numel_cache = live, None
    if last is not None and last.searched != survey.searched:
        optimizer.state.clear()


def hold_newest(optimizer: Optimizer, store: Store) -> None:
    """Put the newest task's parameter in the earlier ones' group, which schedulers already reach."""
    *earlier, newest = (store.values(task) for task in store.tasks)
    ids = set(map(id, earlier))
    for group in reversed(optimizer.param_groups):
        if found := [index for index, parameter in enumerate(group["params"]) if id(parameter) in ids]:
            group["params"].insert(found[-1] + 1, newest)
            if "param_names" in group:
                path, dot, name = store.names[0].rpartition(".")
                group["param_names"].insert(found[-1] + 1, f"{path}{dot}task{store.tasks[-1]}_{name}")
            if isinstance(optimizer, Adagrad):  # in torch 2.11 only its constructor makes state
                options = {key: group[key] for key in ("initial_accumulator_value", "fused")}
                optimizer.state.update(Adagrad([newest], **options).state)
            return


def keep_state(store: Store, task: int, kept: Tensor) -> None:
    """Cut optimisers' moments down to the values that `task` has just `kept`, a bool for each old one."""
    earlier = store.slot.cuts.get(task, [])
    cuts = store.slot.cuts[task] = [cut for cut in earlier if len(cut) > len(kept)] + [kept.cpu()]
    for optimizer in list(_SURVEYS):
        _cut_state(optimizer, store.values(task), cuts)


def _cut_state(optimizer: Optimizer, parameter: Tensor, cuts: list[Tensor]) -> None:
    state = optimizer.state.get(parameter, {})
    for kept in cuts:
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == kept.shape != parameter.shape:
                state[key] = value[kept.to(value.device)]


register_optimizer_step_pre_hook(_before_step)
