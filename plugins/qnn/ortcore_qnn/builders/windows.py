"""Sliding windows. QNN's are channels-last, over two or three axes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ortcore.plugin import Unsupported
from ortcore.plugin import Window as Declared
from ortcore_qnn.binding.spec import Shape, Tensor
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import Operand, channels_last


@dataclass(frozen=True)
class Window:
    """A sliding window, with one spatial axis made into two."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    # Before and after each axis.
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, x: Operand, kernel: Sequence[int], given: dict[str, Any]) -> Self:
        options = {name: given.get(name) for name in ("pads", "strides", "dilations")}
        if tuple(given.get("kernel_shape") or kernel) != tuple(kernel):
            raise Unsupported("kernel_shape is not that of its weights", "shape")
        lengths, auto_pad = x.shape[2:], given["auto_pad"]
        try:
            found = Declared.of(lengths, kernel, auto_pad, **options)
        except ValueError as error:  # Its way to report bad attributes.
            raise Unsupported(str(error)) from None
        pads = zip(at_least_two(found.before, 0), at_least_two(found.after, 0))
        steps = at_least_two(found.strides), at_least_two(found.dilations)
        return cls(at_least_two(found.kernel), *steps, list(pads))

    @property
    def is_dense(self) -> bool:
        """Whether the windows skip no element. Several of the library's operators assume so."""
        return max(self.dilations) == 1 and all(map(operator.ge, self.kernel, self.strides))

    def spans(self, counts: Sequence[int]) -> list[int]:
        """How far that many windows reach along each axis."""
        steps = zip(counts, self.kernel, self.strides, self.dilations)
        return [(n - 1) * stride + (size - 1) * gap + 1 for n, size, stride, gap in steps]


def at_least_two(sizes: Sequence[int], filler: int = 1) -> Shape:
    return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)


def image(shape: Shape) -> Shape:
    return (*shape[:2], *at_least_two(shape[2:]))


def slide(
    net: Net, kind: str, x: Operand, others: Sequence[Tensor], shape: Shape, **params: Any
) -> Operand:
    x = net.reshape(x, image(x.shape))
    y = net.op(f"{kind}{x.rank - 2}d", [x, *others], image(shape), channels_last(x.rank), **params)
    return net.reshape(y, shape)
