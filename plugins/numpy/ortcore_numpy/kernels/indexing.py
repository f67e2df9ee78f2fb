"""Operators that read elements at given indices."""

from ortcore.plugin import Array
from ortcore_numpy.arrays import checked_axis
from ortcore_numpy.table import register


@register("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x.take(indices, checked_axis(axis, x.ndim))
