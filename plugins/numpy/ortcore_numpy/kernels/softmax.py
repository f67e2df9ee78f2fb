"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

import numpy as np

from ortcore.plugin import Array, checked_axis
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.table import register


def _shifted(x: Array, axis: int) -> Array:
    """A new array whose largest value along `axis` is zero, so that exp cannot overflow."""
    x = widened(x)
    return x - x.max(axis, keepdims=True) if x.size else x.copy()


def _as_stored(values: Array, x: Array) -> Array:
    """Rounded as in a float16 `x`, but free of its overflow.

    Softmax's definition rounds each step, and the standard's float16 results depend on that.
    """
    if x.dtype != np.float16:
        return values
    rounded = values.astype(np.float16)
    return namespace(x).where(rounded == np.inf, values, rounded)


@register("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    axis = checked_axis(axis, x.ndim)
    y = _shifted(x, axis)
    namespace(x).exp(y, out=y)
    y = _as_stored(y, x)
    y /= _as_stored(y.sum(axis, keepdims=True), x)
    return y.astype(x.dtype, copy=False)


@register("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    xp = namespace(x)
    axis = checked_axis(axis, x.ndim)
    y = _shifted(x, axis)
    # The largest term is 1. Kept out of the sum, it cannot swallow the small ones.
    largest = y == 0
    others = (xp.exp(y) - largest).sum(axis, keepdims=True)
    y -= xp.log1p(others + (largest.sum(axis, y.dtype, keepdims=True) - 1))
    return y.astype(x.dtype, copy=False)


@register("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    xp = namespace(x)
    axis = checked_axis(axis, x.ndim)
    y = xp.zeros_like(x)
    if x.size:
        xp.put_along_axis(y, xp.expand_dims(widened(x).argmax(axis), axis), 1, axis)
    return y


def _over_trailing_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Before version 13, `axis` and all the axes after it count as one."""

    def kernel(x: Array, *, axis: int) -> Array:
        axis = checked_axis(axis, x.ndim)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(rows, axis=1).reshape(x.shape)

    return kernel


register("Softmax", until=12)(_over_trailing_axes(softmax))
register("LogSoftmax", until=12)(_over_trailing_axes(log_softmax))
register("Hardmax", until=12)(_over_trailing_axes(hardmax))
