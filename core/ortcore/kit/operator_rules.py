"""The rules of single operators that depend on no device. Most read only operands' shapes."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.nodes import numpy_dtype
from ortcore.kit.operands import as_scalar, check_positive, check_shape
from ortcore.kit.shapes import checked_axes, checked_axis
from ortcore.kit.views import Ints
from ortcore.kit.windows import Window

AnyWindow = TypeVar("AnyWindow", bound=Window)


def spatial_shape(x: Any) -> Ints:
    if x.ndim < 3:
        raise ValueError(f"the input must have shape [N, C, D1, ...], not {list(x.shape)}")
    return x.shape[2:]


def conv_kernel(
    x: Any, w: Any, group: int, kernel_shape: Ints | None = None, *, transposed: bool = False
) -> Ints:
    """The kernel's shape, once the weights of a Conv or ConvTranspose are found to fit `x`."""
    spatial_shape(x)
    check_positive(group=group)
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, but W has shape {list(w.shape)}")
    fits = w.ndim == x.ndim and x.shape[1] == (w.shape[0] if transposed else w.shape[1] * group)
    if not fits or w.shape[0] % group:
        raise ValueError(
            f"W of shape {list(w.shape)} does not fit X of {list(x.shape)} with {group=}"
        )
    return w.shape[2:]


def transposed_window(
    kind: type[AnyWindow], points: Ints, kernel: Ints, **geometry: Any
) -> AnyWindow:
    """As `Window.transposed`, for a kernel: it also checks `output_padding`."""
    window, extra = (
        kind.transposed(points, kernel, **geometry),
        geometry.get("output_padding") or (),
    )
    if any(more >= max(steps) for more, *steps in zip(extra, window.strides, window.dilations)):
        raise ValueError(f"output_padding {list(extra)} must be below the strides or dilations")
    return window


def centring_widths(
    shape: Ints, sizes: Sequence[int], axes: Sequence[int] | None
) -> list[tuple[int, int]]:
    """What CenterCropPad adds before and after each axis."""
    chosen = checked_axes(axes, len(shape))
    if len(sizes) != len(chosen):
        raise ValueError(f"shape has {len(sizes)} sizes for {len(chosen)} axes")
    widths = [(0, 0)] * len(shape)
    for axis, size in zip(chosen, sizes):
        change = size - shape[axis]
        before = change // 2 if change > 0 else -(-change // 2)
        widths[axis] = (before, change - before)
    return widths


def fused_matmul_order(rank: int, trans: int, trans_batch: int) -> list[int]:
    """How FusedMatMul transposes an operand. A vector has no transpose."""
    order = list(range(rank))
    if trans_batch:
        if rank < 3:
            raise ValueError("transBatchA and transBatchB need operands of rank 3 or more")
        order.insert(-1, order.pop(0))
    return order[:-2] + order[-2:][::-1] if trans else order


def check_heads(q: Any, k: Any, v: Any) -> None:
    check_shape("Q", q, "batch", "heads", "length", "size")
    check_shape("K", k, q.shape[0], "heads", "length", q.shape[3])
    check_shape("V", v, *k.shape[:3], "size")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly")


def range_terms(start: Array, limit: Array, delta: Array) -> tuple[float, float, int]:
    """Range's first element, its step and its length."""
    first, end = as_scalar(start, "start").item(), as_scalar(limit, "limit").item()
    step = as_scalar(delta, "delta").item()
    if step == 0:
        raise ValueError("delta cannot be 0")
    is_exact = start.dtype.kind == "i"
    count = -((first - end) // step) if is_exact else math.ceil((end - first) / step)
    return first, step, max(count, 0)


def parameter_axis(parameter: Ints, shape: Ints, axis: int, block_size: int) -> int | None:
    """The axis along which a scale or zero point of shape `parameter` varies, if there is one."""
    if block_size < 0:
        raise ValueError(f"block_size cannot be negative, and is {block_size}")
    if parameter in ((), (1,)):
        return None
    axis = checked_axis(axis, len(shape))
    expected: Ints = (shape[axis],)
    if block_size:
        expected = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    if parameter != expected:
        raise ValueError(f"the scale and zero point must have shape {expected}, not {parameter}")
    return axis


def check_pair(scale: Any, zero_point: Any) -> None:
    if scale.shape != zero_point.shape and not scale.size == zero_point.size == 1:
        raise ValueError(f"the scale has shape {scale.shape} and the zero point {zero_point.shape}")


def quantized_type(zero_point: Any, output_dtype: int) -> np.dtype[Any]:
    if output_dtype not in set(ir.DataType):
        raise ValueError(f"{output_dtype} is not an element type")
    if zero_point is None:
        return numpy_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    if output_dtype and numpy_dtype(output_dtype) != zero_point.dtype:
        raise ValueError(f"output_dtype is not the zero point's type, {zero_point.dtype}")
    return zero_point.dtype
