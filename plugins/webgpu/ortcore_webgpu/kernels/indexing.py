"""Kernels that read or write at given indices."""

import math

import numpy as np

from ortcore.plugin import Array, Declined, Tensor, View
from ortcore_webgpu.planning.chains import MAX_RANK, kernel_axes, padded_axes
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.storage import DType


def gather(
    trace: Trace, out: View, x: Tensor, indices: Tensor, axis: int, depth: int, *, batched: bool
) -> None:
    if depth > MAX_RANK:
        raise Declined(f"the kernel takes indices of at most {MAX_RANK} axes")
    limits = x.shape[axis : axis + depth]
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + depth :])
    table, picks = trace.reshaped(x, outer, math.prod(limits), inner), trace.packed(indices)
    parameters = {
        "limits": [limits[:4], limits[4:]],
        "items": out.size,
        "inner": inner,
        "picks": out.size // (outer * inner),
        "batched": batched,
        "depth": depth,
    }
    first = 0
    for (part,) in trace.pieces([table], [1]):
        own = {**parameters, "x_strides": part.strides, "first": first, "count": part.shape[1]}
        reads, groups = {"x": part, "indices": picks}, groups_for(out.size)
        trace.launch(Dispatch(("gather",), groups, reads, {"out": out}, own, can_fault=True))
        first += part.shape[1]


def gather_elements(trace: Trace, out: View, x: View, indices: Tensor, axis: int) -> None:
    steps = [0 if at == axis else stride for at, stride in enumerate(x.strides)]
    axes = kernel_axes(indices.shape, steps)
    parameters = {
        "walk": padded_axes(axes),
        "rank": len(axes),
        "items": out.size,
        "limit": x.shape[axis],
        "step": x.strides[axis],
    }
    reads, groups = {"x": x, "indices": trace.packed(indices)}, groups_for(out.size)
    trace.launch(
        Dispatch(("gather_elements",), groups, reads, {"out": out}, parameters, can_fault=True)
    )


def last_updates(trace: Trace, places: View, count: int) -> View:
    out, groups = trace.empty((count,), places.dtype), groups_for(places.size)
    trace.write(out, np.zeros((), out.dtype))
    reads, parameters = {"places": places}, {"items": places.size}
    trace.launch(
        Dispatch(("last_update",), groups, reads, {"out": out}, parameters, is_atomic=True)
    )
    return out


def resample(trace: Trace, x: View, pixels: Array, weights: Array, dtype: DType) -> View:
    (outer, _, inner), (taps, size) = x.shape, pixels.shape
    out = trace.empty((outer, size, inner), dtype)
    tables = {
        "pixels": trace.upload(pixels.astype(np.int32)),
        "weights": trace.upload(weights.astype(np.float32)),
    }
    for y, part in trace.pieces([out, x], [0]):
        sizes = {
            "x_strides": part.strides,
            "items": y.size,
            "inner": inner,
            "size": size,
            "taps": taps,
        }
        reads, groups = {"x": part, **tables}, groups_for(y.size)
        trace.launch(Dispatch(("resample",), groups, reads, {"out": y}, sizes, emits=True))
    return out
