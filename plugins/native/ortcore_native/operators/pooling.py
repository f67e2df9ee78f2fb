"""MaxPool, AveragePool, the Lp pools, and LRN, which pools over channels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_native import functions
from ortcore_native.kernels import pooling as kernels
from ortcore_native.language import F64, I64, Value, computed_in, sqrt
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Placed
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import per_task
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.casts import cast
from ortcore_native.operators.reductions import reduced
from ortcore_native.operators.sliding import Slide, channels_last, slides

# A window with more taps is summed in float64. Changing this changes results.
_LONG_WINDOW = 256
_MAX_AXES = 3


def _axes(p: Program, x: Tensor, kernel_shape: Sequence[int], **geometry: Any) -> list[Slide]:
    if x.rank > 2 + _MAX_AXES:
        raise Unsupported(f"it has more than {_MAX_AXES} spatial axes", "shape")
    return slides(p, x.shape[2:], kernel_shape, **geometry)


def channel_lanes(p: Program, image: View) -> int:
    """The width of a vector along the last axis. A few channels are quicker one by one."""
    channels, lanes = image.shape[-1], p.target.vector_bytes // computed_in(image.dtype).itemsize
    if not isinstance(channels, int):
        return lanes
    if image.dtype.itemsize == 1:  # Most CPUs cannot load part of a vector of bytes.
        lanes = min(lanes, max(channels & -channels, 8))
    return 1 if channels < 4 else lanes


def _over_windows(
    p: Program,
    kernel: Callable[..., None],
    image: View,
    axes: Sequence[Slide],
    y: View,
    step: Dim,
    **choices: Any,
) -> None:
    """The image is packed, with its channels last. The result's pixels are `step` apart."""
    batch, *_, channels = image.shape
    taps = math.prod(sizes.minimum(axis.kernel, axis.size) for axis in axes)
    # An item is a strip of one row of windows.
    columns = axes[-1].output
    width = sizes.minimum(per_task(taps * channels), columns)
    strips = sizes.ceil_div(columns, sizes.maximum(width, 1))
    count, share = (
        batch * math.prod(axis.output for axis in axes[:-1]) * strips,
        per_task(width * taps * channels),
    )
    p.launch(
        kernel,
        image,
        y,
        step,
        channels,
        axes,
        [count, share, strips, width],
        tasks=sizes.ceil_div(count, share) * sizes.less(0, channels),
        work=y.size * (2 * taps + 4),
        is_dilated=any(axis.dilation > 1 for axis in axes),
        lanes=channel_lanes(p, image),
        **choices,
    )


def _pooled(p: Program, x: Tensor, axes: Sequence[Slide], kind: str) -> Tensor:
    is_long = kind != "max" and math.prod(axis.kernel for axis in axes) > _LONG_WINDOW
    image, wide = channels_last(p, x), F64 if is_long else computed_in(x.dtype)
    launch = functools.partial(
        _over_windows, p, kernels.pool, image, axes, kind=kind, total_type=wide
    )
    shape = *x.shape[:2], *(axis.output for axis in axes)
    return Placed(x.dtype, shape, p.node, launch, is_image=True)


@lowers("MaxPool", types=FLOATS | {ir.DataType.INT8, ir.DataType.UINT8})
def max_pool(
    p: Program, x: Tensor, *, storage_order: int = 0, n_outputs: int = 1, **geometry: Any
) -> tuple[Tensor, ...]:
    axes, image = _axes(p, x, **geometry), channels_last(p, x)
    y = _pooled(p, image.channels_from_end(), axes, "max")
    if n_outputs == 1:
        return (y,)
    if storage_order not in (0, 1):
        raise ValueError(f"its storage_order is {storage_order}")
    positions = p.new(y.shape, I64, channels_last=True)
    arguments = image, axes, positions, x.shape[1]
    _over_windows(p, kernels.max_positions, *arguments, is_column_major=bool(storage_order))
    return y, positions


@lowers("AveragePool", since=7, types=FLOATS)
def average_pool(p: Program, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    axes, kind = _axes(p, x, **geometry), "padded mean" if count_include_pad else "mean"
    return _pooled(p, x, axes, kind)


def _power(x: Value, *, order: int) -> Value:
    if order > 2:
        return functions.power(abs(x), x.to(F64).like(order))
    return x * x if order == 2 else abs(x)


def _root(x: Value, *, order: int) -> Value:
    if order > 2:
        return functions.power(x, x.to(F64).like(1 / order))
    return sqrt(x) if order == 2 else x


def _norm(p: Program, x: Tensor, order: int, summed: Callable[[Tensor], Tensor]) -> Tensor:
    if order < 1:
        raise ValueError(f"its p is {order}")
    powers = p.map(_power, x, dtype=computed_in(x.dtype), order=order)
    return cast(p, p.map(_root, summed(powers), order=order), x.dtype)


@lowers("LpPool", since=2, types=FLOATS)
def lp_pool(program: Program, x: Tensor, *, p: int = 2, **geometry: Any) -> Tensor:
    axes = _axes(program, x, **geometry)
    return _norm(program, x, p, lambda powers: _pooled(program, powers, axes, "sum"))


@lowers("GlobalLpPool", since=2, types=FLOATS)
def global_lp_pool(program: Program, x: Tensor, *, p: int = 2) -> Tensor:
    if x.rank < 2:
        raise ValueError("its input has no channels")
    return _norm(program, x, p, lambda powers: reduced(program, powers, range(2, x.rank)))


def _damped(x: Value, squares: Value, factor: Value, bias: Value, *, beta: float) -> Value:
    base = bias + factor * squares
    if beta == 0.75:
        return x / (sqrt(base) * sqrt(sqrt(base)))
    return x / functions.power(base, base.like(beta))


@lowers("LRN", types=FLOATS)
def local_response_normalization(
    p: Program, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if x.rank < 2 or size < 1:
        raise ValueError("its input has no channels, or its size is not positive")
    image, dtype = channels_last(p, x), computed_in(x.dtype)
    pixels, channels = math.prod(image.shape[:-1]), x.shape[1]
    reach = [sizes.minimum(side, channels) for side in ((size - 1) // 2, size // 2)]
    squares, share = p.new(image.shape, dtype), per_task(channels)
    p.launch(
        kernels.neighbouring_squares,
        image,
        squares,
        [pixels, channels],
        reach,
        share,
        tasks=sizes.ceil_div(pixels, share),
        work=x.size * (8 + sum(reach)),
        scratch=(channels + sum(reach)) * dtype.itemsize,
    )
    numbers = (Constant.of(number, dtype) for number in (alpha / size, bias))
    return p.map(
        _damped, image.channels_from_end(), squares.channels_from_end(), *numbers, beta=beta
    )
