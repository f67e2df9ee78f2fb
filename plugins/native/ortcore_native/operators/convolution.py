"""Conv, FusedConv and ConvTranspose. Results are channels-last, and take an epilogue."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import Array, Unsupported, Window
from ortcore_native import functions
from ortcore_native.kernels import convolution, packing, taps
from ortcore_native.kernels.matmul import TASK_COLUMNS, TASK_ROWS, Tile
from ortcore_native.language import DType, computed_in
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
from ortcore_native.operators.matmul import by_weights, stored_as, task_count, work_of
from ortcore_native.operators.movement import product
from ortcore_native.operators.padding import Bordered, copy_with_border
from ortcore_native.operators.sliding import Slide, check_magnitudes, slides
from ortcore_native.runtime import memory

_MISFIT = "its filters do not fit its input's channels and its groups"
# A padded image may have so many pixels for each of the input's and the result's, and a few more.
_PADDING_RATIO, _SPARE_PIXELS = 64, 2**20
# The innermost axes of a depthwise kernel are unrolled while they have no more taps than this.
_UNROLLED_TAPS = 9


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


def _padded_image(p: Program, x: Tensor, axes: Sequence[Slide]) -> View:
    """Zeros surround it, and it has the type that it is computed in."""
    dtype = computed_in(x.dtype)
    if all(axis.before == 0 and axis.after == 0 for axis in axes):
        return _image(p, x, dtype)
    lengths = [axis.before + axis.size + axis.after for axis in axes]
    pixels = product(x.shape[2:]) + product([axis.output for axis in axes])
    is_modest = sizes.less(product(lengths), _PADDING_RATIO * pixels + _SPARE_PIXELS)
    p.require(is_modest, "its padded image would be nearly all padding")
    image = p.new([*x.shape[:2], *lengths], dtype, channels_last=True)
    starts = [0, 0, *(axis.before for axis in axes)]
    # A 16-bit result is stored first, by an epilogue, and the copy widens it.
    source = x if x.dtype == dtype else p.view(x)
    copy_with_border(p, source, starts, Constant.of(0, dtype), image)
    return image.channels_to_end()


def _matrix(filters: Array) -> Array:
    """[M, C, taps...] as [taps and channels, M]."""
    return np.moveaxis(filters, 1, -1).reshape(len(filters), math.prod(filters.shape[1:])).T


def _panels(filters: Array, group: int, tile: Tile, stored: DType) -> Array:
    parts = [packing.panels(_matrix(part), tile, stored) for part in np.split(filters, group)]
    if group == 1:
        return parts[0]
    return np.concatenate(parts, out=memory.aligned_empty([group * parts[0].size], stored))


def _packed_filters(p: Program, w: Tensor, group: int, inner: Dim, columns: Dim) -> View:
    dtype = computed_in(w.dtype)
    tile = Tile.of(p.target, dtype)
    if (filters := w.constant) is not None:
        stored = packing.narrowest(filters.reshape(len(filters), math.prod(filters.shape[1:])))
        make = functools.partial(_panels, filters, group, tile, stored)
        return p.weights([filters], ("filters", group), stored, make)
    panels = group * sizes.ceil_div(columns, tile.columns)
    source = p.packed(p.view(w).channels_to_end())
    packed = p.new([panels, inner, tile.columns], dtype)
    arguments = source, packed, inner, columns
    p.launch(convolution.pack_filters, *arguments, tasks=panels, work=16 * packed.size)
    return packed


def _by_windows(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    image = _padded_image(p, x, axes)
    channels, columns = w.shape[1], _per_group(p, w.shape[0], group)
    counts = [x.shape[0], *(axis.output for axis in axes)]
    steps = [image.strides[0], *(a.stride * step for a, step in zip(axes, image.strides[1:]))]
    kernel = [axis.kernel for axis in axes]
    tap_steps = [axis.dilation * step for axis, step in zip(axes, image.strides[1:])]
    rows, inner, run = product(counts), channels * product(kernel), channels
    for axis in reversed(range(len(axes))):
        if kernel[axis] > 1 and tap_steps[axis] != run:
            break
        run, kernel[axis] = run * kernel[axis], 1
    weights = _packed_filters(p, w, group, inner, columns)
    choices: dict[str, Hashable] = {"dtype": image.dtype, "stored": weights.dtype}

    def launch(epilogue: Call) -> None:
        p.launch(
            convolution.convolve,
            image,
            [counts, steps],
            [kernel, tap_steps],
            weights,
            [rows, inner, columns],
            channels,
            Call(convolution.windows_by_panel, [sizes.maximum(run, 1)], choices),
            epilogue,
            tasks=group * task_count(rows, columns),
            work=group * work_of(rows, inner, columns),
            scratch=_tile_bytes(image.dtype) + 8 * (TASK_ROWS + product(kernel)),
        )

    return p.tiled((counts[0], w.shape[0], *counts[1:]), image.dtype, launch, is_image=True)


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
    terms = math.prod(axis.kernel for axis in axes)
    unrolled = tuple(
        axis.kernel if math.prod(later.kernel for later in axes[n:]) <= _UNROLLED_TAPS else 0
        for n, axis in enumerate(axes)
    )
    return _over_taps(
        p, taps.depthwise, image, axes, w.shape[0], filters, terms=terms, unrolled=unrolled
    )


def _convolved(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    """A 16-bit result is left as float32."""
    p.same(x.shape[1], w.shape[1] * group, _MISFIT)
    if group > 1 and w.shape[1] == 1:
        return _depthwise(p, x, w, group, axes)
    is_pointwise = all((a.kernel, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in axes)
    if is_pointwise and group == 1 and w.constant is not None:
        return _pointwise(p, x, w.constant)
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
