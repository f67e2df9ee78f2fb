"""Operators that gather at computed places: GridSample, and STFT's frames."""

import functools
import itertools
import math
import operator

import numpy as np
import onnx_ir as ir

from ortcore_training.gradients.table import definition
from ortcore_training.gradients.tensor import Tensor, arange, as_scalar

_CUBIC = -0.75


def _cubic_weight(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC


def _taps(position: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels around a position on one axis, with their weights."""
    if mode == "nearest":
        return [(position.op("Round"), position.graph.tensor(1, position))]
    pixel = position.op("Floor")
    rest = position - pixel
    if mode == "linear":
        return [(pixel, 1 - rest), (pixel + 1, rest)]
    distances = rest + 1, rest, 1 - rest, 2 - rest
    return [(pixel + n, _cubic_weight(d, n in (0, 1))) for n, d in enumerate(distances, -1)]


def _reflected(x: Tensor, low: float, span: Tensor) -> Tensor:
    period = span.op("Max", 1) * 2
    phase = (x - low).op("Abs").op("Mod", period, fmod=1)
    return phase.op("Min", period - phase) + low


def _padded_taps(
    unit: Tensor, size: Tensor, mode: str, padding: str, align_corners: int
) -> list[tuple[Tensor, Tensor]]:
    """For coordinates that run from -1 to 1 across an axis. Every pixel lies in the image."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    position, found = (unit + 1) * (span / 2) + low, []
    is_mirrored = padding == "reflection"
    position = position.op("Round") if is_mirrored and mode == "nearest" else position
    for pixel, weight in _taps(_reflected(position, low, span) if is_mirrored else position, mode):
        inside = (_reflected(pixel, low, span) if is_mirrored else pixel).op("Clip", 0, size - 1)
        weight = inside.equals(pixel).where(weight) if padding == "zeros" else weight
        found.append((inside.cast(ir.DataType.INT64), weight))
    return found


@definition("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    (batch, channels, *image), points = x.sizes(), grid.sizes()[1:-1]
    planes = x.widened().reshape([batch, channels, math.prod(image)])
    flat = grid.widened().reshape([batch, 1, math.prod(points), len(image)])
    axes = []
    for axis, size in enumerate(image):
        # A point lists its coordinates from the last axis to the first.
        unit = flat.op("Gather", np.int64(-1 - axis), axis=3)
        length = x.graph.tensor(as_scalar(size, unit), unit)
        taps = _padded_taps(unit, length, mode, padding_mode, align_corners)
        axes.append([(pixel * math.prod(image[axis + 1 :]), weight) for pixel, weight in taps])
    terms = []
    for corner in itertools.product(*axes):
        index = functools.reduce(operator.add, (pixel for pixel, _ in corner))
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        index = index.op("Expand", [1, channels, 1])
        terms.append(planes.op("GatherElements", index, axis=2) * weight.cast_like(planes))
    return x.graph.op("Sum", *terms).reshape([batch, channels, *points]).cast_like(x)


@definition("STFT")
def short_time_fourier(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    x = x.unsqueeze(2) if x.rank == 2 else x
    step = step.reshape([1]).cast(ir.DataType.INT64)
    size = window.size(0) if window else x.size(1)
    size = length.reshape([1]).cast(ir.DataType.INT64) if length and not window else size
    starts = arange(x.graph, (x.size(1) - size) // step + 1) * step
    frames = x.op("Gather", starts.unsqueeze(1) + arange(x.graph, size), axis=1)
    return (frames * window.unsqueeze(1) if window else frames).op("DFT", onesided=onesided)
