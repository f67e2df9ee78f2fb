"""Reductions over axes, and running totals along one."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array, along, checked_axis, integers, reduced_axes
from ortcore_numpy.arrays import as_float, namespace, real_valued, scalar, widened
from ortcore_numpy.table import register

Axes: TypeAlias = tuple[int, ...]
# Reduces `axes` to size 1. It never sees floats narrower than float32.
Reduction: TypeAlias = Callable[[Array, Axes], Array]


def _reduces(op_type: str) -> Callable[[Reduction], Reduction]:
    """Register a reduction. Its axes are an attribute in older versions, and later an input."""

    def decorate(reduction: Reduction) -> Reduction:
        @register(op_type)
        def kernel(
            x: Array,
            given: Array | None = None,
            *,
            axes: Axes = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            named = axes if given is None else integers(given)
            chosen = reduced_axes(named, x.ndim, noop_with_empty_axes)
            y = reduction(widened(x), chosen).astype(x.dtype, copy=False)
            return y if keepdims else y.squeeze(chosen)

        return reduction

    return decorate


@_reduces("ReduceSum")
def reduce_sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


@_reduces("ReduceProd")
def reduce_prod(x: Array, axes: Axes) -> Array:
    return x.prod(axes, keepdims=True)


@_reduces("ReduceMean")
def reduce_mean(x: Array, axes: Axes) -> Array:
    count = math.prod([x.shape[axis] for axis in axes])
    if x.dtype.kind == "f":
        return reduce_sum(x, axes) / count
    return _integer_mean(x, axes, max(count, 1))


def _integer_mean(x: Array, axes: Axes, count: int) -> Array:
    """Truncated and exact: quotients and remainders are summed apart, so nothing overflows."""
    x = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64, copy=False)
    remainders = reduce_sum(x % count, axes)
    floor = reduce_sum(x // count, axes) + remainders // count
    return floor + ((floor < 0) & (remainders % count != 0))


def _extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return False, True
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _of_nothing(x: Array, axes: Axes, identity: Any) -> Array:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return namespace(x).full(shape, identity, x.dtype)


@_reduces("ReduceMax")
def reduce_max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True) if x.size else _of_nothing(x, axes, _extremes(x.dtype)[0])


@_reduces("ReduceMin")
def reduce_min(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True) if x.size else _of_nothing(x, axes, _extremes(x.dtype)[1])


@_reduces("ReduceL1")
def reduce_l1(x: Array, axes: Axes) -> Array:
    return reduce_sum(abs(x), axes)


@_reduces("ReduceSumSquare")
def reduce_sum_square(x: Array, axes: Axes) -> Array:
    return reduce_sum(x * x, axes)


@_reduces("ReduceL2")
def reduce_l2(x: Array, axes: Axes) -> Array:
    return namespace(x).sqrt(reduce_sum_square(as_float(x), axes))


@_reduces("ReduceLogSum")
def reduce_log_sum(x: Array, axes: Axes) -> Array:
    return namespace(x).log(reduce_sum(as_float(x), axes))


@_reduces("ReduceLogSumExp")
def reduce_log_sum_exp(x: Array, axes: Axes) -> Array:
    xp = namespace(x)
    x = as_float(x)
    peak = reduce_max(x, axes)
    shift = xp.where(xp.isfinite(peak), peak, 0)
    return reduce_log_sum(xp.exp(x - shift), axes) + shift


def _position_of(extreme: str) -> Callable[..., Array]:
    def kernel(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = checked_axis(axis, x.ndim)
        xp = namespace(x)
        x = widened(xp.flip(x, axis) if select_last_index else x)
        found = getattr(xp, extreme)(x, axis, keepdims=bool(keepdims)).astype(np.int64, copy=False)
        return x.shape[axis] - 1 - found if select_last_index else found

    return kernel


register("ArgMax")(_position_of("argmax"))
register("ArgMin")(_position_of("argmin"))


def _running(accumulate: str, identity: int) -> Callable[..., Array]:
    def kernel(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        xp = namespace(x)
        chosen = checked_axis(scalar(axis, "axis"), x.ndim)
        terms = widened(xp.flip(x, chosen) if reverse else x)
        y = getattr(xp, accumulate)(terms, chosen, terms.dtype)
        if exclusive:
            y = xp.roll(y, 1, chosen)
            y[along(chosen, slice(1))] = identity
        return (xp.flip(y, chosen) if reverse else y).astype(x.dtype, copy=False)

    return kernel


register("CumSum")(_running("cumsum", 0))
register("CumProd")(_running("cumprod", 1))


@register("LogCumSumExp")
@real_valued
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, checked_axis(axis, x.ndim))
