"""AdamW for a network of which only a part trains at a time."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from maskedrl.errors import UserError
from maskedrl.ops.adam import Settings, Slot, adam_step, as_state, read, state_dtype, write
from maskedrl.optim.penalty import Penalty, read_term

Group = dict[str, Any]


class _Mask(NamedTuple):
    shape: torch.Size
    positions: Tensor
    checksum: int  # saved with the state, which means nothing under another mask


class MaskedAdam(Optimizer):
    """`torch.optim.AdamW` in one fused pass over the parameters that have a gradient.

    The others are not touched, and each parameter has its own step count, so one instance serves every task.
    State is float32 for 16-bit parameters. A step never waits for the device, so `foreach`, `capturable` and
    `fused` change nothing. To change the rate of a captured step, make `lr` a tensor on the device.

    Args:
        masks: for a dense parameter, a bool tensor of its shape. Only its True entries train or hold state.
        penalty: for a parameter, an (importance, anchor) of its shape, as `fold_penalty` makes them. Adds
            importance * (weight - anchor) to the gradient, before clipping.
        max_grad_norm: clips as `clip_grad_norm_` would, over the entries that train; `.grad` is kept.
        ema_decay: keeps an average of the weights, sampled every `ema_every` steps, for `averaged`.
    """

    # maskedrl.nn checks before each step that such an optimiser holds the active task's parameters.
    needs_active_task = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        masks: Mapping[Tensor, Tensor] | None = None,
        penalty: Penalty | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        ema_every: int = 1,
    ) -> None:
        if differentiable:
            raise UserError("MaskedAdam's step is not differentiable; use torch.optim.AdamW for that")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "max_grad_norm": max_grad_norm,
            "ema_decay": ema_decay,
            "ema_every": ema_every,
        }
        super().__init__(params, defaults)
        self._averaging = False
        self._masks = {param: _read_mask(param, mask) for param, mask in (masks or {}).items()}
        self._own(self._masks, "a key of masks")
        self._penalty = {param: read_term(param, *term) for param, term in (penalty or {}).items()}
        self._own(self._penalty, "a key of penalty")
        if any(group["maximize"] and self._penalty.keys() & group["params"] for group in self.param_groups):
            raise UserError(
                "maximize would drive weights away from a penalty's anchor; negate the loss instead"
            )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
        except UserError:
            self.param_groups.pop()
            raise
        # A tied parameter listed twice would be written by two threads at once.
        params = param_group["params"]
        if "param_names" in param_group:
            param_group["param_names"] = [
                *dict(zip(params, param_group["param_names"], strict=True)).values()
            ]
        param_group["params"] = [*dict.fromkeys(params)]

    @torch._disable_dynamo  # it is one kernel already
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._require_live_weights("step")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            adam_step([(self._slots(group), _settings(group)) for group in self.param_groups])
        return loss

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this block, each parameter that has an average holds it. The live weights then come back."""
        averages = self._averages(self.state)
        live = [read(param, positions).clone() for param, positions, _ in averages]
        outer, self._averaging = self._averaging, True
        try:
            for param, positions, ema in averages:
                write(param, positions, ema)
            yield
        finally:
            self._averaging = outer
            for (param, positions, _), values in zip(averages, live, strict=True):
                write(param, positions, values)

    def finish(self, params: Iterable[Tensor] | None = None) -> None:
        """End the training of `params` (default: all): keep any average, free state and gradients."""
        self._require_live_weights("finish")
        params = [params] if isinstance(params, Tensor) else params
        chosen = self._params() if params is None else self._own(params, "a parameter given to finish()")
        for param, positions, ema in self._averages(chosen):
            write(param, positions, ema)
        for param in chosen:
            self.state.pop(param, None)
            param.grad = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a state of this class or of AdamW, and copies it. A tensor `lr` stays the same tensor."""
        self._require_live_weights("load_state_dict")
        rates, states = [group["lr"] for group in self.param_groups], {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # The base class would round the state to each parameter's dtype.
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for key, param in zip(keys, self._params(), strict=False):
                if saved["state"].get(key):
                    states[param] = self._restored(param, saved["state"][key])
            groups = [self.defaults | group for group in saved["param_groups"]]
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
        loaded: dict[Tensor, float] = {}  # groups may share a tensor now and have had different rates then
        for group, rate in zip(self.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):
                value = float(group["lr"])
                group["lr"] = (rate if loaded.setdefault(rate, value) == value else rate.clone()).fill_(value)

    def __getstate__(self) -> dict[str, Any]:
        self._require_live_weights("copying")
        return super().__getstate__() | {
            "_masks": self._masks,
            "_penalty": self._penalty,
            "_averaging": False,
        }

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _own(self, params: Iterable[Tensor], what: str) -> list[Tensor]:
        chosen = list(params)
        if not set(chosen) <= set(self._params()):
            raise UserError(f"{what} is not among this optimiser's parameters; pass the parameter itself")
        return chosen

    def _require_live_weights(self, action: str) -> None:
        if self._averaging:
            raise UserError(f"{action} is not possible inside `with optimizer.averaged()`; leave it first")

    def _positions(self, param: Tensor) -> Tensor | None:
        mask = self._masks.get(param)
        if mask is None:
            return None
        if mask.shape != param.shape:
            raise UserError("a parameter no longer has its mask's shape; make a new optimiser")
        if mask.positions.device != param.device:
            mask = self._masks[param] = mask._replace(positions=mask.positions.to(param.device))
        return mask.positions

    def _term(self, param: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        term = self._penalty.get(param)
        if term is None:
            return None, None
        if (term[0].shape, term[0].device, term[0].dtype) != (param.shape, param.device, state_dtype(param)):
            term = self._penalty[param] = read_term(param, *term)
        return term

    def _averages(self, params: Iterable[Tensor]) -> list[tuple[Tensor, Tensor | None, Tensor]]:
        kept = [param for param in params if "ema" in self.state.get(param, ())]
        return [(param.detach(), self._positions(param), self.state[param]["ema"]) for param in kept]

    def _slots(self, group: Group) -> list[Slot]:
        slots = []
        amsgrad, averaging = group["amsgrad"], group["ema_decay"] is not None
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            if grad.layout is not torch.strided:
                raise UserError("MaskedAdam needs dense gradients; build embeddings with sparse=False")
            state, positions = self.state[param], self._positions(param) if self._masks else None
            if not state:
                state.update(self._fresh_state(param, positions))
            if amsgrad and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = torch.zeros_like(state["exp_avg"])
            if not averaging:
                state.pop("ema", None)
            elif "ema" not in state:
                state["ema"] = as_state(read(param, positions), param)
            peak, ema = state["max_exp_avg_sq"] if amsgrad else None, state.get("ema")
            mean, square = state["exp_avg"], state["exp_avg_sq"]
            term = self._term(param) if self._penalty else ()
            slots.append(Slot(param, grad, positions, state["step"], mean, square, peak, ema, *term))
        return slots

    def _fresh_state(self, param: Tensor, positions: Tensor | None) -> dict[str, Any]:
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UserError("each replay would zero the optimiser's state; take one step before capturing")
        shape = param.shape if positions is None else positions.shape
        state: dict[str, Any] = {"step": param.new_zeros((), dtype=torch.int64)}
        state |= {
            name: param.new_zeros(shape, dtype=state_dtype(param)) for name in ("exp_avg", "exp_avg_sq")
        }
        return state if positions is None else state | {"mask_checksum": self._masks[param].checksum}

    def _restored(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        mask = self._masks.get(param)
        if saved.get("mask_checksum") != (mask.checksum if mask else None):
            raise UserError("the state was saved under other masks; give MaskedAdam the same masks")
        shape = mask.positions.shape if mask else param.shape
        state = saved | {"step": torch.tensor(int(saved["step"]), device=param.device)}
        for name in saved.keys() & {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "ema"}:
            if saved[name].shape != shape:
                raise UserError(
                    f"the saved {name} has shape {tuple(saved[name].shape)}, not {tuple(shape)}; "
                    "load it into an optimiser of the same parameters, in the same order"
                )
            state[name] = as_state(saved[name], param)
        return state


def _read_mask(param: Tensor, mask: Tensor) -> _Mask:
    if not isinstance(param, Tensor) or not isinstance(mask, Tensor):
        raise UserError("masks must map each parameter itself, not its name, to a bool tensor")
    if mask.shape != param.shape:
        raise UserError(f"a mask of shape {tuple(mask.shape)} needs its parameter's, {tuple(param.shape)}")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise UserError("a mask must be bool, or hold only zeros and ones")
    positions = mask.flatten().nonzero().flatten().cpu()
    return _Mask(mask.shape, positions.to(param.device), zlib.crc32(positions.numpy().data))


def _settings(group: Group) -> Settings:
    beta1, beta2 = group["betas"]
    return Settings(
        group["lr"],
        float(beta1),
        float(beta2),
        group["eps"],
        group["weight_decay"],
        bool(group["maximize"]),
        math.inf if group["max_grad_norm"] is None else group["max_grad_norm"],
        group["ema_decay"] or 0.0,
        group["ema_every"],
    )


def _check_group(group: Group) -> None:
    lr, betas, limit, every = group["lr"], group["betas"], group["max_grad_norm"], group["ema_every"]
    single = not isinstance(lr, Tensor) or lr.numel() == 1
    rules = {
        "lr": (single and (getattr(lr, "is_meta", False) or 0 <= lr < math.inf), "one number, 0 or more"),
        "betas": (len(betas) == 2 and all(0 <= beta < 1 for beta in betas), "two numbers in [0, 1)"),
        "eps": (group["eps"] >= 0, "0 or more"),
        "weight_decay": (group["weight_decay"] >= 0, "0 or more"),
        "max_grad_norm": (limit is None or limit > 0, "positive, or None"),
        "ema_decay": (0 <= (group["ema_decay"] or 0) < 1, "in [0, 1), or None"),
        "ema_every": (isinstance(every, int) and every > 0, "a positive integer"),
    }
    for name, (holds, wanted) in rules.items():
        if not holds:
            raise UserError(f"{name} must be {wanted}, not {group[name]!r}")
    if any(param.is_complex() for param in group["params"]):
        raise UserError("MaskedAdam needs real parameters; store complex ones with torch.view_as_real")
