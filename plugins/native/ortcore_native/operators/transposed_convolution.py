"""ConvTranspose: as a convolution with a column for each phase, or else by adding patches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, Window
from ortcore_native.kernels import transposed_convolution
from ortcore_native.kernels.matmul import TASK_COLUMNS, TASK_ROWS
from ortcore_native.lowering import sizes
from ortcore_native.lowering.epilogues import every_nth_row
from ortcore_native.lowering.formulas import Tiled
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Constant, Shape, Tensor, View, packed_strides
from ortcore_native.operators.convolving import convolved
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.filters import biased, kernel_of, per_group, permuted
from ortcore_native.operators.matmul import stored_as, task_count
from ortcore_native.operators.movement import product
from ortcore_native.operators.sliding import Slide, check_magnitudes

# Each phase of the last axis has an epilogue of its own.
_MAX_PHASES = 16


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
    channels, columns = per_group(p, w.shape[0], group), w.shape[1]
    filters = permuted(p, p.reshape(w, [group, channels, columns, count]), (0, 3, 2, 1))
    filters = p.reshape(filters, [group * count * columns, channels, *[1] * (x.rank - 2)])
    axes = [Slide(size, size, 1, 1, 1, 0, 0) for size in x.shape[2:]]
    products = p.view(convolved(p, x, filters, group, axes)).channels_to_end()
    split = p.view(p.reshape(products, [*products.shape[:-1], group, count, columns]))
    last = split.rank - 1
    return p.packed(split.transposed([*range(last - 2), last - 1, last - 2, last]))


def _by_patches(p: Program, x: Tensor, w: Tensor, group: int, axes: Sequence[Slide]) -> Tensor:
    kernel, outputs = [axis.kernel for axis in axes], [axis.output for axis in axes]
    patches, channels = _patches(p, x, w, group, math.prod(kernel)), group * w.shape[1]
    steps = zip(axes, patches.strides[1:], packed_strides([*kernel, channels]))
    rows = x.shape[0] * product(outputs)
    terms = math.prod(-(-axis.kernel // axis.stride) for axis in axes)
    geometry = [
        [axis.size, step, axis.kernel, tap_step, axis.stride, axis.dilation, axis.before]
        for axis, step, tap_step in steps
    ]

    def launch(epilogue: Call) -> None:
        p.launch(
            transposed_convolution.overlap,
            patches,
            patches.strides[0],
            geometry,
            [x.shape[0], *outputs, channels],
            epilogue,
            tasks=task_count(rows, channels),
            work=rows * channels * (terms + 8),
            scratch=TASK_ROWS * TASK_COLUMNS * patches.dtype.itemsize,
            is_dilated=any(axis.dilation > 1 for axis in axes),
        )

    return p.tiled((x.shape[0], channels, *outputs), patches.dtype, launch, is_image=True)


def _has_phases(filters: Array, axes: Sequence[Slide]) -> bool:
    """Whether each result has as many taps. The padding's zeros would spoil an infinite weight."""
    is_even = all(axis.dilation == 1 and axis.kernel % axis.stride == 0 for axis in axes)
    is_small = axes[-1].stride <= _MAX_PHASES
    return is_even and is_small and filters.size > 0 and bool(np.isfinite(filters).all())


def _phase_filters(filters: Array, axes: Sequence[Slide]) -> Array:
    """[C, M, kernel...] as a convolution's [phases and M, C, taps...]."""
    split = [size for axis in axes for size in (axis.kernel // axis.stride, axis.stride)]
    taps, phases = range(2, 2 + len(split), 2), range(3, 2 + len(split), 2)
    flipped = np.flip(filters.reshape(*filters.shape[:2], *split), tuple(taps))
    return flipped.transpose(*phases, 1, 0, *taps).reshape(-1, len(filters), *split[::2])


def _phase_slide(axis: Slide) -> Slide:
    """The windows whose phases fall within the result."""
    taps, skipped = axis.kernel // axis.stride, axis.before // axis.stride
    covered = sizes.ceil_div(axis.before % axis.stride + axis.output, axis.stride)
    count, before = sizes.maximum(covered, 0), taps - 1 - skipped
    return Slide(axis.size, count, taps, 1, 1, before, count + taps - 1 - axis.size - before)


def _by_phases(p: Program, x: Tensor, filters: Array, axes: Sequence[Slide]) -> Tensor:
    windows, channels = [_phase_slide(axis) for axis in axes], filters.shape[1]
    phases = convolved(p, x, Constant.of(_phase_filters(filters, axes)), 1, windows)
    assert isinstance(phases, Tiled)
    geometry = [
        [window.output, axis.stride, axis.before % axis.stride, axis.output]
        for window, axis in zip(windows, axes)
    ]

    def launch(epilogue: Call) -> None:
        finishes = [every_nth_row(epilogue, n, axes[-1].stride) for n in range(axes[-1].stride)]
        arguments = geometry, channels, finishes
        phases.launch(Call(transposed_convolution.spread, arguments, {"dtype": phases.dtype}))

    shape = x.shape[0], channels, *(axis.output for axis in axes)
    return p.tiled(shape, phases.dtype, launch, is_image=True)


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
    kernel = kernel_of(p, x, w, group, kernel_shape)
    axes = _transposed_slides(p, x.shape[2:], kernel, **geometry)
    if group == 1 and w.constant is not None and _has_phases(w.constant, axes):
        y = _by_phases(p, x, w.constant, axes)
    else:
        y = _by_patches(p, x, w, group, axes)
    return stored_as(p, biased(p, y, b), x.dtype)
