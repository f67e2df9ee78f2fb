"""Resize and Upsample, one axis at a time, in the layout that the input has."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortcore.plugin import ResizedAxis, Unsupported, checked_axes
from ortcore_native.kernels import resizing as kernels
from ortcore_native.kernels.resizing import CROP, TAPS, Method
from ortcore_native.language import BOOL, F32, F64, I64, DType, Value, computed_in, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Placed
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import grouped, per_task
from ortcore_native.lowering.table import ANY, lowers
from ortcore_native.lowering.tensors import Constant, Known, Tensor, View
from ortcore_native.operators.casts import cast
from ortcore_native.operators.sliding import memory_order

# Whole numbers up to here are exact in float32.
_EXACT = 2**24
# A product of a size and a scale with a larger numerator may soon need rounding.
_SMALL_NUMERATOR = 64
_TABLE_WORK = 100


class _Change(NamedTuple):
    new: Dim
    # A float32 in memory, or a ratio of sizes.
    scale: View | tuple[Dim, Dim]
    # Whether the scale is provably 1.
    is_unit: bool
    # For cropping: the start and the end, in memory.
    region: Sequence[View] = ()


def _scaled_size(old: Value, scale: Value, *, least: float) -> Value:
    """Negative if the scale is not valid."""
    new = (old.to(F64) * scale.to(F64)).to(F32).to(I64)
    return where((scale > 0) & (scale >= least), new, -1)


def _new_size(p: Program, old: Dim, scale: Tensor, least: float) -> Dim:
    """The floor of the float32 product, as in other runtimes: 10 times 0.7 is 7."""
    reason = "a scale is out of range"
    if scale.constant is not None:
        factor = float(scale.constant.item())
        if not 0 < factor < _EXACT or factor < least:
            raise ValueError(reason)
        if factor == 1:
            return old
        if isinstance(old, int):
            return int(np.float32(old * factor))
        above, below = factor.as_integer_ratio()
        if above <= _SMALL_NUMERATOR and below <= _EXACT:
            p.require(sizes.less(old * above, _EXACT + 1), "an axis is too long to scale exactly")
            return old * above // below
    (new,) = p.integers(p.map(_scaled_size, Known.of(old, I64), scale, least=least))
    return p.natural(new, reason)


def _by_scales(p: Program, old: Sequence[Dim], scales: Tensor, least: float = 0) -> list[_Change]:
    scales, changes = p.reshape(scales, [len(old)]), []
    for axis, size in enumerate(old):
        stored = p.view(scales).sliced(0, axis, 1)
        scale = stored if scales.constant is None else Constant.of(scales.constant[axis])
        is_unit = scale.constant is not None and scale.constant.item() == 1
        changes.append(_Change(_new_size(p, size, scale, least), stored, is_unit))
    return changes


def _by_sizes(p: Program, old: Sequence[Dim], given: Tensor, policy: str) -> list[_Change]:
    wanted = p.integers(p.reshape(given, [len(old)]))
    new = [p.natural(size, "a size is negative") for size in wanted]
    ratios = [(after, sizes.maximum(before, 1)) for before, after in zip(old, new)]
    if policy == "stretch":
        return [_Change(n, ratio, n == size) for size, n, ratio in zip(old, new, ratios)]
    above, below = ratios[0]
    for a, b in ratios[1:]:
        pair = (a * below, above * b) if policy == "not_larger" else (above * b, a * below)
        is_chosen = sizes.less(*pair)
        above, below = sizes.select(is_chosen, a, above), sizes.select(is_chosen, b, below)
    rounded = [(2 * size * above + below) // (2 * below) for size in old]
    return [_Change(sizes.sealed(n, is_natural=True), (above, below), False) for n in rounded]


def _tables(
    p: Program, x: View, axis: int, change: _Change, method: Method, dtype: DType, when: Dim
) -> tuple[View, View | None, View | None, View]:
    """The outputs of `kernels.tabulate`."""
    old, new = x.shape[axis], change.new
    taps = len(TAPS[method.mode])
    pixels, is_unchanged = p.new((taps, new), I64), p.new((), BOOL)
    weights = p.new((taps, new), computed_in(dtype)) if taps > 1 else None
    is_outside = p.new((new, *[1] * (x.rank - axis - 1)), BOOL) if change.region else None
    p.launch(
        kernels.tabulate,
        [old, new],
        change.scale,
        change.region,
        pixels,
        weights,
        is_outside,
        is_unchanged,
        tasks=when,
        work=_TABLE_WORK * new,
        fault="its region of interest is not finite",
        method=method,
    )
    return pixels, weights, is_outside, is_unchanged


def _pick(
    p: Program,
    x: View,
    axis: int,
    pair: list[_Change],
    method: Method,
    when: Dim,
    y: View,
    step: Dim,
) -> None:
    """The nearest pixels of the packed `x` along `axis` and the next, to `y`, `step` apart."""
    outer, _, inner = grouped(x.shape, axis, axis + 2)
    pixels = [_tables(p, x, axis + n, pair[n], method, x.dtype, when)[0] for n in (0, 1)]
    height, width = new = [change.new for change in pair]
    share, is_narrow = per_task(width * inner), isinstance(inner, int) and inner < 4
    p.launch(
        kernels.pick_pixels,
        x,
        y,
        step,
        x.shape[axis : axis + 2],
        new,
        pixels,
        outer,
        inner,
        share,
        tasks=sizes.ceil_div(outer * height, share) * when,
        work=2 * y.size * x.dtype.itemsize,
        is_planar=inner == step == 1,
        lanes=1 if is_narrow else p.target.vector_bytes // x.dtype.itemsize,
    )


def _along(
    p: Program, x: View, axis: int, change: _Change, method: Method, dtype: DType, when: Dim
) -> tuple[View, View | None]:
    """The packed `x` resized along one axis, and which new pixels a crop leaves outside it."""
    (outer, old, inner), new = grouped(x.shape, axis, axis + 1), change.new
    taps = len(TAPS[method.mode])
    pixels, weights, is_outside, is_unchanged = _tables(p, x, axis, change, method, dtype, when)
    y = p.new((*x.shape[:axis], new, *x.shape[axis + 1 :]), dtype)
    count, share = (outer, per_task(new)) if inner == 1 else (outer * new, per_task(inner))
    lanes = p.target.vector_bytes // computed_in(dtype).itemsize
    is_narrow = isinstance(inner, int) and inner < 4 and (inner > 1 or taps == 1)
    p.launch(
        kernels.resize_last if inner == 1 else kernels.resize_rows,
        x,
        y,
        [outer, old, new, inner],
        pixels,
        weights,
        is_unchanged,
        share,
        tasks=sizes.ceil_div(count, share) * when,
        work=y.size * dtype.itemsize * (taps + 1),
        taps=taps,
        lanes=1 if is_narrow else lanes,
    )
    return y, is_outside


def _filled(x: Value, is_outside: Value, fill: Value) -> Value:
    return where(is_outside, fill, x)


def _resized(
    p: Program, x: Tensor, changes: Mapping[int, _Change], method: Method, fill: float = 0.0
) -> Tensor:
    if method.mode not in TAPS:
        raise ValueError(f"its mode is {method.mode!r}")
    if x.dtype.kind in "iub" and method.mode != "nearest":
        raise Unsupported("it interpolates integers", "type")
    changes = {axis: c for axis, c in changes.items() if c.region or not c.is_unit}
    if not changes:
        return x
    shape = tuple(changes[a].new if a in changes else n for a, n in enumerate(x.shape))
    has_pixels = sizes.less(0, math.prod(shape))
    p.require(sizes.either(sizes.less(0, x.size), 1 - has_pixels), "its input is empty")
    order = memory_order(x)
    y, outsides = p.packed(p.view(x).transposed(order)), []

    def turn(axis: int) -> tuple[int, int]:
        """Shrink first, and move short rows while there are fewest."""
        place = order.index(axis)
        return (0, place) if sizes.at_most(changes[axis].new, x.shape[axis]) else (1, -place)

    passes = sorted(changes, key=turn)
    places = sorted(map(order.index, changes))
    is_plain = method.mode == "nearest" and method.transform != CROP
    if is_plain and places == [places[0], places[0] + 1]:
        pair = [changes[order[place]] for place in places]
        pick = functools.partial(_pick, p, y, places[0], pair, method, has_pixels)
        if order == [0, 2, 3, 1] and places == [1, 2]:
            return Placed(x.dtype, shape, p.node, pick, is_image=True)
        y, passes = p.new([shape[axis] for axis in order], x.dtype), []
        pick(y, math.prod(y.shape[places[1] + 1 :]))
    for axis in passes:
        dtype = x.dtype if axis == passes[-1] or method.mode == "nearest" else computed_in(x.dtype)
        y, is_outside = _along(p, y, order.index(axis), changes[axis], method, dtype, has_pixels)
        outsides += [] if is_outside is None else [is_outside]
    result: Tensor = y
    for is_outside in outsides:
        result = p.map(_filled, result, is_outside, cast(p, Constant.of(fill, F32), x.dtype))
    restored = [order.index(axis) for axis in range(x.rank)]
    return result if order == sorted(order) else p.view(result).transposed(restored)


def _given(operand: Tensor | None) -> Tensor | None:
    """Version 11 has no optional inputs, so models leave one out by making it empty."""
    return None if operand is None or operand.size == 0 else operand


def _cropping(p: Program, changes: list[_Change], roi: Tensor | None) -> list[_Change]:
    count = len(changes)
    roi = Constant.of([0] * count + [1] * count, F32) if roi is None else roi
    bounds = p.view(p.reshape(roi, [2 * count]))
    return [
        change._replace(region=[bounds.sliced(0, at, 1) for at in (axis, count + axis)])
        for axis, change in enumerate(changes)
    ]


@lowers("Resize", since=11, types=ANY)
def resize(
    p: Program,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    wanted: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    ResizedAxis.check_modes(transform, nearest_mode)
    if policy not in ("stretch", "not_larger", "not_smaller"):
        raise ValueError(f"its keep_aspect_ratio_policy is {policy!r}")
    if antialias and mode != "nearest":
        raise Unsupported("it has no antialiasing filters")
    named = checked_axes(axes or None, x.rank)
    old, scales, wanted = [x.shape[axis] for axis in named], _given(scales), _given(wanted)
    if wanted is not None:
        p.same(0 if scales is None else scales.size, 0, "it has both scales and sizes")
        changes = _by_sizes(p, old, wanted, policy)
    elif scales is not None:
        changes = _by_scales(p, old, scales)
    else:
        raise ValueError("it has neither scales nor sizes")
    if transform == CROP:
        if x.dtype.kind in "iub" and not _holds(x.dtype, extrapolation_value):
            raise Unsupported("its extrapolation value is not of its input's type", "type")
        changes = _cropping(p, changes, _given(roi))
    method = Method(mode, transform, nearest_mode, cubic_coeff_a, bool(exclude_outside))
    return _resized(p, x, dict(zip(named, changes)), method, extrapolation_value)


def _holds(dtype: DType, number: float) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array(number).astype(dtype) == number)


def _legacy(p: Program, x: Tensor, scales: Tensor, mode: str, least: float) -> Tensor:
    """The text names no transform. This is the one that runtimes have always used."""
    if mode == "cubic":
        raise ValueError(f"its mode is {mode!r}")
    method = Method("linear" if mode == "bilinear" else mode, "asymmetric", "legacy")
    return _resized(p, x, dict(enumerate(_by_scales(p, x.shape, scales, least))), method)


@lowers("Resize", since=10, until=10, types=ANY)
def resize_10(p: Program, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return _legacy(p, x, scales, mode, least=0)


@lowers("Upsample", since=7, until=10, types=ANY)
def upsample(
    p: Program, x: Tensor, given: Tensor | None = None, *, mode: str, scales: Sequence[float] = ()
) -> Tensor:
    return _legacy(p, x, Constant.of(scales, F32) if given is None else given, mode, least=1)
