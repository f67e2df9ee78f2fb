"""Conv, FusedConv and ConvTranspose. Results are channels-last, and take an epilogue."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import Array, Unsupported, Window
from ortcore_native import functions
from ortcore_native.kernels import convolution, depthwise, packing, taps, winograd
from ortcore_native.kernels.matmul import TASK_COLUMNS, TASK_ROWS, Tile
from ortcore_native.language import BF16, F32, DType, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Tiled
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOATS, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Shape, Tensor, View, packed_strides
from ortcore_native.operators import activations
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.matmul import by_weights, stored_as, task_count
from ortcore_native.operators.movement import product
from ortcore_native.operators.padding import Bordered
from ortcore_native.operators.products import Left, launch_product, multiplier, row_parts, work_of
from ortcore_native.operators.sliding import Slide, check_magnitudes, slides
from ortcore_native.runtime import memory

_MISFIT = "its filters do not fit its input's channels and its groups"
# With fewer channels than this, the taps of a line make one run even where some are padding.
_SHORT_RUN = 16
# Winograd's transforms pay from so many channels on. Its filters are 16/9 as large, up to a limit.
_WINOGRAD_CHANNELS, _WINOGRAD_FILTERS = 16, 9 * 512 * 512


def _kernel_of(
    p: Program, x: Tensor, w: Tensor, group: int, given: Sequence[int] | None
) -> list[int]:
    if x.rank < 3 or w.rank != x.rank or (given and len(given) != x.rank - 2):
        raise ValueError("its input and its filters do not have the same spatial axes")
    if group < 1:
        raise ValueError(f"its group is {group}")
    p.require(sizes.less(group - 1, sizes.maximum(w.shape[0], 1)), _MISFIT)
    for size, wanted in zip(w.shape[2:], given or ()):
        p.same(size, wanted, "its kernel_shape is not that of its filters")
    kernel = [size for size in given or w.shape[2:] if isinstance(size, int)]
    if len(kernel) != x.rank - 2:
        raise Unsupported("the size of its kernel is not known", "shape")
    return kernel


def _per_group(p: Program, total: Dim, group: int) -> Dim:
    each = total // group
    p.same(each * group, total, _MISFIT)
    return each


def _permuted(p: Program, x: Tensor, order: Sequence[int]) -> Tensor:
    if x.constant is not None:
        return Constant.of(x.constant.transpose(order))
    return p.view(x).transposed(order)


def _image(p: Program, x: Tensor, dtype: DType) -> View:
    """`x` as [N, spatial..., C] of `dtype`, dense along C."""
    view = p.view(x).channels_to_end()
    if x.dtype == dtype and 1 in (view.shape[-1], view.strides[-1]):
        return view
    p.copy(view, image := p.new(view.shape, dtype))
    return image


def _axes_of(image: View, axes: Sequence[Slide]) -> list[list[Dim]]:
    """As `convolution.Axis`."""
    return [
        [axis.size, step, axis.output, axis.kernel, axis.stride, axis.dilation, axis.before]
        for axis, step in zip(axes, image.strides[1:])
    ]


def _result_shape(x: Tensor, channels: Dim, axes: Sequence[Slide]) -> Shape:
    return x.shape[0], channels, *(axis.output for axis in axes)


def _matrix(filters: Array) -> Array:
    """[M, C, taps...] as [taps and channels, M]."""
    return np.moveaxis(filters, 1, -1).reshape(len(filters), math.prod(filters.shape[1:])).T


def _panels(filters: Array, group: int, tile: Tile, stored: DType) -> Array:
    parts = [packing.panels(_matrix(part), tile, stored) for part in np.split(filters, group)]
    if group == 1:
        return parts[0]
    return np.concatenate(parts, out=memory.aligned_empty([group * parts[0].size], stored))


def _tile_for(p: Program, dtype: DType, group: int, columns: Dim) -> Tile:
    """Narrow groups get narrow panels, which would otherwise be mostly padding."""
    tile = Tile.of(p.target, dtype)
    while group > 1 and tile.vectors > 1 and sizes.at_most(2 * columns, tile.columns):
        tile = tile._replace(vectors=tile.vectors // 2)
    return tile


def _packed_filters(p: Program, w: Tensor, group: int, tile: Tile, columns: Dim) -> View:
    dtype, inner = computed_in(w.dtype), product(w.shape[1:])
    if (filters := w.constant) is not None:
        stored = packing.narrowest(filters.reshape(len(filters), math.prod(filters.shape[1:])))
        stored = dtype if stored == BF16 and tile.vectors == 1 else stored
        make = functools.partial(_panels, filters, group, tile, stored)
        return p.weights([filters], ("filters", group), stored, make)
    panels = group * sizes.ceil_div(columns, tile.columns)
    source = p.packed(p.view(w).channels_to_end())
    packed = p.new([panels, inner, tile.columns], dtype)
    arguments = source, packed, inner, columns
    p.launch(convolution.pack_filters, *arguments, tasks=panels, work=16 * packed.size, tile=tile)
    return packed


def _windows(p: Program, x: Tensor, channels: Dim, axes: Sequence[Slide]) -> Left:
    """`channels` are one group's."""
    image, last = _image(p, x, computed_in(x.dtype)), axes[-1]
    is_padded = [(axis.before, axis.after) != (0, 0) for axis in axes]
    is_adjacent = last.dilation == 1 and image.strides[-2] == channels == x.shape[1]
    is_joined = is_adjacent and (not is_padded[-1] or sizes.at_most(channels, _SHORT_RUN - 1))
    joined = last.kernel if is_joined else 1
    runs, run = math.prod(axis.kernel for axis in axes) // joined, channels * joined
    zeros = x.shape[1] * joined * any(is_padded)
    copies = TASK_ROWS * runs * run * (joined > 1 and is_padded[-1])
    batch = [x.shape[0], image.strides[0]]
    locate = Call(
        convolution.window_rows, [image, batch, _axes_of(image, axes), joined, run, zeros], {}
    )
    rows = x.shape[0] * product([axis.output for axis in axes])
    scratch = (zeros + copies + p.target.lanes) * image.dtype.itemsize
    return Left(locate, image.dtype, rows, runs, run, channels, scratch)


def _by_windows(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    left, columns = _windows(p, x, w.shape[1], axes), _per_group(p, w.shape[0], group)
    tile = _tile_for(p, left.dtype, group, columns)
    weights = _packed_filters(p, w, group, tile, columns)
    launch = functools.partial(launch_product, p, left, weights, tile, group, columns)
    return p.tiled(_result_shape(x, w.shape[0], axes), left.dtype, launch, is_image=True)


def _suits_winograd(filters: Array, axes: Sequence[Slide]) -> bool:
    """By the layer alone, so that no size of a call changes the bits."""
    is_plain = [(a.kernel, a.stride, a.dilation) for a in axes[-2:]] == [(3, 1, 1)] * 2
    is_sized = filters.shape[1] >= _WINOGRAD_CHANNELS and 0 < filters.size <= _WINOGRAD_FILTERS
    return is_plain and is_sized and computed_in(filters.dtype) == F32


def _by_winograd(p: Program, x: Tensor, filters: Array, axes: Sequence[Slide]) -> Tensor:
    image, tile = _image(p, x, x.dtype), Tile.of(p.target, F32)
    (columns, channels), inner = filters.shape[:2], math.prod(filters.shape[1:-2])
    make = functools.partial(winograd.transformed_filters, filters, tile)
    weights = p.weights([filters], "winograd", F32, make)
    lengths = [a.output for a in axes[:-2]] + [sizes.ceil_div(a.output, 2) for a in axes[-2:]]
    tiles = sizes.sealed(x.shape[0] * product(lengths))
    most = 24 if inner * columns <= 128 * 128 else 54
    all_columns = -(-columns // TASK_COLUMNS) * TASK_COLUMNS
    task_columns = sizes.select(sizes.less(tiles, 8 * most), TASK_COLUMNS, all_columns)
    across = sizes.ceil_div(columns, task_columns)
    parts = row_parts(tiles, most, across)

    def launch(epilogue: Call) -> None:
        p.launch(
            winograd.winograd,
            image,
            [x.shape[0], image.strides[0]],
            _axes_of(image, axes),
            p.view(Constant.of(filters)),
            weights,
            [channels, columns],
            [parts, most, task_columns],
            multiplier(inner, TASK_COLUMNS, F32, F32, tile),
            epilogue,
            tasks=parts * across,
            work=winograd.PRODUCTS * work_of(tiles, inner, columns),
            scratch=winograd.scratch_bytes(most, inner),
            is_ragged=channels % p.target.lanes != 0,
        )

    return p.tiled(_result_shape(x, columns, axes), F32, launch, is_image=True)


def _tile_bytes(dtype: DType) -> int:
    return TASK_ROWS * TASK_COLUMNS * dtype.itemsize


def _pointwise(p: Program, x: Tensor, filters: Array) -> Tensor:
    image = _image(p, x, computed_in(x.dtype))
    result = by_weights(p, image, filters.reshape(filters.shape[:2]), transposed=True)
    assert isinstance(result, Tiled)
    return replace(result, shape=(x.shape[0], len(filters), *x.shape[2:]), is_image=True)


def _tap_axes(axes: Sequence[Slide], steps: Shape, channels: Dim) -> list[list[Dim]]:
    """As `taps.Axis`, for an input with these spatial steps."""
    tap_steps = packed_strides([*(axis.kernel for axis in axes), channels])
    return [
        [axis.size, step, axis.kernel, tap_step, axis.stride, axis.dilation, axis.before]
        for axis, step, tap_step in zip(axes, steps, tap_steps)
    ]


def _over_taps(
    p: Program,
    kernel: Callable[..., None],
    x: View,
    axes: Sequence[Slide],
    channels: Dim,
    *operands: View,
    terms: int,
    **choices: Any,
) -> Tensor:
    """The result of a kernel of `taps`, which sums about so many `terms` for each element."""
    dtype, outputs = computed_in(x.dtype), [axis.output for axis in axes]
    rows = x.shape[0] * product(outputs)

    def launch(epilogue: Call) -> None:
        p.launch(
            kernel,
            x,
            x.strides[0],
            _tap_axes(axes, x.strides[1:], channels),
            *operands,
            [x.shape[0], *outputs, channels],
            epilogue,
            tasks=task_count(rows, channels),
            work=rows * channels * (terms + 8),
            scratch=_tile_bytes(dtype),
            **choices,
        )

    return p.tiled((x.shape[0], channels, *outputs), dtype, launch, is_image=True)


def _depthwise(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    image, repeats = _image(p, x, x.dtype), _per_group(p, w.shape[0], group)
    if repeats != 1:
        image = p.packed(image.restrided([*image.shape, repeats], [*image.strides, 0]))
    filters = p.packed(_permuted(p, w, [*range(1, w.rank), 0]))
    dtype, channels, last = computed_in(x.dtype), w.shape[0], axes[-1]
    is_unrolled = last.dilation == 1 and last.stride <= min(depthwise.MAX_STRIDE, last.kernel - 1)
    is_unrolled = is_unrolled and last.kernel <= depthwise.MAX_TAPS
    taps, stride = (last.kernel, last.stride) if is_unrolled else (1, 1)
    terms, shape = math.prod(axis.kernel for axis in axes), _result_shape(x, channels, axes)
    parts = sizes.ceil_div(last.output, depthwise.TASK_PIXELS)
    chunks = sizes.ceil_div(channels, depthwise.TASK_CHANNELS)

    def launch(epilogue: Call) -> None:
        p.launch(
            depthwise.depthwise,
            image,
            [x.shape[0], image.strides[0]],
            _axes_of(image, axes),
            filters,
            channels,
            epilogue,
            tasks=product([x.shape[0], *shape[2:-1], parts, chunks]),
            work=product(shape) * (terms + 8),
            scratch=depthwise.scratch_bytes(terms // taps, dtype.itemsize),
            taps=taps,
            stride=stride,
            is_ragged=channels % (p.target.vector_bytes // dtype.itemsize) != 0,
        )

    return p.tiled(shape, dtype, launch, is_image=True)


def _convolved(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    """A 16-bit result is left as float32."""
    p.same(x.shape[1], w.shape[1] * group, _MISFIT)
    if group > 1 and w.shape[1] == 1:
        return _depthwise(p, x, w, group, axes)
    is_pointwise = all((a.kernel, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in axes)
    if is_pointwise and group == 1 and w.constant is not None:
        return _pointwise(p, x, w.constant)
    if group == 1 and w.constant is not None and _suits_winograd(w.constant, axes):
        return _by_winograd(p, x, w.constant, axes)
    return _by_windows(p, x, w, group, axes)


def _biased(p: Program, y: Tensor, b: Tensor | None) -> Tensor:
    if b is None:
        return y
    if b.rank != 1:
        raise ValueError("its bias is not a vector")
    p.same(b.shape[0], y.shape[1], "it does not have a bias for each channel")
    bias, spatial = p.view(b), y.rank - 2
    return p.map(
        add, y, bias.restrided([y.shape[1], *[1] * spatial], [*bias.strides, *[0] * spatial])
    )


def _unrounded_conv(
    p: Program,
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    of_one_type(x, w, *filter(None, [b]))
    axes = slides(p, x.shape[2:], _kernel_of(p, x, w, group, kernel_shape), **geometry)
    if isinstance(x, Bordered) and x.stored is None:
        axes = [
            axis._replace(size=size, before=axis.before + before, after=axis.after + after)
            for axis, size, (before, after) in zip(axes, x.source.shape[2:], x.widths)
        ]
        x = x.source
    return _biased(p, _convolved(p, x, w, group, axes), b)


@lowers("Conv", types=FLOATS)
def conv(p: Program, x: Tensor, w: Tensor, b: Tensor | None = None, **given: Any) -> Tensor:
    return stored_as(p, _unrounded_conv(p, x, w, b, **given), x.dtype)


def _activated(p: Program, y: Tensor, name: str, numbers: Sequence[float]) -> Tensor:
    plain = {"Relu": activations.relu, "Sigmoid": functions.sigmoid, "Tanh": functions.tanh}
    match name, numbers:
        case "", []:
            return y
        case _, [] if name in plain:
            return p.map(plain[name], y)
        case "LeakyRelu", [alpha]:
            return p.map(activations.leaky_relu, y, alpha=alpha)
        case "HardSigmoid", [alpha, beta]:
            return p.map(activations.hard_sigmoid, y, alpha=alpha, beta=beta)
        case "Clip", [low, high]:
            return activations.clip_by_attributes(p, y, min=low, max=high)
    raise Unsupported(f"its activation is {name!r} with {len(numbers)} parameters")


@lowers("FusedConv", domain=MICROSOFT, types=FLOATS)
def fused_conv(
    p: Program,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **given: Any,
) -> Tensor:
    y = _unrounded_conv(p, x, w, b, **given)
    if z is not None:
        of_one_type(x, z)
        reason = "its Z does not have the result's shape"
        p.require(int(z.rank == y.rank), reason)
        for size, wanted in zip(z.shape, y.shape):
            p.same(size, wanted, reason)
        summand = p.view(z)
        y = p.map(add, y, summand.restrided(y.shape, summand.strides))
    return stored_as(p, _activated(p, y, activation, activation_params), x.dtype)


def _transposed_slides(
    p: Program, lengths: Shape, kernel: Sequence[int], **geometry: Any
) -> list[Slide]:
    """Each has the input's `size`, and the result's as its `output`."""
    known = [size if isinstance(size, int) else None for size in lengths]
    window = Window.transposed(known, kernel, **geometry)
    check_magnitudes(window)
    extra = geometry.get("output_padding") or ()
    if any(more >= max(steps) for more, *steps in zip(extra, window.strides, window.dilations)):
        raise ValueError(f"output_padding {list(extra)} must be below the strides or dilations")
    found = []
    for axis, (size, (before, after)) in enumerate(zip(lengths, window.pads)):
        stride, dilation = window.strides[axis], window.dilations[axis]
        output = (size - 1) * stride + window.spans[axis] - before - after
        output = p.natural(output, "its pads exceed its result")
        found.append(Slide(size, output, kernel[axis], stride, dilation, before, after))
    return found


def _patches(p: Program, x: Tensor, w: Tensor, group: int, count: int) -> View:
    """What each pixel adds to the result at each of `count` taps: [N, spatial..., taps, M]."""
    channels, columns = _per_group(p, w.shape[0], group), w.shape[1]
    filters = _permuted(p, p.reshape(w, [group, channels, columns, count]), (0, 3, 2, 1))
    filters = p.reshape(filters, [group * count * columns, channels, *[1] * (x.rank - 2)])
    axes = [Slide(size, size, 1, 1, 1, 0, 0) for size in x.shape[2:]]
    products = p.view(_convolved(p, x, filters, group, axes)).channels_to_end()
    split = p.view(p.reshape(products, [*products.shape[:-1], group, count, columns]))
    last = split.rank - 1
    return p.packed(split.transposed([*range(last - 2), last - 1, last - 2, last]))


@lowers("ConvTranspose", types=FLOATS)
def conv_transpose(
    p: Program,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    of_one_type(x, w, *filter(None, [b]))
    kernel = _kernel_of(p, x, w, group, kernel_shape)
    axes = _transposed_slides(p, x.shape[2:], kernel, **geometry)
    y = _over_taps(
        p,
        taps.overlap,
        _patches(p, x, w, group, math.prod(kernel)),
        axes,
        group * w.shape[1],
        terms=math.prod(-(-axis.kernel // axis.stride) for axis in axes),
        is_dilated=any(axis.dilation > 1 for axis in axes),
    )
    return stored_as(p, _biased(p, y, b), x.dtype)
