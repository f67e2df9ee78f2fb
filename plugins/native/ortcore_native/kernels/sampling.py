"""Reading channels-last images between their pixels: at a grid's points, and over regions."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ortcore_native import functions
from ortcore_native.kernels.folds import greatest, items, least
from ortcore_native.kernels.pooling import channel_blocks
from ortcore_native.kernels.resizing import TAPS, cubic_weight
from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    ceil,
    computed_in,
    floor,
    maximum,
    minimum,
    rint,
    where,
)

# No filter reaches the image from further away.
_MARGIN = 3
# A bin may have this many more samples along an axis than the image has pixels.
SPARE_SAMPLES = 1024


class _Tap(NamedTuple):
    """The pixel always lies in the image. It stands for zero unless `is_inside`."""

    pixel: Value
    is_inside: Value
    weight: Value


def _mirrored(position: Value, size: Value, aligns: bool) -> Value:
    low, span = (0.0, size - 1) if aligns else (-0.5, size)
    phase = functions.fmod(abs(position - low), 2 * span)
    is_inside = (position >= low) & (position <= low + span)
    return where(span == 0, 0, where(is_inside, position, low + least(phase, 2 * span - phase)))


def _mirrored_pixel(pixel: Value, size: Value, aligns: bool) -> Value:
    """Unless corners are aligned, the mirror repeats the edge."""
    repeats = int(not aligns)
    period = maximum(2 * (size - 1 + repeats), 1)
    phase = where(pixel < 0, -pixel - repeats, pixel) % period
    return minimum(phase, period - repeats - phase)


def _grid_taps(unit: Value, size: Value, mode: str, padding: str, aligns: bool) -> list[_Tap]:
    """For a coordinate that runs from -1 to 1 across an axis."""
    length = size.to(unit.dtype)
    position = (unit + 1) / 2 * (length - 1) if aligns else ((unit + 1) * length - 1) / 2
    if padding == "reflection":
        # A tie is settled before the mirror, as in ONNX's reference.
        position = _mirrored(rint(position) if mode == "nearest" else position, length, aligns)
    # These keep NaN, which then gives NaN weights.
    position = minimum(length + (_MARGIN - 1), maximum(-_MARGIN, position))
    base = rint(position) if mode == "nearest" else floor(position)
    first, fraction = maximum(base, -_MARGIN).to(I64, in_range=True), position - base
    weights = [1 - fraction, fraction]
    if mode == "cubic":
        weights = [cubic_weight(fraction - offset) for offset in TAPS[mode]]
    taps = []
    for offset, weight in zip(TAPS[mode], weights):
        pixel = first + offset
        pixel = _mirrored_pixel(pixel, size, aligns) if padding == "reflection" else pixel
        clamped = minimum(maximum(pixel, 0), size - 1)
        taps.append(_Tap(clamped, (clamped == pixel) | (padding != "zeros"), weight))
    return taps


def _corner(image: Value, shape: list[Value], taps: tuple[_Tap, ...]) -> _Tap:
    """One tap on each axis, as a tap among all images' pixels."""
    for tap, size in zip(taps, shape):
        image = image * size + tap.pixel
    is_inside = functools.reduce(Value.__and__, (tap.is_inside for tap in taps))
    return _Tap(image, is_inside, functools.reduce(Value.__mul__, (tap.weight for tap in taps)))


def grid_sample(
    k: Builder,
    x: Pointer,
    grid: Pointer,
    y: Pointer,
    shape: list[Value],
    counts: list[Value],
    per_task: Value,
    *,
    mode: str,
    padding: str,
    aligns: bool,
    point_type: DType,
    lanes: int,
) -> None:
    """The images have the spatial `shape`, and are not empty. An item is one point."""
    (batch, points, channels), rank = counts, len(shape)
    for point in items(k, per_task, batch * points):
        # A point lists its coordinates from the last axis to the first.
        units = [grid[(point + 1) * rank - 1 - axis].to(point_type) for axis in range(rank)]
        axes = [_grid_taps(unit, size, mode, padding, aligns) for unit, size in zip(units, shape)]
        corners = [_corner(point // points, shape, taps) for taps in itertools.product(*axes)]
        for span in k.spans(channels, lanes):
            terms = [where(c.is_inside, (x + c.pixel * channels)[span], 0) for c in corners]
            if mode != "nearest":
                terms = [term * c.weight.to(term.dtype) for term, c in zip(terms, corners)]
            (y + point * channels)[span] = functools.reduce(Value.__add__, terms)


class _Bins:
    """The bins of one region along one axis."""

    def __init__(
        self, k: Builder, start: Value, extent: Value, bins: Value, ratio: Value, size: Value
    ) -> None:
        self._k, self._start, self._size = k, start, size
        self._step = extent / bins.to(start.dtype)
        self.samples = where(ratio > 0, ratio.to(start.dtype), maximum(ceil(self._step), 0))
        k.fail_if(~(abs(start) + abs(extent) < math.inf))
        k.fail_if(self.samples > (size + SPARE_SAMPLES).to(start.dtype))

    def taps(self, number: Value) -> Iterator[list[tuple[Value, Value]]]:
        """For each sample of a bin, two pixels and their weights."""
        dtype, last = self._start.dtype, self._size - 1
        for sample in self._k.range(self.samples.to(I64)):
            at = self._start + number.to(dtype) * self._step
            at += (sample.to(dtype) + 0.5) * self._step / self.samples
            counts = ((at >= -1) & (at <= self._size.to(dtype))).to(dtype)
            at = minimum(maximum(at, 0), last.to(dtype))
            low, fraction = minimum(at.to(I64, in_range=True), last), at - floor(at)
            yield [(low, (1 - fraction) * counts), (minimum(low + 1, last), fraction * counts)]


def _terms(
    x: Pointer, span: Span, strides: list[Value], *axes: list[tuple[Value, Value]]
) -> Iterator[Value]:
    for (row, down), (column, across) in itertools.product(*axes):
        yield (x + (row * strides[0] + column * strides[1]))[span] * (down * across)


def roi_align(
    k: Builder,
    x: Pointer,
    rois: Pointer,
    images: Pointer,
    y: Pointer,
    shape: list[Value],
    bins: list[Value],
    ratio: Value,
    scale: Value,
    *,
    is_max: bool,
    is_centred: bool,
    lanes: int,
) -> None:
    """A task is one row of one region's bins. The images are not empty."""
    (batch, height, width, channels), dtype = shape, computed_in(x.dtype)
    combine, neutral = (greatest, -math.inf) if is_max else (Value.__add__, 0)
    for task in k.tasks():
        region, row = task // bins[0], task % bins[0]
        k.fail_if((images[region] < 0) | (images[region] >= batch))
        image = x + images[region] * height * width * channels
        corners = [rois[4 * region + n] * scale.to(dtype) - 0.5 * is_centred for n in range(4)]
        extents = [corners[n + 2] - corners[n] for n in (0, 1)]
        extents = extents if is_centred else [maximum(1, extent) for extent in extents]
        k.fail_if(~(abs(corners[2]) + abs(corners[3]) < math.inf))
        down = _Bins(k, corners[1], extents[1], bins[0], ratio, height)
        across = _Bins(k, corners[0], extents[0], bins[1], ratio, width)
        samples = down.samples * across.samples
        for column in k.range(bins[1]):
            for spans in channel_blocks(k, channels, lanes):
                totals = [k.variable(k.constant(neutral, dtype, lanes)) for _ in spans]
                for rows in down.taps(row):
                    for columns in across.taps(column):
                        for total, span in zip(totals, spans):
                            terms = _terms(image, span, [width * channels, channels], rows, columns)
                            total.value = combine(total.value, functools.reduce(combine, terms))
                for total, span in zip(totals, spans):
                    result = total.value if is_max else total.value / samples
                    (y + (task * bins[1] + column) * channels)[span] = where(samples > 0, result, 0)
