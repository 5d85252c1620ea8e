"""A masked layer's `.weight`: a dense tensor whose in-place changes reach the packed values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from maskedrl.errors import UserError
from maskedrl.masks import Layout, pack_values, unpack_bits
from maskedrl.ops import expand


class DenseWeight(Tensor):
    """One task's weight, or a view of it. A write, such as nn.init's, sets the entries that the task owns."""

    whole: Tensor
    packed: Tensor
    bits: Tensor
    packing: Layout

    @classmethod
    def of(
        cls, dense: Tensor, values: Tensor, bits: Tensor, layout: Layout, view: Tensor | None = None
    ) -> Tensor:
        weight = (dense if view is None else view).as_subclass(cls)
        weight.whole, weight.packed, weight.bits, weight.packing = dense, values, bits, layout
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        weights = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with DisableTorchFunctionSubclass():
            if not weights or not (_writes(func) or "out" in kwargs):
                result = func(*args, **kwargs)
            else:
                result = _write_through(weights, lambda: func(*args, **kwargs))
            for weight in weights:
                result = tree_map_only(Tensor, weight._keep_view, result)
        return result

    def _keep_view(self, result: Tensor) -> Tensor:
        if isinstance(result, DenseWeight) or not torch._C._is_alias_of(result, self.whole):
            return result
        return self.of(self.whole, self.packed, self.bits, self.packing, result)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise UserError(f"a masked weight keeps its shape {tuple(self.shape)}, got {tuple(value.shape)}")
        self.detach().copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return None if self.packed.grad is None else expand(self.packed.grad, self.bits, self.packing)

    @property
    def requires_grad(self) -> bool:
        with DisableTorchFunctionSubclass():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.packed.requires_grad = mode

    def requires_grad_(self, mode: bool = True) -> Tensor:  # type: ignore[override]
        self.requires_grad = mode
        return self

    def _plain(self) -> Tensor:
        with DisableTorchFunctionSubclass():
            return self.detach().clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:
        return repr(self._plain())


def _writes(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")


def _write_through(weights: list[Any], call: Callable[[], Any]) -> Any:
    before = [weight.whole.detach().clone() for weight in weights]
    result = call()
    with torch.no_grad():
        for weight, old in zip(weights, before, strict=True):
            new, layout = weight.whole, weight.packing
            changed = (new != old) & ~(new.isnan() & old.isnan())
            if not changed.any():
                continue
            owned = unpack_bits(weight.bits, layout)
            if old.masked_fill(owned, 0).any():
                raise UserError(
                    "this weight includes frozen ones (a pretrained base or earlier tasks') and cannot be "
                    "written to; change it before converting"
                )
            values = pack_values(new, owned, layout)
            weight.packed[: len(values)] = values
            new.masked_fill_(~owned, 0)
    return result
