"""Choosing and launching the kernel for a convolution. Its result is channels-last."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels import convolution, depthwise, packing, winograd
from ortcore_native.kernels.matmul import TASK_COLUMNS, TASK_ROWS, Tile
from ortcore_native.language import BF16, F32, DType, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.epilogues import epilogue_rows
from ortcore_native.lowering.formulas import Tiled
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.tensors import Shape, Tensor, View
from ortcore_native.operators.filters import MISFIT, per_group, permuted
from ortcore_native.operators.matmul import by_weights, stored_as
from ortcore_native.operators.movement import product
from ortcore_native.operators.products import (
    Left,
    launch_product,
    multipliers,
    packed_panels,
    row_parts,
    work_of,
)
from ortcore_native.operators.sliding import Slide
from ortcore_native.runtime import memory

# With so few channels, runs are so short that it is quicker to copy each window into one.
_FEW_CHANNELS, _COPIED_LANES = 7, 32
# Winograd's transforms pay from so many channels on. Its filters are 16/9 as large, up to a limit.
_WINOGRAD_CHANNELS, _WINOGRAD_FILTERS = 16, 9 * 512 * 512
# Scratch memory grows with the channels. On a tiny image, reading the filters takes all the time.
_WINOGRAD_DEPTH, _TINY_IMAGE = 2048, 9


def _image(p: Program, x: Tensor, dtype: DType) -> View:
    """`x` as [N, spatial..., C] of `dtype`, dense along C."""
    if x.is_channels_last:  # An epilogue can widen it.
        x = stored_as(p, x, dtype)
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
    source = p.packed(p.view(w).channels_to_end())
    matrices = source.restrided([group, inner, columns], [columns * inner, 1, inner])
    return packed_panels(p, matrices, tile)


def _windows(p: Program, x: Tensor, w: Tensor, axes: Sequence[Slide]) -> Left:
    channels = w.shape[1]
    image, last = _image(p, x, computed_in(x.dtype)), axes[-1]
    is_padded = [(axis.before, axis.after) != (0, 0) for axis in axes]
    is_adjacent = last.dilation == 1 and image.strides[-2] == channels == x.shape[1]
    batch, taps = [x.shape[0], image.strides[0]], math.prod(axis.kernel for axis in axes)
    geometry = [image, batch, _axes_of(image, axes)]
    rows, spare = x.shape[0] * product([axis.output for axis in axes]), p.target.vector_bytes
    is_copied = is_adjacent and (taps > last.kernel or any(is_padded))
    if is_copied and isinstance(channels, int) and 0 < channels <= _FEW_CHANNELS:
        lanes = min(2 ** (last.kernel * channels - 1).bit_length(), _COPIED_LANES)
        pitch = taps * channels + _COPIED_LANES
        locate = Call(convolution.copied_windows, [*geometry, pitch], {"lanes": max(lanes, 4)})
        copies = TASK_ROWS * pitch * image.dtype.itemsize
        return Left(locate, image.dtype, rows, 1, taps * channels, scratch=copies)
    joined = last.kernel if is_adjacent and not is_padded[-1] else 1
    zeros = x.shape[1] * joined * any(is_padded)
    locate = Call(convolution.window_rows, [*geometry, joined, zeros], {})
    scratch = zeros * image.dtype.itemsize + spare
    runs, step = taps // joined, last.stride * image.strides[-2]
    skips = any(is_padded) and w.constant is not None and bool(np.isfinite(w.constant).all())
    return Left(locate, image.dtype, rows, runs, channels * joined, step, channels, scratch, skips)


def _by_windows(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    left, columns = _windows(p, x, w, axes), per_group(p, w.shape[0], group)
    tile = _tile_for(p, left.dtype, group, columns)
    weights = _packed_filters(p, w, group, tile, columns)
    launch = functools.partial(launch_product, p, left, weights, tile, group, columns)
    return p.tiled(_result_shape(x, w.shape[0], axes), left.dtype, launch, is_image=True)


def _suits_winograd(w: Tensor, axes: Sequence[Slide]) -> bool:
    """By the layer alone, so that no size of a call changes the bits."""
    shape = [size for size in w.shape if isinstance(size, int)]
    if len(shape) < w.rank or (w.constant is None and len(axes) != 2):
        return False
    plane = axes[-2:]
    is_plain = [(a.kernel, a.stride, a.dilation in winograd.DILATIONS) for a in plane] == [
        (3, 1, True)
    ] * 2
    is_tiny = sizes.at_most(product([axis.output for axis in plane]), _TINY_IMAGE)
    fits = math.prod(shape[1:-2]) <= _WINOGRAD_DEPTH
    is_sized = shape[1] >= _WINOGRAD_CHANNELS and 0 < math.prod(shape) <= _WINOGRAD_FILTERS
    return is_plain and fits and is_sized and not is_tiny and computed_in(w.dtype) == F32


def _tile_counts(down: Slide, across: Slide) -> list[Dim]:
    """Tiles interleave in bundles of a dilation. Along a line, the last bundle is whole too."""
    bundles, rest = down.output // (2 * down.dilation), down.output % (2 * down.dilation)
    lines = sizes.sealed(
        bundles * down.dilation + sizes.minimum(rest, down.dilation), is_natural=True
    )
    return [lines, sizes.ceil_div(across.output, 2 * across.dilation) * across.dilation]


def _winograd_filters(p: Program, w: Tensor, tile: Tile) -> tuple[View, View]:
    """The filters as [M, C, taps], and transformed."""
    columns, channels, *taps = w.shape
    filters = p.view(p.reshape(p.view(w), [columns, channels, product(taps)]))
    if w.constant is not None:
        make = functools.partial(winograd.transformed_filters, w.constant, tile)
        return filters, p.weights([w.constant], "winograd", F32, make)
    panels = sizes.ceil_div(columns, tile.columns)
    packed = p.new([panels, winograd.PRODUCTS, channels, tile.columns], F32)
    arguments = filters, filters.strides, packed, [channels, columns]
    tasks = panels * sizes.ceil_div(channels, winograd.TASK_CHANNELS)
    p.launch(winograd.transform_filters, *arguments, tasks=tasks, work=8 * packed.size)
    return filters, packed


def _by_winograd(p: Program, x: Tensor, w: Tensor, axes: Sequence[Slide]) -> Tensor:
    image, tile = _image(p, x, x.dtype), Tile.of(p.target, F32)
    (columns, channels), inner = w.shape[:2], product(w.shape[1:-2])
    assert isinstance(columns, int) and isinstance(inner, int)
    filters, weights = _winograd_filters(p, w, tile)
    grid = [x.shape[0], *(axis.output for axis in axes[:-2]), *_tile_counts(*axes[-2:])]
    tiles, unit = sizes.sealed(product(grid)), math.lcm(tile.rows, axes[-1].dilation)
    # Few tiles keep a task within the second cache, and more repay reading larger filters.
    most = 24 if inner * columns <= 128 * 128 else 54 // unit * unit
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
            filters,
            filters.strides,
            weights,
            [channels, columns],
            grid,
            [parts, unit, most, task_columns],
            multipliers(None, TASK_COLUMNS, columns, F32, F32, tile),
            epilogue,
            tasks=parts * across,
            work=winograd.PRODUCTS * work_of(tiles, inner, columns),
            scratch=winograd.scratch_bytes(most, inner),
            is_ragged=channels % p.target.lanes != 0,
        )

    return p.tiled(_result_shape(x, columns, axes), F32, launch, is_image=True)


def _pointwise(p: Program, x: Tensor, filters: Array) -> Tensor:
    image = _image(p, x, computed_in(x.dtype))
    result = by_weights(p, image, filters.reshape(filters.shape[:2]), transposed=True)
    assert isinstance(result, Tiled)
    return replace(result, shape=(x.shape[0], len(filters), *x.shape[2:]), is_image=True)


def _depthwise(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    image, members = _image(p, x, x.dtype), w.shape[1]
    assert isinstance(members, int)
    if (repeats := per_group(p, w.shape[0], group)) != members:
        image = p.packed(image.restrided([*image.shape, repeats], [*image.strides, 0]))
    filters = p.packed(permuted(p, w, [*range(2, w.rank), 1, 0]))
    dtype, channels, last = computed_in(x.dtype), w.shape[0], axes[-1]
    is_unrolled = last.dilation == 1 and last.stride <= min(depthwise.MAX_STRIDE, last.kernel - 1)
    is_unrolled = is_unrolled and last.kernel <= depthwise.MAX_TAPS
    taps, stride = (last.kernel, last.stride) if is_unrolled else (1, 1)
    terms, shape = math.prod(axis.kernel for axis in axes), _result_shape(x, channels, axes)
    parts = sizes.ceil_div(last.output, depthwise.TASK_PIXELS)
    lanes = max(p.target.vector_bytes // dtype.itemsize, members)
    chunks = sizes.ceil_div(channels, depthwise.TASK_CHANNELS)

    def launch(epilogue: Call) -> None:
        written = [(y.address, step * y.dtype.itemsize) for y, step in epilogue_rows(epilogue)]
        p.launch(
            depthwise.depthwise,
            image,
            [x.shape[0], image.strides[0]],
            _axes_of(image, axes),
            filters,
            channels,
            written[0] if written else (0, 0),
            epilogue,
            tasks=product([x.shape[0], *shape[2:-1], parts, chunks]),
            work=product(shape) * (terms * members + 8),
            scratch=depthwise.scratch_bytes(terms // taps, dtype.itemsize),
            taps=taps,
            stride=stride,
            members=members,
            lanes=lanes,
            is_ragged=channels % lanes != 0,
        )

    return p.tiled(shape, dtype, launch, is_image=True)


def convolved(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    """A 16-bit result is left as float32."""
    p.same(x.shape[1], w.shape[1] * group, MISFIT)
    is_square = w.shape[1] in depthwise.MEMBERS and w.shape[0] == group * w.shape[1]
    if group > 1 and (w.shape[1] == 1 or (is_square and axes[-1].kernel <= 3)):
        return _depthwise(p, x, w, group, axes)
    is_pointwise = all((a.kernel, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in axes)
    if is_pointwise and group == 1 and w.constant is not None:
        return _pointwise(p, x, w.constant)
    if group == 1 and _suits_winograd(w, axes):
        return _by_winograd(p, x, w, axes)
    return _by_windows(p, x, w, group, axes)
