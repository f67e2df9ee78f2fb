"""Matrix products. Every one goes through BLAS, those of integers too where that is exact."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.table import register
from ortcore_numpy.weights import once_if_constant


def matmul(a: Array, b: Array) -> Array:
    """`numpy.matmul`, with narrow floats summed in float32."""
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype.kind in "iu" and magnitude(a) * magnitude(b) * a.shape[-1] <= 2**53:
        exact = _product(a.astype(np.float64), b.astype(np.float64))
        return exact.astype(np.int64).astype(a.dtype, copy=False)
    return _product(widened(a), widened(b)).astype(a.dtype, copy=False)


def _product(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        # One large product is faster than a stack of small ones.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return namespace(a).asarray(a @ b)


def magnitude(integers: Array) -> int:
    """The largest absolute value."""
    return max(int(integers.max()), -int(integers.min())) if integers.size else 0


@register("MatMul", factory=True)
def bind_matmul(*, node: ir.Node) -> Callable[..., Array]:
    weights = once_if_constant(widened, node, 1)
    return lambda a, b: matmul(a, weights(b))


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"A and B must be matrices, not {list(a.shape)} and {list(b.shape)}")
    y = matmul(widened(a.T if transA else a), b.T if transB else b)
    if alpha != 1:
        y = _scaled(y, alpha)
    if c is not None and beta != 0:
        if c.ndim > 2 or any(n not in (1, m) for n, m in zip(c.shape[::-1], y.shape[::-1])):
            raise ValueError(f"C has shape {list(c.shape)}, which does not fit {list(y.shape)}")
        y = y + (widened(c) if beta == 1 else _scaled(widened(c), beta))
    return y.astype(a.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    """`factor * x`, without passing large integers through a float when `factor` is whole."""
    if x.dtype.kind in "iu" and float(factor).is_integer() and abs(factor) < 2**63:
        return x * np.int64(factor).astype(x.dtype)
    return x * factor


@register("Gemm", since=7, factory=True)
def bind_gemm(
    *, node: ir.Node, alpha: float, beta: float, transA: int, transB: int
) -> Callable[..., Array]:
    weights = once_if_constant(widened, node, 1)
    return lambda a, b, c=None: gemm(
        a, weights(b), c, alpha=alpha, beta=beta, transA=transA, transB=transB
    )
