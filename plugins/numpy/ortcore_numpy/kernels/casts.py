"""Conversions between element types."""

from ortcore.plugin import Array, numpy_dtype
from ortcore_numpy.table import register


@register("Cast", since=6)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(numpy_dtype(to), copy=False)


@register("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(like.dtype, copy=False)
