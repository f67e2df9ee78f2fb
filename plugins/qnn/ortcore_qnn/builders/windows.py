"""Sliding windows. QNN's are channels-last, over two or three axes."""

import operator
from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Unsupported, Window
from ortcore_qnn.binding.spec import Shape, Tensor
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import Operand, channels_last


def window_over(x: Operand, kernel: Sequence[int], given: dict[str, Any]) -> Window:
    """The window that the attributes describe, with one spatial axis made into two."""
    if tuple(given.get("kernel_shape") or kernel) != tuple(kernel):
        raise Unsupported("kernel_shape is not that of its weights", "shape")
    geometry = {name: given.get(name) for name in ("pads", "strides", "dilations")}
    return Window.of(x.shape[2:], kernel, given["auto_pad"], **geometry).with_rank(2)


def is_dense(window: Window) -> bool:
    """Whether the windows skip no element. Several of the library's operators assume so."""
    return max(window.dilations) == 1 and all(map(operator.ge, window.kernel, window.strides))


def image(shape: Shape) -> Shape:
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape)


def slide(
    net: Net, kind: str, x: Operand, others: Sequence[Tensor], shape: Shape, **params: Any
) -> Operand:
    x = net.reshape(x, image(x.shape))
    y = net.op(f"{kind}{x.rank - 2}d", [x, *others], image(shape), channels_last(x.rank), **params)
    return net.reshape(y, shape)
