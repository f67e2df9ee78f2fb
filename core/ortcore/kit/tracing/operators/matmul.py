"""MatMul and Gemm."""

import itertools
import math

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.kit.operator_rules import fused_matmul_order
from ortcore.kit.shapes import broadcast_shape, broadcasts_to
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import add, check_same_type
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, WIDE_INTEGERS, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

_GEMM_OF_ANY_RANK_SINCE = 29


@register("MatMul", types=(*FLOATS, *WIDE_INTEGERS))
def matmul(
    trace: Trace, a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`alpha * a @ b + bias`, with as much of that in one launch as can be."""
    check_same_type(a, b, bias)
    left, right, shape = _as_batches(trace, trace.view(a), trace.view(b))
    out = trace.empty(shape, a.dtype)
    columns = right.shape[2]
    is_row = (
        bias is not None
        and b.ndim > 1
        and bias.shape[-1:] == (columns,) == (bias.size,)
        and bias.ndim <= len(shape)
    )
    has_bias = trace.multiply_matrices(out, left, right, alpha, bias if is_row else None)
    return out if bias is None or has_bias else add(trace, out, bias)


def _as_batches(trace: Trace, a: View, b: View) -> tuple[View, View, tuple[int, ...]]:
    """Both operands with one batch axis, and the shape of the result."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise Declined(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if math.prod(b.shape[:-2]) == 1:
        rows = math.prod(a.shape[:-1])
        return trace.reshaped(a, 1, rows, depth), trace.reshaped(b, 1, depth, columns), shape
    rows, count = a.shape[-2] if a.ndim > 1 else 1, math.prod(batch)
    left = trace.reshaped(a.broadcast_to((*batch, rows, depth)), count, rows, depth)
    right = trace.reshaped(b.broadcast_to((*batch, depth, columns)), count, depth, columns)
    return left, right, shape


@register("FusedMatMul", domain=MICROSOFT, types=FLOATS)
def fused_matmul(
    trace: Trace,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    left = trace.view(a).transpose(fused_matmul_order(a.ndim, transA, transBatchA))
    right = trace.view(b).transpose(fused_matmul_order(b.ndim, transB, transBatchB))
    return matmul(trace, left, right, alpha=alpha)


@register("Gemm", since=7, types=FLOATS)
def gemm(
    trace: Trace,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    version: int,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if not a.ndim or b.ndim != 2 or (a.ndim != 2 and version < _GEMM_OF_ANY_RANK_SINCE):
        raise Declined(f"the inputs must be matrices, not of shapes {a.shape} and {b.shape}")
    a = trace.view(a).swap_last_axes() if transA and a.ndim > 1 else a
    b = trace.view(b).T if transB else b
    shape = *a.shape[:-1], b.shape[1]
    if c is not None and not broadcasts_to(c.shape, shape):
        raise Declined(f"C has shape {c.shape}, which does not broadcast to {shape}")
    if c is not None and beta != 1:
        c = trace.apply("{0} * {1}", c, beta) if beta else None
    return matmul(trace, a, b, c, alpha)


def _side_by_side(*arrays: Array) -> Array:
    return np.concatenate(arrays, -1)


def projections(trace: Trace, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...] | None:
    """Several `x @ weight + bias` as one matrix multiplication. Weights and biases alternate."""
    weights, biases = parameters[::2], parameters[1::2]
    if not x.ndim or x.shape[-1] != weights[0].shape[0]:
        return None
    weight, bias = (trace.weight(*arrays, arrange=_side_by_side) for arrays in (weights, biases))
    y = trace.view(matmul(trace, x, weight, bias))
    edges = np.cumsum([0, *(part.shape[1] for part in weights)]).tolist()
    return tuple(
        y[(*[slice(None)] * (y.ndim - 1), slice(*pair))] for pair in itertools.pairwise(edges)
    )
