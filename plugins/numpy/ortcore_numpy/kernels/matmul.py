"""Matrix multiplication, through BLAS. Integers go through it too, where that is exact."""

import math

import numpy as np

from ortcore.plugin import Array, check_broadcasts, check_in_range, check_shape
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.table import register
from ortcore_numpy.weights import register_with_weights

_GEMM_OF_ANY_RANK_SINCE = 29


@register_with_weights("MatMul")
def matmul(a: Array, b: Array) -> Array:
    """`numpy.matmul`, with narrow floats summed in float32."""
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype.kind in "iu" and magnitude(a) * magnitude(b) * a.shape[-1] <= 2**53:
        exact = _multiply(a.astype(np.float64), b.astype(np.float64))
        return exact.astype(np.int64).astype(a.dtype, copy=False)
    return _multiply(widened(a), widened(b)).astype(a.dtype, copy=False)


def _multiply(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        # One large multiplication is faster than a stack of small ones.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return namespace(a).asarray(a @ b)


def magnitude(integers: Array) -> int:
    """The largest absolute value."""
    return max(int(integers.max()), -int(integers.min())) if integers.size else 0


@register_with_weights("Gemm", since=7)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    version: int = _GEMM_OF_ANY_RANK_SINCE,
) -> Array:
    if version < _GEMM_OF_ANY_RANK_SINCE:
        check_shape("A", a, "rows", "columns")
    check_shape("B", b, "rows", "columns")
    rows = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    y = matmul(widened(rows), b.T if transB else b)
    if alpha != 1:
        y = _scaled(y, alpha)
    if c is not None and beta != 0:
        check_broadcasts("C", c, y.shape)
        y = y + (widened(c) if beta == 1 else _scaled(widened(c), beta))
    return y.astype(a.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    """`factor * x`, without passing large integers through a float when `factor` is whole."""
    if x.dtype.kind in "iu" and float(factor).is_integer() and abs(factor) < 2**63:
        return x * np.int64(factor).astype(x.dtype)
    return x * factor


@register("GroupedMatMul", since=29)
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int = 0
) -> Array:
    """One matrix multiplication for each group in use, over all the rows that select it."""
    xp = namespace(x)
    check_shape("input", x, "M", "K")
    check_shape("group_indices", groups, len(x), "S")
    check_shape("weights", weights, "G", *(("N", x.shape[1]) if transB else (x.shape[1], "N")))
    check_in_range("group_indices", groups, len(weights))
    weights = weights.swapaxes(1, 2) if transB else weights
    rows = widened(x)
    y = xp.empty((*groups.shape, weights.shape[2]), rows.dtype)
    for group in xp.unique(groups).tolist():
        tokens, selections = xp.nonzero(groups == group)
        y[tokens, selections] = rows[tokens] @ widened(weights[group])
    if bias is not None:
        check_shape("bias", bias, len(weights), weights.shape[2])
        y += widened(bias[groups])
    return y.astype(x.dtype, copy=False)


@register("Einsum", since=12)
def einsum(*operands: Array, equation: str) -> Array:
    xp = namespace(operands[0])
    # Only an optimized contraction goes through BLAS.
    y = xp.einsum(equation.replace(" ", ""), *map(widened, operands), optimize=len(operands) > 1)
    return xp.asarray(y).astype(operands[0].dtype, copy=False)


@register("Det", since=11)
def det(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"the input must hold square matrices, not have shape {list(x.shape)}")
    return namespace(x).linalg.det(widened(x)).astype(x.dtype, copy=False)
