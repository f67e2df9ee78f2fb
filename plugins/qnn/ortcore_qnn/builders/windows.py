"""Sliding windows. QNN's are channels-last, over two or three axes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ortcore_qnn.binding.network import Shape, Tensor
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import Operand, Unsupported, channels_last


@dataclass(frozen=True)
class Window:
    """A sliding window, with one spatial axis made into two."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    # Before and after each axis.
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, kernel: Sequence[int], given: dict[str, Any]) -> Self:
        count = len(kernel)
        pads = given.get("pads") or (0,) * 2 * count
        if not 1 <= count <= 3 or len(pads) != 2 * count:
            raise Unsupported("QNN slides windows over one to three axes", "shape")
        strides, dilations = (given.get(name) or (1,) * count for name in ("strides", "dilations"))
        pairs = [(0, 0)] * (count == 1) + list(zip(pads[:count], pads[count:]))
        return cls(at_least_two(kernel), at_least_two(strides), at_least_two(dilations), pairs)

    @property
    def is_dense(self) -> bool:
        """Whether the windows skip no element. Several of the library's operators assume so."""
        return max(self.dilations) == 1 and all(map(operator.ge, self.kernel, self.strides))

    def spans(self, counts: Sequence[int]) -> list[int]:
        """How far that many windows reach along each axis."""
        steps = zip(counts, self.kernel, self.strides, self.dilations)
        return [(n - 1) * stride + (size - 1) * gap + 1 for n, size, stride, gap in steps]

    def padding(self, sizes: Shape, counts: Shape, auto_pad: str) -> Sequence[tuple[int, int]]:
        if not auto_pad.startswith("SAME"):
            return self.pads
        totals = [max(span - size, 0) for span, size in zip(self.spans(counts), sizes)]
        return [shared_out(total, auto_pad) for total in totals]


def at_least_two(sizes: Sequence[int], filler: int = 1) -> Shape:
    return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)


def shared_out(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def image(shape: Shape) -> Shape:
    return (*shape[:2], *at_least_two(shape[2:]))


def slide(
    net: Net, kind: str, x: Operand, others: Sequence[Tensor], shape: Shape, **params: Any
) -> Operand:
    x = net.reshape(x, image(x.shape))
    y = net.op(f"{kind}{x.rank - 2}d", [x, *others], image(shape), channels_last(x.rank), **params)
    return net.reshape(y, shape)
