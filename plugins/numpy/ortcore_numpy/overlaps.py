"""Where a window meets the image, for windows that lie mostly in padding.

Along an axis, tap t of output j reads pixel j * stride + t * dilation - before. Kernels that visit
only the pixels within the image need no padded copy, and their cost follows the data.
"""

import itertools
import math
import string
from collections.abc import Iterator
from typing import NamedTuple

from ortcore_numpy.sliding import ArrayWindow

# A padded copy is quicker until it is this many times the image, and has this many pixels.
_MAX_GROWTH, _MIN_PIXELS = 8, 256


class Run(NamedTuple):
    """Reads along one axis. One of the three is an index, and the two slices advance together."""

    tap: int | slice
    output: int | slice
    pixel: int | slice


class Block(NamedTuple):
    """A run for each axis, as subscripts, and the axes that they leave as letters for einsum."""

    tap: tuple[int | slice, ...]
    output: tuple[int | slice, ...]
    pixel: tuple[int | slice, ...]

    @property
    def letters(self) -> list[str]:
        named = (zip(string.ascii_uppercase, subscript) for subscript in self)
        return ["".join(name for name, index in axes if isinstance(index, slice)) for axes in named]


def is_mostly_padding(window: ArrayWindow) -> bool:
    return math.prod(window.canvas) > max(_MAX_GROWTH * math.prod(window.image), _MIN_PIXELS)


def blocks(window: ArrayWindow, *, by_tap: bool = False) -> Iterator[Block]:
    """Every read within the image, once."""
    axes = ((_by_tap if by_tap else runs)(window, axis) for axis in range(len(window.image)))
    return (Block(*zip(*chosen)) for chosen in itertools.product(*axes))


def runs(window: ArrayWindow, axis: int) -> Iterator[Run]:
    """Every read within the image along one axis, by tap, output or pixel: whichever are fewest."""
    counts = [window.kernel[axis], window.output[axis], window.image[axis]]
    return (_by_tap, _by_output, _by_pixel)[counts.index(min(counts))](window, axis)


def _by_tap(window: ArrayWindow, axis: int) -> Iterator[Run]:
    for tap in range(window.kernel[axis]):
        start = tap * window.dilations[axis] - window.before[axis]
        if found := _inside(start, window.strides[axis], window.output[axis], window.image[axis]):
            yield Run(tap, *found)


def _by_output(window: ArrayWindow, axis: int) -> Iterator[Run]:
    for output in range(window.output[axis]):
        start = output * window.strides[axis] - window.before[axis]
        if found := _inside(start, window.dilations[axis], window.kernel[axis], window.image[axis]):
            yield Run(found[0], output, found[1])


def _inside(start: int, step: int, count: int, size: int) -> tuple[slice, slice] | None:
    """Which of `count` places, `step` apart from `start`, lie in the image, and their pixels."""
    first, last = max(-(start // step), 0), min((size - 1 - start) // step, count - 1)
    if first > last:
        return None
    return slice(first, last + 1), slice(start + first * step, start + last * step + 1, step)


def _by_pixel(window: ArrayWindow, axis: int) -> Iterator[Run]:
    """The outputs that read one pixel are evenly spaced, and their taps fall as evenly."""
    stride, dilation = window.strides[axis], window.dilations[axis]
    common, reach = math.gcd(stride, dilation), (window.kernel[axis] - 1) * dilation
    output_step, tap_step = dilation // common, stride // common
    for pixel in range(window.image[axis]):
        place = pixel + window.before[axis]
        if place % common:
            continue
        first = max(-((reach - place) // stride), 0)
        first += (place // common * pow(tap_step, -1, output_step) - first) % output_step
        outputs = range(first, min(place // stride + 1, window.output[axis]), output_step)
        if outputs:
            high, low = ((place - output * stride) // dilation for output in (first, outputs[-1]))
            taps = slice(high, low - 1 if low else None, -tap_step)
            yield Run(taps, slice(first, outputs.stop, output_step), pixel)
