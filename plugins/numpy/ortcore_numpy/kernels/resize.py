"""Resize and Upsample, one axis at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ortcore.plugin import Array, Resampling, along, resampling_kernels
from ortcore_numpy.arrays import as_float, namespace
from ortcore_numpy.sampling import saturated
from ortcore_numpy.table import kernels


def _resample(x: Array, axis: int, pixels: Array, weights: Array | None) -> Array:
    xp = namespace(x)
    pixels = xp.asarray(pixels)
    y = x.take(pixels[0], axis)
    if weights is not None:
        factors = xp.asarray(weights, x.dtype)[:, :, *[None] * (x.ndim - 1 - axis)]
        y *= factors[0]
        for pixel, weight in zip(pixels[1:], factors[1:]):
            term = x.take(pixel, axis)
            term *= weight
            y += term
    return y


def _resize(x: Array, change: Resampling) -> Array:
    xp = namespace(x)
    if 0 in change.shape:
        return xp.empty(change.shape, x.dtype)
    interpolates = any(taps.weights is not None for taps in change.taps.values())
    y = as_float(x) if interpolates else x
    for axis, taps in change.taps.items():
        y = _resample(y, axis, taps.pixels, taps.weights)
    for axis, taps in change.taps.items():
        if taps.outside.size:
            fill = "" if x.dtype == object else change.extrapolation
            y[along(axis, xp.asarray(taps.outside))] = fill
    if not interpolates:
        return y
    return saturated(xp.rint(y) if x.dtype.kind in "iu" else y, x)


def _resizing(function: Callable[..., Resampling]) -> Callable[..., Array]:
    @functools.wraps(function)
    def kernel(x: Array, *operands: Array | None, **attributes: Any) -> Array:
        return _resize(x, function(x, *operands, **attributes))

    return kernel


for _kernel in resampling_kernels:
    kernels.add(dataclasses.replace(_kernel, function=_resizing(_kernel.function)))
