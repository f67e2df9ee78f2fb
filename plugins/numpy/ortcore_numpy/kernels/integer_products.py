"""Products and convolutions of quantized tensors, computed exactly in floating point."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_numpy.kernels.products import magnitude, matmul
from ortcore_numpy.table import register
from ortcore_numpy.weights import once_if_constant

# float32 holds every integer up to here.
_EXACT = 2**24


class Centred(NamedTuple):
    """Eight-bit integers less their zero point, as float32, and the largest in size."""

    values: Array
    bound: int


def centred(x: Array, zero_point: Array | None = None) -> Centred:
    values = x.astype(np.float32)
    if zero_point is not None:
        values -= zero_point.astype(np.float32)
    return Centred(values, magnitude(values))


def integer_matmul(a: Centred, b: Centred) -> Array:
    """The int32 product, in runs along the inner axis too short for float32 to round."""
    run = _EXACT // max(a.bound * b.bound, 1)
    inner = a.values.shape[-1:]
    if not inner or inner[0] <= run or b.values.shape[-2:][:1] != inner:
        return matmul(a.values, b.values).astype(np.int32)
    columns = (slice(None),) * min(b.values.ndim - 1, 1)
    first, *rest = (
        matmul(a.values[..., part], b.values[..., part, *columns]).astype(np.int32)
        for part in (slice(start, start + run) for start in range(0, inner[0], run))
    )
    for partial in rest:
        first += partial
    return first


def _per_row(parameter: Array) -> Array:
    """A scale or zero point of the left operand, where a vector runs down the rows."""
    if parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


@register("MatMulInteger", since=10, factory=True)
def bind_matmul_integer(*, node: ir.Node) -> Callable[..., Array]:
    weights = once_if_constant(centred, node, 1, 3)

    def matmul_integer(
        a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
    ) -> Array:
        rows = centred(a, None if a_zero is None else _per_row(a_zero))
        return integer_matmul(rows, weights(b, b_zero))

    return matmul_integer
