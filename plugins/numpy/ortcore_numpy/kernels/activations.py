"""Activation functions."""

from ortcore.plugin import Array
from ortcore_numpy.arrays import namespace
from ortcore_numpy.table import register


@register("Relu")
def relu(x: Array) -> Array:
    return namespace(x).maximum(x, x.dtype.type(0))
