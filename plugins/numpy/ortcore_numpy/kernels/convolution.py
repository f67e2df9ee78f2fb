"""Convolutions, as matrix products of the weights with patches of the image."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_numpy.arrays import widened
from ortcore_numpy.sliding import Ints, slide, spatial_shape
from ortcore_numpy.table import register
from ortcore_numpy.weights import once_if_constant


def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = slide(spatial_shape(x), w.shape[2:], strides, dilations, pads, auto_pad)
    patches = window.patches(window.padded(widened(x)))
    depth = math.prod(w.shape[1:])
    columns = patches.reshape(len(x), group, depth, math.prod(window.output))
    y = widened(w).reshape(group, len(w) // group, depth) @ columns
    y = y.reshape(len(x), len(w), *window.output)
    if b is not None:
        y += widened(b).reshape(-1, *[1] * len(window.output))
    return y.astype(x.dtype, copy=False)


@register("Conv", factory=True)
def bind_conv(*, node: ir.Node, **attributes: Any) -> Callable[..., Array]:
    weights = once_if_constant(widened, node, 1)
    return lambda x, w, b=None: conv(x, weights(w), b, **attributes)
