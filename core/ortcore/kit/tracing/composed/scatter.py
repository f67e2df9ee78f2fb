"""Scatters that replace elements. Of several updates to one place the last wins, as on the CPU."""

import math

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.kit.operands import along, check_shape
from ortcore.kit.shapes import checked_axis
from ortcore.kit.tracing.composed.table import (
    INT32,
    INT64,
    ComposingTrace,
    positions_along,
    register,
)
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.indexing import gather
from ortcore.kit.tracing.operators.table import plain_form
from ortcore.kit.tracing.shape_arithmetic import array_of
from ortcore.kit.tracing.trace import Trace

_REPLACES = plain_form(reduction="none")


def _extended(trace: Trace, places: Tensor, indices: Tensor, size: int) -> Tensor:
    """Row-major places, with one more axis. An index out of its range declines the call."""
    inside = "nonzero(({1} >= -{2}) & ({1} < {2}))"
    formula = "{0} * {2} + pick(" + inside + ", pick({1} < 0, {1} + {2}, {1}), 0)"
    return trace.apply(formula, places, indices, array_of([size]), dtype=INT32)


def _scatter(
    trace: ComposingTrace, x: Tensor, places: Tensor, updates: Tensor, width: int
) -> Tensor:
    """Each place is a row of `width` elements of `x`."""
    check_same_type(x, updates)
    if not places.size:
        return x
    if not x.size or x.size >= 2**31:
        raise Declined(f"the kernels cannot check indices into shape {x.shape}")
    rows = trace.reshaped(x, x.size // width, width)
    last = trace.last_updates(trace.packed(places), rows.shape[0])
    picks = trace.apply("maximum({0} - 1, 0)", last)
    chosen = gather(trace, trace.reshaped(updates, places.size, width), picks)
    y = trace.apply("pick({2} > 0, {1}, {0})", rows, chosen, last.reshape(last.size, 1))
    return trace.reshaped(y, *x.shape)


@register("Scatter", "ScatterElements", check=_REPLACES)
def scatter_elements(
    trace: ComposingTrace,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    check_shape("updates", updates, *indices.shape)
    sizes = enumerate(zip(indices.shape, x.shape))
    if indices.ndim != x.ndim or any(at != axis and wanted > size for at, (wanted, size) in sizes):
        raise Declined(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    places: Tensor = np.zeros((), INT32)
    for at, size in enumerate(x.shape):
        own = indices if at == axis else positions_along(trace, at, indices.shape[at], x.ndim)
        places = _extended(trace, places, own, size)
    return _scatter(trace, x, places, updates, 1)


@register("ScatterND", check=_REPLACES)
def scatter_nd(
    trace: ComposingTrace, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    if not indices.ndim or indices.shape[-1] > x.ndim:
        raise Declined(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    *picks, depth = indices.shape
    check_shape("updates", updates, *picks, *x.shape[depth:])
    tuples = trace.view(trace.converted(indices, INT64))
    places: Tensor = trace.view(np.zeros((), INT32)).broadcast_to((*picks, 1))
    for at in range(depth):
        places = _extended(trace, places, tuples[along(len(picks), slice(at, at + 1))], x.shape[at])
    return _scatter(trace, x, places, updates, math.prod(x.shape[depth:]))
