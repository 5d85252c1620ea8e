"""The geometry of a one-dimensional convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from maskedrl.errors import UserError
from maskedrl.masks import Layout

Size = int | Sequence[int]


@dataclass(frozen=True)
class ConvSpec:
    """A transposed layout means ConvTranspose1d; `padding` is (left, right)."""

    layout: Layout
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    groups: int = 1
    output_padding: int = 0

    @classmethod
    def of(
        cls,
        layout: Layout,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        output_padding: Size = 0,
    ) -> "ConvSpec":
        """From arguments in any form that nn.Conv1d takes."""
        stride, dilation = _single("stride", stride, 1), _single("dilation", dilation, 1)
        if not isinstance(padding, str):
            total = 2 * _single("padding", padding, 0)
        elif padding == "valid" or (padding == "same" and stride == 1):
            total = dilation * (layout.taps - 1) if padding == "same" else 0
        else:
            raise UserError(f"padding must be a number, 'valid', or 'same' at stride 1; got {padding!r}")
        sides = total // 2, total - total // 2
        return cls(layout, stride, sides, dilation, groups, _single("output_padding", output_padding, 0))

    def output_length(self, length: int) -> int:
        reach = self.dilation * (self.layout.taps - 1) + 1 - self.padding[0] - self.padding[1]
        if self.layout.transposed:
            return (length - 1) * self.stride + reach + self.output_padding
        return (length - reach) // self.stride + 1


def _single(name: str, size: Size, least: int) -> int:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    if len(sizes) != 1 or sizes[0] < least or sizes[0] % 1:
        raise UserError(f"{name} must be one integer of at least {least}, got {size}")
    return int(sizes[0])
