"""A masked layer's `.weight`: a dense tensor whose in-place changes reach the packed values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from maskedrl.errors import UserError
from maskedrl.masks import Layout, pack_values, unpack_bits
from maskedrl.ops import expand


@dataclass(eq=False)
class Source:
    """A dense weight and what it was expanded from."""

    dense: Tensor
    values: Tensor
    bits: Tensor
    layout: Layout

    def write_back(self, old: Tensor) -> None:
        new = self.dense.detach()
        if not ((new != old) & ~(new.isnan() & old.isnan())).any():
            return
        owned = unpack_bits(self.bits, self.layout)
        if old.masked_fill(owned, 0).any():
            raise UserError(
                "this weight includes frozen ones (a pretrained base or earlier tasks') and cannot be "
                "written to; change it before converting, or keep the layer whole with per_task="
            )
        values = pack_values(new, owned, self.layout)
        self.values.detach()[: len(values)] = values
        new.masked_fill_(~owned, 0)


class WeightView(Tensor):
    """A view of one task's weight. A write, such as nn.init's, sets the entries that the task owns."""

    source: Source

    @classmethod
    def of(cls, view: Tensor, source: Source) -> Self:
        wrapped = view.as_subclass(cls)
        wrapped.source = source
        return wrapped

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        sources = [leaf.source for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, WeightView)]
        written = sources if _is_in_place(func) or "out" in kwargs else []
        with DisableTorchFunctionSubclass():
            before = [source.dense.detach().clone() for source in written]
            result = func(*args, **kwargs)
            for source, old in zip(written, before, strict=True):
                source.write_back(old)
            for source in sources if isinstance(result, Tensor) or type(result) is tuple else ():
                result = tree_map_only(Tensor, partial(_wrap_if_view, source), result)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise UserError(f"a masked weight keeps its shape {tuple(self.shape)}, got {tuple(value.shape)}")
        self.detach().copy_(value.detach())

    def _plain(self) -> Tensor:
        return self.detach().clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


class DenseWeight(WeightView):
    """The weight itself, which also stands in for the parameter's `grad` and `requires_grad`."""

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        source = self.source
        return None if source.values.grad is None else expand(source.values.grad, source.bits, source.layout)

    @property
    def requires_grad(self) -> bool:
        return self.source.values.requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.source.values.requires_grad = mode

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")


def _wrap_if_view(source: Source, result: Tensor) -> Tensor:
    is_view = not isinstance(result, WeightView) and torch._C._is_alias_of(result, source.dense)  # type: ignore[attr-defined]
    return WeightView.of(result, source) if is_view else result
