"""ConvInteger and QLinearConv. Results are channels-last, and take an epilogue."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels import integer_windows
from ortcore_native.kernels.integer_matmul import panel_columns
from ortcore_native.kernels.integer_tiles import SCRATCH_BYTES
from ortcore_native.language import I16, I32
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Formula, Tiled
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOAT32, FUSED, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators import integer_products as products
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.block_weights import tile_tasks
from ortcore_native.operators.filters import MISFIT, kernel_of, per_group
from ortcore_native.operators.integer_products import Grid, Weights
from ortcore_native.operators.padding import copy_with_border
from ortcore_native.operators.quantization import BYTES, rescaled, zero_point_or_zero
from ortcore_native.operators.sliding import Slide, channels_last, slides

# With fewer channels, a depthwise convolution is an ordinary one whose weights are mostly zero.
_MIN_DEPTHWISE = 8
# A padded image may have so many pixels for each of the input's and the result's, and a few more.
_PADDING_RATIO, _SPARE_PIXELS = 64, 2**20


def _is_in_tiles(x: Tensor) -> bool:
    inputs = x.chain().inputs if isinstance(x, Formula) and x.stored is None else []
    return any(isinstance(y, Tiled) and y.stored is None for y in inputs)


def _padded_image(p: Program, x: Tensor, zero: Tensor, axes: Sequence[Slide]) -> View:
    """Packed, as [N, spatial..., C], with the zero point around it."""
    if all(axis.before == 0 and axis.after == 0 for axis in axes):
        return channels_last(p, x)
    lengths = [axis.before + axis.size + axis.after for axis in axes]
    pixels = math.prod(x.shape[2:]) + math.prod(axis.output for axis in axes)
    is_modest = sizes.less(math.prod(lengths), _PADDING_RATIO * pixels + _SPARE_PIXELS)
    p.require(is_modest, "its padded image would be nearly all padding")
    image = p.new([*x.shape[:2], *lengths], x.dtype, channels_last=True)
    # An epilogue cannot step over the borders.
    source = p.view(x) if _is_in_tiles(x) else x
    copy_with_border(p, source, [0, 0, *(axis.before for axis in axes)], zero, image)
    return image.channels_to_end()


def _grids(image: View, axes: Sequence[Slide]) -> tuple[Grid, Grid]:
    """The windows, and the taps of one."""
    batch_step, *steps, _ = image.strides
    windows = Grid(
        [image.shape[0], *(axis.output for axis in axes)],
        [batch_step, *(axis.stride * step for axis, step in zip(axes, steps))],
    )
    taps = Grid([a.kernel for a in axes], [a.dilation * step for a, step in zip(axes, steps)])
    return windows, taps


def _matrix(filters: Array, zero_point: Array, groups: int, joined: int) -> Array:
    """[taps and channels, M], with each `joined` groups as one whose other weights are zero."""
    moved = np.moveaxis(filters, 1, -1)
    if joined > 1:
        count = len(filters)
        whole = np.empty((*moved.shape[:-1], joined, filters.shape[1]), filters.dtype)
        whole[...] = zero_point.reshape(-1, *[1] * filters.ndim)
        whole[np.arange(count), ..., np.arange(count) // (count // groups) % joined, :] = moved
        moved = whole
    return moved.reshape(len(filters), -1).T


def _as_matrix(p: Program, w: Tensor) -> View:
    rows = p.packed(p.view(w).channels_to_end())
    inner = math.prod(w.shape[1:])
    return rows.restrided((inner, w.shape[0]), (1, inner))


def _weights(p: Program, w: Tensor, zero: Tensor, groups: int, pixels: Dim) -> Weights:
    filters, zero_point = w.constant, zero.constant
    if filters is None or zero_point is None or not filters.size:
        return products.fed_weights(p, _as_matrix(p, w), zero, groups)
    # Narrow groups would leave most of a panel empty.
    most = max(panel_columns(p.target) * groups // len(filters), 1)
    joined = max(count for count in range(1, most + 1) if groups % count == 0)
    arrange = functools.partial(_matrix, filters, zero_point, groups, joined)
    layout = "filters", joined, zero_point.tobytes()
    return products.constant_weights(
        p, [filters], layout, arrange, zero_point, groups // joined, rows=pixels
    )


def _depthwise_weights(p: Program, w: Tensor, zero: Tensor, taps: int) -> tuple[View, Tensor]:
    """As `integer_windows.depthwise` takes them, and each channel's total."""
    if w.constant is not None and zero.constant is not None:
        values = w.constant.reshape(-1, taps).T.astype(I16) - zero.constant
        padded = Constant.of(np.pad(values, ((0, taps % 2), (0, 0))))
        return p.view(padded), Constant.of(values.sum(0, I32))
    whole = p.new((taps + taps % 2, w.shape[0]), I16)
    centred = products.centred(p, _as_matrix(p, w), zero, I16)
    copy_with_border(p, centred, (0, 0), Constant.of(0, I16), whole)
    return whole, products.column_totals(p, whole)


def _depthwise(
    p: Program, image: View, axes: Sequence[Slide], w: View, channels: int
) -> Callable[[Call], None]:
    windows, taps = _grids(image, axes)
    rows = math.prod(windows.counts)
    shape, tasks = tile_tasks(rows, channels)

    def launch(epilogue: Call) -> None:
        p.launch(
            integer_windows.depthwise,
            image,
            windows,
            taps,
            w,
            shape,
            epilogue,
            tasks=tasks,
            work=rows * (w.size + 4 * channels),
            scratch=SCRATCH_BYTES + 8 * w.shape[0],
            lanes=min(2 * p.target.lanes, 1 << channels.bit_length() - 1),
        )

    return launch


def _dense(p: Program, image: View, axes: Sequence[Slide], w: Weights) -> Callable[[Call], None]:
    if w.groups == 1 and all(axis.kernel == axis.stride == 1 for axis in axes):
        return products.by_rows(p, image, w)
    return products.by_windows(p, image, *_grids(image, axes), w)


def _per_filter(p: Program, parameter: Tensor, w: Tensor, added_axes: int = 0) -> Tensor:
    """One number, or a vector with one for each filter, and so many axes of size 1 after it."""
    if parameter.size == 1:
        return p.reshape(parameter, ())
    reason = "it needs one scale, zero point or bias, or one for each filter"
    p.require(int(parameter.rank == 1), reason)
    fits = sizes.either(*(sizes.equal(parameter.size, count) for count in (1, w.shape[0])))
    p.require(fits, reason)
    if parameter.shape != w.shape[:1]:
        parameter = p.view(parameter).broadcast_to(w.shape[:1])
    return p.reshape(parameter, (w.shape[0], *[1] * added_axes))


def _sums(
    p: Program,
    x: Tensor,
    w: Tensor,
    zeros: tuple[Tensor | None, Tensor | None],
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    axes = slides(p, x.shape[2:], kernel_of(p, x, w, group, kernel_shape), **geometry)
    p.same(x.shape[1], w.shape[1] * group, MISFIT)
    per_group(p, w.shape[0], group)
    x_zero = p.reshape(zero_point_or_zero(p, zeros[0], x.dtype), ())
    w_zero = _per_filter(p, zero_point_or_zero(p, zeros[1], w.dtype), w)
    if group >= _MIN_DEPTHWISE and w.shape[:2] == (group, 1):
        taps, totals = _depthwise_weights(p, w, w_zero, math.prod(a.kernel for a in axes))
        launch = _depthwise(p, _padded_image(p, x, x_zero, axes), axes, taps, group)
    else:
        weights = _weights(p, w, w_zero, group, math.prod(axis.output for axis in axes))
        x, x_zero = (products.converted_codes(p, y, weights.left_type(p)) for y in (x, x_zero))
        launch = _dense(p, _padded_image(p, x, x_zero, axes), axes, weights)
        totals = weights.totals
    shape = x.shape[0], w.shape[0], *(axis.output for axis in axes)
    totals, spatial = p.reshape(totals, (w.shape[0], *[1] * len(axes))), len(axes)
    bias = bias and _per_filter(p, bias, w, spatial)
    return products.offset_sums(p, p.tiled(shape, I32, launch, is_image=True), x_zero, totals, bias)


@lowers("ConvInteger", types={0: BYTES, 1: BYTES})
def conv_integer(
    p: Program,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    return _sums(p, x, w, (x_zero, w_zero), **geometry)


@lowers("QuantizedConv", domain=FUSED)
@lowers("QLinearConv", types={0: BYTES, 1: FLOAT32, 3: BYTES, 4: FLOAT32, 6: FLOAT32, 7: BYTES})
def qlinear_conv(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor | None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    """The fused node may have no `y_scale`, for a float32 result, and then an `addend` as bias."""
    if bias is not None and bias.dtype != I32:
        raise ValueError("its bias is not int32")
    sums = _sums(p, x, w, (x_zero, w_zero), bias, **geometry)
    scales = p.reshape(x_scale, ()), _per_filter(p, w_scale, w, x.rank - 2)
    y = rescaled(p, sums, *scales, y_scale, y_zero)
    return y if addend is None else p.map(add, y, _per_filter(p, addend, w, x.rank - 2))
