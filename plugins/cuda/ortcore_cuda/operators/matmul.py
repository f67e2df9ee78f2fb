"""Matrix multiplication, through cuBLASLt where it can and a plain kernel where it cannot."""

import functools
import itertools

from ortcore.plugin import (
    Tensor,
    View,
    is_float,
    present,
    varies,
)
from ortcore_cuda.kernels import source
from ortcore_cuda.native import cublaslt
from ortcore_cuda.native.library import NotSupported, RoutineRefused
from ortcore_cuda.planning.launches import MAX_LIBRARY_BATCH, Call, library_launch, pieces
from ortcore_cuda.planning.trace import Trace

_MAX_SIZE = 2**31 - 1
# cuBLASLt also puts its tiles, of 16 rows or more, on a grid axis that ends at 65,535.
_MAX_ROWS = 16 * MAX_LIBRARY_BATCH


def multiply_matrices(
    trace: Trace, out: View, left: View, right: View, alpha: float, bias: Tensor | None
) -> bool:
    if bias is not None and _by_cublas(trace, out, left, right, alpha, bias):
        return True
    if not _by_cublas(trace, out, left, right, alpha):
        _by_own_kernel(trace, out, left, right, alpha)
    return False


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
        problem = cublaslt.Problem(y.dtype, *sizes, a_layout, b_layout, row is not None, tf32)
        changing = [size for size in (*sizes, *a_layout, *b_layout) if varies(size)]
        routine = library.routine(_at_present_length(problem))
        if routine is None:
            for size in changing:
                int(size)  # The library may take other lengths, so the plan is for this one alone.
            return False
        if changing:
            bind = functools.partial(_bind_for_present_length, library, problem, alpha)
        else:
            bind = functools.partial(library.bind, routine, alpha)
        scratch = trace.scratch(library.max_workspace if changing else routine.workspace)
        launches.append(library_launch(bind, [y, scratch], [a, b, row], changing))
    trace.launches += launches
    return True


def _at_present_length(problem: cublaslt.Problem) -> cublaslt.Problem:
    left, right = (cublaslt.Operand(*map(present, x)) for x in (problem.left, problem.right))
    return cublaslt.Problem(*map(present, problem))._replace(left=left, right=right)


def _bind_for_present_length(
    library: cublaslt.CublasLt, problem: cublaslt.Problem, alpha: float, *addresses: int
) -> Call:
    """The library chooses for each length as it would for a plan of that length alone."""
    if routine := library.routine(_at_present_length(problem)):
        return library.bind(routine, alpha, *addresses)
    raise RoutineRefused(NotSupported("cuBLASLt has no algorithm for this length"), lambda: None)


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
