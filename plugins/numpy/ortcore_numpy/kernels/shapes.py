"""Operators that read a tensor's shape or give its elements another one."""

import numpy as np

from ortcore.plugin import Array, Value, integers, view_kernels
from ortcore_numpy.arrays import namespace
from ortcore_numpy.table import kernels, register

for _kernel in view_kernels:
    kernels.add(_kernel)


@register("Identity")
def identity(x: Value) -> Value:
    return x


@register("Expand")
def expand(x: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(x.shape, tuple(integers(shape)))
    # A copy, since BLAS cannot read a repeated axis and callers may write to outputs.
    return x if sizes == x.shape else namespace(x).broadcast_to(x, sizes).copy()
