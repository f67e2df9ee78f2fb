"""Reading an image between its pixels."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, cubic_filter
from ortcore_numpy.arrays import namespace


class Tap(NamedTuple):
    """For each point, one of the pixels that it reads along one axis. None weighs 1."""

    pixel: Array
    weight: Array | None


def taps_at(position: Array, size: int, mode: str) -> list[Tap]:
    """The pixels that `mode` reads for each position on an axis. They may lie outside it."""
    xp = namespace(position)
    # No filter reaches the image from further away, and infinities have no integer.
    position = xp.clip(position, -3, size + 2)
    base = xp.rint(position) if mode == "nearest" else xp.floor(position)
    pixel = xp.fmax(base, -3).astype(np.intp)
    if mode == "nearest":
        return [Tap(pixel, None)]
    fraction = position - base
    if mode == "linear":
        return [Tap(pixel, 1 - fraction), Tap(pixel + 1, fraction)]
    return [Tap(pixel + step, cubic_filter(fraction - step)) for step in (-1, 0, 1, 2)]


def sample(x: Array, taps: Sequence[Sequence[Tap]]) -> Array:
    """[N, C, *image] at [N, P] points, as [N, P, C]. Pixels outside the image are zero.

    `taps` has a list for each axis of the image.
    """
    xp = namespace(x)
    batch, channels, *image = x.shape
    # With the channels last a pixel is one row to copy. The last row stands for all outside.
    rows = xp.zeros((batch * math.prod(image) + 1, channels), x.dtype)
    if x.dtype == object:
        rows[-1] = ""
    rows[:-1].reshape(batch, *image, channels)[...] = xp.moveaxis(x, 1, -1)

    def term(corner: Sequence[Tap]) -> Array:
        index, inside = xp.arange(batch)[:, None], True
        for (pixel, _), size in zip(corner, image):
            index, inside = index * size + pixel, inside & (pixel >= 0) & (pixel < size)
        values = rows.take(xp.where(inside, index, len(rows) - 1), 0)
        if weights := [weight for _, weight in corner if weight is not None]:
            values *= functools.reduce(operator.mul, weights)[..., None]
        return values

    return functools.reduce(operator.iadd, map(term, itertools.product(*taps)))


def saturated(values: Array, like: Array) -> Array:
    """Interpolated values in the type of `like`, which for integers they may overshoot."""
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        # The largest 64-bit integers round up as floats, to a value that no longer fits.
        top = min(float(limits.max), np.nextafter(float(limits.max + 1), 0))
        values = namespace(values).clip(values, float(limits.min), top)
    return values.astype(like.dtype, copy=False)
