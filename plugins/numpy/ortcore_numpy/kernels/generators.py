"""Operators that make a tensor from a description of it."""

import numpy as np
from onnx import TensorProto

from ortcore.plugin import Array, as_scalar, integers, range_terms
from ortcore_numpy.arrays import NARROW_FLOATS, namespace, widened
from ortcore_numpy.kernels.casts import element_type
from ortcore_numpy.table import register


@register("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else as_scalar(value, "value")
    return np.full(integers(shape), fill, fill.dtype)


@register("Range")
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, step, count = range_terms(start, limit, delta)
    work = widened(start).dtype
    if start.dtype in NARROW_FLOATS and stash_type == TensorProto.DOUBLE:
        work = np.dtype(np.float64)
    return (np.arange(count).astype(work) * step + first).astype(start.dtype, copy=False)


@register("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"the input must have rank 2, not {x.ndim}")
    xp = namespace(x)
    diagonal = xp.arange(x.shape[1]) - xp.arange(x.shape[0])[:, None]
    return (diagonal == k).astype(x.dtype if dtype is None else element_type(dtype))
