"""PyTorch's layers with the weight split among tasks, and a bias for each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedrl.errors import UserError
from maskedrl.masks import Layout
from maskedrl.nn.adoption import adopt
from maskedrl.nn.host import Slot, TaskModule
from maskedrl.nn.stores import (
    Seed,
    can_split,
    check_num_tasks,
    check_seed,
    deal,
    keep_packed,
    keep_whole,
    live_entries,
)
from maskedrl.ops import ConvSpec, packed_conv1d, packed_linear


class MaskedLayer(TaskModule):
    """Takes the stock layer's arguments, and

    num_tasks: each owns a random 1 / num_tasks of every output's weights, or a whole copy of too few.
    seed: decides the masks. Initial weights come from torch's generator, scaled for the real fan-in.
    batch_last: lets the output lie in memory as [channel][position][batch], the order the kernels work in.
    live_taps: the positions in the flattened kernel that meet anything but padding. Others stay zero.
    """

    _task_attributes = (*TaskModule._task_attributes, "_spec", "batch_last")
    batch_last = False
    # What the packed kernels need; None if the weight is whole, or has frozen weights added to it.
    _spec: ConvSpec | None = None

    def __init__(
        self,
        *args: Any,
        num_tasks: int,
        seed: Seed = 0,
        batch_last: bool = False,
        live_taps: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        check_num_tasks(num_tasks)
        check_seed(seed)
        super().__init__(*args, **kwargs)
        self.batch_last = batch_last
        weight, bias = self.weight, self.bias
        slot, stride = weight_slot(self, weight)
        if live_taps is not None:
            slot.live_taps = tuple(sorted(set(live_taps)))
            if not slot.live_taps or not set(slot.live_taps) <= set(range(math.prod(weight.shape[2:]))):
                raise UserError(f"live_taps must be positions in the kernel, at least one; got {live_taps}")
        adopt(self, num_tasks)
        shares = [1 / num_tasks] * num_tasks
        if can_split(slot, shares[0], stride):
            keep_packed([(self, "weight")], weight, slot, deal(slot, shares, seed), shares)
        else:
            weight.data.masked_fill_(~live_entries(slot).to(weight.device), 0)
            keep_whole([(self, "weight")], weight)
        if bias is not None:
            keep_whole([(self, "bias")], bias)

    @property
    def num_tasks(self) -> int:
        return self._task_count

    def reset_parameters(self) -> None:
        """Draw the active task's weights and bias again."""
        super().reset_parameters()  # type: ignore[misc]
        if (slot := self._task_slots.get("weight")) and slot.layout:
            values = self._task_tensor("weight")
            values.detach().mul_((live_entries(slot).sum().item() / max(1, len(values))) ** 0.5)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("stride", "padding", "dilation", "output_padding", "padding_mode"):
            self._bind_task()

    def _bind_task(self) -> None:
        super()._bind_task()
        slot = self._task_slots.get("weight")
        self._spec = None
        # A weight tied to a layer of another kind may be packed in that layer's order.
        if (
            slot
            and slot.layout
            and slot.layout.transposed == getattr(self, "transposed", False)
            and not (slot.pretrained or slot.read_earlier or slot.unpacked)
        ):
            self._spec = self._describe(slot.layout)

    def _describe(self, layout: Layout) -> ConvSpec:
        return ConvSpec(layout)

    def _tensor(self, name: str) -> Any:
        """The attribute `name`, by a quicker way."""
        return self._task_weight(name) if name in self._task_slots else getattr(self, name)

    def _convolve(self, x: Tensor, spec: ConvSpec) -> Tensor:
        values, bits = self._task_tensor("weight"), self._task_tensor("weight_bits")
        return packed_conv1d(x, values, bits, self._tensor("bias"), spec, self.batch_last)


class MaskedLinear(MaskedLayer, nn.Linear):
    """nn.Linear for `num_tasks` tasks; see `MaskedLayer`."""

    _stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if self._spec is None:
            return F.linear(input, self._tensor("weight"), self._tensor("bias"))
        values, bits = self._task_tensor("weight"), self._task_tensor("weight_bits")
        return packed_linear(input, values, bits, self._tensor("bias"), self._spec, self.batch_last)


class MaskedConv1d(MaskedLayer, nn.Conv1d):
    """nn.Conv1d for `num_tasks` tasks; see `MaskedLayer`."""

    _stock_class = nn.Conv1d

    def _describe(self, layout: Layout) -> ConvSpec:
        padding = self.padding if self.padding_mode == "zeros" else 0
        return ConvSpec.of(layout, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        if self._spec is None:
            return self._conv_forward(input, self._tensor("weight"), self._tensor("bias"))
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return self._convolve(input, self._spec)


class MaskedConvTranspose1d(MaskedLayer, nn.ConvTranspose1d):
    """nn.ConvTranspose1d for `num_tasks` tasks; see `MaskedLayer`."""

    _stock_class = nn.ConvTranspose1d

    def _describe(self, layout: Layout) -> ConvSpec:
        return ConvSpec.of(layout, self.stride, self.padding, self.dilation, self.groups, self.output_padding)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        spec = self._spec
        if spec is None:
            return super().forward(input, output_size)
        if output_size is not None:
            geometry: Any = self.stride, self.padding, self.kernel_size, 1, self.dilation
            spec = replace(spec, output_padding=self._output_padding(input, output_size, *geometry)[0])
        return self._convolve(input, spec)


class MaskedConv2d(MaskedLayer, nn.Conv2d):
    """nn.Conv2d for `num_tasks` tasks; see `MaskedLayer`. It expands the weight and calls PyTorch."""

    _stock_class = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._tensor("weight"), self._tensor("bias"))


MASKED: dict[type[nn.Module], type[MaskedLayer]] = {
    cls._stock_class: cls for cls in (MaskedLinear, MaskedConv1d, MaskedConvTranspose1d, MaskedConv2d)
}


def weight_slot(module: nn.Module, weight: Tensor) -> tuple[Slot, int]:
    """A slot for packing `weight`, and the number of outputs among which each input's taps are spread."""
    if isinstance(module, torch.nn.modules.conv._ConvTransposeNd):
        return Slot(Layout(weight.shape, transposed=True), module.groups), math.prod(module.stride)
    return Slot(Layout(weight.shape, transposed=is_transposed_linear(module))), 1


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D, known by name so as not to import it."""
    return hasattr(module, "nf") and any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
