"""MatMul and Gemm, through cuBLASLt where it can and a plain kernel where it cannot."""

import functools
import itertools
import math

import numpy as np

from ortcore.plugin import Array, Declined, View, broadcasts_to
from ortcore_cuda.kernels import is_float, source
from ortcore_cuda.native import cublaslt
from ortcore_cuda.operators.elementwise import add, check_same_type
from ortcore_cuda.operators.table import FLOATS, MICROSOFT, WIDE_INTEGERS, register
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.launches import MAX_LIBRARY_BATCH, library_launch, pieces
from ortcore_cuda.planning.trace import Trace
from ortcore_numpy.operands import fused_matmul_order

_MAX_SIZE = 2**31 - 1
# cuBLASLt also puts its tiles, of 16 rows or more, on a grid axis that ends at 65,535.
_MAX_ROWS = 16 * MAX_LIBRARY_BATCH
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
    if is_row and _by_cublas(trace, out, left, right, alpha, bias):
        return out
    if not _by_cublas(trace, out, left, right, alpha):
        _by_own_kernel(trace, out, left, right, alpha)
    return out if bias is None else add(trace, out, bias)


def _as_batches(trace: Trace, a: View, b: View) -> tuple[View, View, tuple[int, ...]]:
    """Both operands with one batch axis, and the shape of the result."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise Declined(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if math.prod(b.shape[:-2]) == 1:
        rows = math.prod(a.shape[:-1])
        return trace.reshaped(a, 1, rows, depth), trace.reshaped(b, 1, depth, columns), shape
    rows, count = a.shape[-2] if a.ndim > 1 else 1, math.prod(batch)
    left = trace.reshaped(a.broadcast_to((*batch, rows, depth)), count, rows, depth)
    right = trace.reshaped(b.broadcast_to((*batch, depth, columns)), count, depth, columns)
    return left, right, shape


def _operand(trace: Trace, view: View) -> tuple[View, cublaslt.Operand]:
    """The matrices as they lie if the library can read them so, and otherwise a packed copy."""
    (count, rows, columns), (batch_stride, row_stride, column_stride) = view.shape, view.strides
    batch_stride = batch_stride if count > 1 else 0
    for is_column_major, lines, pitch, length, step in (
        (False, rows, row_stride, columns, column_stride),
        (True, columns, column_stride, rows, row_stride),
    ):
        pitch = pitch if lines > 1 else length
        if (step == 1 or length == 1) and length <= pitch <= _MAX_SIZE and batch_stride >= 0:
            return view, cublaslt.Operand(is_column_major, pitch, batch_stride, view.alignment)
    return _operand(trace, trace.copy(view))


def _by_cublas(
    trace: Trace, out: View, left: View, right: View, alpha: float, bias: Tensor | None = None
) -> bool:
    (count, rows, depth), columns = left.shape, right.shape[2]
    fits = all(0 < size <= _MAX_SIZE for size in (count, rows, columns, depth))
    # With an alpha of 0 the library does not read the operands, and would miss a NaN.
    if not is_float(out.dtype) or not fits or not alpha:
        return False
    library, tf32 = trace.gpu.cublas, trace.gpu.options.use_tf32
    row = None if bias is None else trace.packed(bias, alignment=cublaslt.ALIGNMENT)
    launches = []
    # A piece of the result must be packed, so only a single matrix is cut by rows.
    for batch, band in itertools.product(
        pieces(count, MAX_LIBRARY_BATCH), pieces(rows, _MAX_ROWS if count == 1 else rows)
    ):
        y = out.reshape(count, rows, columns)[batch, band]
        a, a_layout = _operand(trace, left[batch, band])
        b, b_layout = _operand(trace, right[batch, ...])
        sizes = y.shape[0], y.shape[1], columns, depth
        routine = library.routine(
            cublaslt.Problem(y.dtype, *sizes, a_layout, b_layout, row is not None, tf32)
        )
        if routine is None:
            return False
        bind = functools.partial(library.bind, routine, alpha)
        launches.append(library_launch(bind, [y, trace.scratch(routine.workspace)], [a, b, row]))
    trace.launches += launches
    return True


def _by_own_kernel(trace: Trace, out: View, left: View, right: View, alpha: float) -> None:
    trace.for_each(
        source("matmul", T=out.dtype),
        out=out,
        left=left,
        right=right,
        left_strides=left.strides,
        right_strides=right.strides,
        items=out.size,
        rows=left.shape[1],
        columns=right.shape[2],
        depth=left.shape[2],
        alpha=alpha,
    )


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
