"""Pad and CenterCropPad."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortcore.plugin import checked_axes
from ortcore_native.kernels import borders
from ortcore_native.language.types import bits_type
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import grouped, per_task
from ortcore_native.lowering.table import ANY, lowers
from ortcore_native.lowering.tensors import Constant, Lazy, Tensor, View
from ortcore_native.operators.axes import axis_flags, is_axis
from ortcore_native.operators.sliding import memory_order

Widths = Sequence[tuple[Dim, Dim]]


@dataclass(eq=False)
class Bordered(Lazy):
    """An image with zeros around its spatial axes. A convolution takes them for its own padding."""

    source: View
    # For each spatial axis. None is negative.
    widths: Widths

    def write(self, p: Program, target: View) -> None:
        starts = [0, 0, *(before for before, _ in self.widths)]
        copy_with_border(p, self.source, starts, Constant.of(0, self.dtype), target)


def _is_zero_border(widths: Widths, fill: Tensor) -> bool:
    is_zero = fill.constant is not None and not any(fill.constant.tobytes())
    is_spatial = len(widths) > 2 and all(pair == (0, 0) for pair in widths[:2])
    is_fixed = all(isinstance(width, int) and width >= 0 for pair in widths for width in pair)
    return is_zero and is_spatial and is_fixed


def _cropped(p: Program, x: Tensor, widths: Widths) -> tuple[View, list[Dim], list[Dim]]:
    """What negative widths leave of `x`, its start in the result, and the result's shape."""
    view, starts, shape = p.view(x), [], []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths)):
        total = p.natural(size + before + after, "its pads remove more than the input holds")
        skipped = sizes.minimum(sizes.maximum(-before, 0), size)
        start = sizes.minimum(sizes.maximum(before, 0), total)
        kept = sizes.minimum(size - skipped, total - start)
        view = view.sliced(axis, skipped, sizes.sealed(kept, is_natural=True))
        starts.append(start)
        shape.append(total)
    return view, starts, shape


def _with_border(p: Program, x: Tensor, widths: Widths, fill: Tensor) -> Tensor:
    if _is_zero_border(widths, fill):
        source, padded = p.view(x), tuple(size + sum(pair) for size, pair in zip(x.shape, widths))
        is_image = source.is_channels_last
        return Bordered(x.dtype, padded, p.node, source, widths[2:], is_image=is_image)
    kept, starts, shape = _cropped(p, x, widths)
    result = p.new(shape, x.dtype, channels_last=x.is_channels_last)
    copy_with_border(p, kept, starts, fill, result)
    return result


def copy_with_border(
    p: Program, kept: Tensor, starts: Sequence[Dim], fill: Tensor, target: View
) -> None:
    """Write `kept` to `target` from `starts`, where it must fit, and `fill` around it."""
    inside, value = target, p.view(fill)
    for axis, (start, count) in enumerate(zip(starts, kept.shape)):
        rest = sizes.sealed(target.shape[axis] - start - count, is_natural=True)
        for first, width in ((0, start), (start + count, rest)):
            if width != 0:
                p.copy(value, inside.sliced(axis, first, width))
        inside = inside.sliced(axis, start, count)
    p.copy(kept, inside)


def _extended(p: Program, x: Tensor, widths: Widths, mode: str) -> Tensor:
    kept, starts, shape = _cropped(p, x, widths)
    inside = result = p.new(shape, x.dtype, channels_last=x.is_channels_last)
    has_elements = sizes.less(0, result.size)
    p.require(sizes.either(sizes.less(0, kept.size), 1 - has_elements), "it extends an empty axis")
    for axis, (start, count) in enumerate(zip(starts, kept.shape)):
        inside = inside.sliced(axis, start, count)
    p.copy(kept, inside)
    order = memory_order(x)
    bits = replace(result.transposed(order), dtype=bits_type(x.dtype))
    # From the innermost axis out, so that each fills its corners from finished rows.
    for place, axis in reversed(list(enumerate(order))):
        if (border := shape[axis] - kept.shape[axis]) == 0:
            continue
        outer, total, inner = grouped(bits.shape, place, place + 1)
        share, is_narrow = per_task(total * inner), isinstance(inner, int) and inner < 4
        p.launch(
            borders.extend,
            bits,
            [outer, total, inner],
            [starts[axis], kept.shape[axis]],
            share,
            tasks=sizes.ceil_div(outer, share) * has_elements * sizes.less(0, border),
            work=outer * border * (2 * inner * x.dtype.itemsize + 8),
            mode=mode,
            lanes=1 if is_narrow else p.target.vector_bytes // x.dtype.itemsize,
        )
    return result


def _widths(p: Program, pads: Sequence[Dim], axes: Sequence[Dim], rank: int) -> Widths:
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads has {len(pads)} values for {len(axes)} axes")
    axis_flags(p, axes, rank)

    def on(axis: int, side: Sequence[Dim]) -> Dim:
        return sum(is_axis(named, axis, rank) * width for named, width in zip(axes, side))

    return [(on(axis, pads), on(axis, pads[len(axes) :])) for axis in range(rank)]


@lowers("Pad", since=2, types=ANY)
def pad(
    p: Program,
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    pads: Sequence[Dim] = (),
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    named = range(x.rank) if axes is None else p.integers(axes)
    widths = _widths(p, pads if given is None else p.integers(given), named, x.rank)
    if mode in ("edge", "reflect", "wrap"):
        return _extended(p, x, widths, mode)
    if mode != "constant":
        raise ValueError(f"its mode is {mode!r}")
    if fill is None or fill.size == 0:
        fill = Constant.of(np.array(value).astype(x.dtype))
    if fill.dtype != x.dtype:
        raise ValueError("its constant value and its data differ in type")
    return _with_border(p, x, widths, p.reshape(fill, ()))


@lowers("CenterCropPad", types=ANY)
def center_crop_pad(
    p: Program, x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None
) -> Tensor:
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(checked_axes(axes, x.rank), p.integers(shape), strict=True):
        change = size - x.shape[axis]
        # Half of it, rounded toward zero.
        before = (change + sizes.less(change, 0)) // 2
        widths[axis] = before, change - before
    return _with_border(p, x, widths, Constant.of(0, x.dtype))
