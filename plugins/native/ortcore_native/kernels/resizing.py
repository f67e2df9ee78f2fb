"""Resizing along one axis, by a table of the pixels that each new one reads and their weights.

Positions are float64, computed step for step as `ortcore.plugin.ResizedAxis` does, so that ties
fall the same way.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ortcore_native.kernels.folds import items
from ortcore_native.language import (
    F32,
    F64,
    I64,
    Builder,
    Pointer,
    Span,
    Value,
    ceil,
    floor,
    maximum,
    minimum,
    where,
)

CROP = "tf_crop_and_resize"
# The pixels that each mode reads, counted from the one at or before the position.
TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class Method(NamedTuple):
    mode: str
    transform: str
    # A nearest_mode, or "legacy": up when shrinking, and otherwise down.
    rounding: str
    cubic_a: float = -0.75
    exclude_outside: bool = False


class _Axis:
    """Its numbers are float64. The scale is a float32 in memory, or a ratio of two sizes."""

    def __init__(self, old: Value, new: Value, scale: Pointer | list[Value]) -> None:
        self.old, self.new = old.to(F64), new.to(F64)
        self._is_ratio = not isinstance(scale, Pointer)
        ratio = [scale[0], old.like(1)] if isinstance(scale, Pointer) else scale
        self.above, self.below = (number.to(F64) for number in ratio)

    def _unscaled(self, x: Value) -> Value:
        exact = x * self.below / self.above
        if self._is_ratio:
            return exact
        rounded = exact.to(F32).to(F64)
        return where(floor(2 * rounded) == 2 * rounded, rounded, exact)

    def position(self, x: Value, transform: str, region: list[Value]) -> Value:
        last, is_several = self.old - 1, self.new > 1
        if transform == CROP:
            start, end = region
            spread = start * last + x * (end - start) * last / (self.new - 1)
            return where(is_several, spread, (start + end) / 2 * last)
        if transform == "align_corners":
            return where(is_several, x * last / (self.new - 1), x)
        if transform == "asymmetric":
            return self._unscaled(x)
        centre = self._unscaled(x + 0.5)
        if transform == "half_pixel_symmetric":
            width = self.old * self.above / self.below
            return centre - 0.5 + self.old / 2 * (1 - self.new / width)
        if transform == "pytorch_half_pixel":
            return where(is_several, centre - 0.5, x)
        return centre - 0.5 if transform == "half_pixel" else centre

    def nearest(self, at: Value, rounding: str) -> Value:
        if rounding == "legacy":
            return where(self.above < self.below, ceil(at), floor(at))
        if rounding == "round_prefer_floor":
            return ceil(at - 0.5)
        if rounding == "round_prefer_ceil":
            return floor(at + 0.5)
        return floor(at) if rounding == "floor" else ceil(at)


def cubic_weight(distance: Value, a: float = -0.75) -> Value:
    """Keys' cubic convolution kernel. NaN stays."""
    d = abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d >= 2, 0, far))


def _weights(axis: _Axis, at: Value, pixels: list[Value], method: Method) -> list[Value]:
    if method.mode == "linear":
        weights = [maximum(1 - abs(pixel - at), 0) for pixel in pixels]
    else:
        weights = [cubic_weight(pixel - at, method.cubic_a) for pixel in pixels]
    if method.exclude_outside:
        weights = [where((n >= 0) & (n < axis.old), w, 0) for n, w in zip(pixels, weights)]
    total = functools.reduce(Value.__add__, weights)
    return [weight / where(total == 0, 1, total) for weight in weights]


def tabulate(
    k: Builder,
    lengths: list[Value],
    scale: Pointer | list[Value],
    region: list[Pointer],
    pixels: Pointer,
    weights: Pointer | None,
    is_outside: Pointer | None,
    is_unchanged: Pointer,
    *,
    method: Method,
) -> None:
    """One task fills the tables, [taps, new]. An unchanged axis is copied by its first tap."""
    old, new = lengths
    axis, bounds = _Axis(old, new, scale), [bound[0].to(F64) for bound in region]
    for bound in bounds:
        k.fail_if(~(abs(bound) < math.inf))
    stays = k.variable(old == new)
    for index in k.range(new):
        at = axis.position(index.to(F64), method.transform, bounds)
        stays.value &= at == index.to(F64)
        base = axis.nearest(at, method.rounding) if weights is None else floor(at)
        taps = [base + offset for offset in TAPS[method.mode]]
        for row, tap in enumerate(taps):
            pixels[row * new + index] = minimum(maximum(tap, 0), axis.old - 1).to(I64)
        if weights is not None:
            for row, weight in enumerate(_weights(axis, at, taps, method)):
                weights[row * new + index] = weight.to(weights.dtype)
        if is_outside is not None:
            is_outside[index] = (at < 0) | (at > axis.old - 1)
    if method.transform != CROP:
        stays.value |= (old == new) & (axis.above == axis.below)
    is_unchanged[0] = stays.value
    for index in k.range(where(stays.value, new, 0)):
        pixels[index] = index


def _blended(
    k: Builder, weights: Pointer | None, is_unchanged: Pointer, blend: Callable[[bool], None]
) -> None:
    """A copy has no weights, since a weight of zero would turn an infinity into NaN."""
    if weights is None:
        blend(False)
        return
    for is_copy in k.either(is_unchanged[0]):
        blend(not is_copy)


def _sum_of_products(values: list[Value], weights: list[Value]) -> Value:
    if not weights:
        return values[0]
    return functools.reduce(Value.__add__, (x * w for x, w in zip(values, weights)))


def resize_rows(
    k: Builder,
    x: Pointer,
    y: Pointer,
    shape: list[Value],
    pixels: Pointer,
    weights: Pointer | None,
    is_unchanged: Pointer,
    per_task: Value,
    *,
    taps: int,
    lanes: int,
) -> None:
    """From [outer, old, inner] to [outer, new, inner]. An item is one new row of `inner`."""
    outer, old, new, inner = shape
    first, stop = (minimum(task * per_task, outer * new) for task in k.task_range)

    def blend(is_weighted: bool) -> None:
        for matrix in k.range(first // new, (stop + new - 1) // new):
            start = matrix * new
            for index in k.range(maximum(first - start, 0), minimum(stop - start, new)):
                entries = [tap * new + index for tap in range(taps if is_weighted else 1)]
                rows = [x + (matrix * old + pixels[entry]) * inner for entry in entries]
                factors = [weights[entry] for entry in entries] if weights and is_weighted else []
                target = y + (start + index) * inner
                for span in k.spans(inner, lanes):
                    target[span] = _sum_of_products([row[span] for row in rows], factors)

    _blended(k, weights, is_unchanged, blend)


def resize_last(
    k: Builder,
    x: Pointer,
    y: Pointer,
    shape: list[Value],
    pixels: Pointer,
    weights: Pointer | None,
    is_unchanged: Pointer,
    per_task: Value,
    *,
    taps: int,
    lanes: int,
) -> None:
    """From [outer, old] to [outer, new]. An item is one row."""
    outer, old, new, _ = shape

    def blend(is_weighted: bool) -> None:
        for row in items(k, per_task, outer):
            for span in k.spans(new, lanes):
                entries = [
                    Span(tap * new + span.start, lanes, span.present)
                    for tap in range(taps if is_weighted else 1)
                ]
                # Lanes past the table's end are zero, and so read the row's first pixel.
                values = [(x + row * old).gather(pixels[entry]) for entry in entries]
                factors = [weights[entry] for entry in entries] if weights and is_weighted else []
                (y + row * new)[span] = _sum_of_products(values, factors)

    _blended(k, weights, is_unchanged, blend)


def pick_pixels(
    k: Builder,
    x: Pointer,
    y: Pointer,
    step: Value,
    old: list[Value],
    new: list[Value],
    pixels: list[Pointer],
    outer: Value,
    inner: Value,
    per_task: Value,
    *,
    is_planar: bool,
    lanes: int,
) -> None:
    """Nearest on both middle axes of [outer, rows, columns, inner]. An item is one new row.

    New pixels are `step` apart. If `is_planar`, that and `inner` are 1.
    """
    (height, width), (rows, columns) = new, pixels
    previous, length = k.variable(-1), width * step
    for item in items(k, per_task, outer * height):
        row = item // height * old[0] + rows[item % height]
        source, target = x + row * old[1] * inner, y + item * length
        for is_repeated in k.either((row == previous.value) & (step == inner)):
            if is_repeated:
                for span in k.spans(length, k.target.vector_bytes // y.dtype.itemsize):
                    target[span] = (target + -length)[span]
            elif is_planar:
                for column in k.range(width):
                    target[column] = source[columns[column]]
            else:
                for column in k.range(width):
                    pixel = source + columns[column] * inner
                    for span in k.spans(inner, lanes):
                        (target + column * step)[span] = pixel[span]
        previous.value = row
