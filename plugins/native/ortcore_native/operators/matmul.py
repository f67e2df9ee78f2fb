"""MatMul and Gemm."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_native.kernels import matmul, packing
from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, TASK_ROWS, Tile
from ortcore_native.language import DType, Value, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import regrouped_matrices
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Shape, Tensor, View, merged_axes
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.movement import product
from ortcore_native.operators.products import (
    Left,
    density_of,
    launch_product,
    packed_panels,
    work_of,
)
from ortcore_native.operators.sparse import sparse_product

_T = ir.DataType
_TYPES = FLOATS | {_T.INT32, _T.INT64, _T.UINT32, _T.UINT64}
_MISMATCH = "its operands' inner sizes differ"


def _unchanged(x: Value) -> Value:
    return x


def stored_as(p: Program, x: Tensor, dtype: DType) -> Tensor:
    """Between a 16-bit float and the float32 that it is computed in."""
    return x if x.dtype == dtype else p.map(_unchanged, x, dtype=dtype)


def task_count(rows: Dim, columns: Dim) -> Dim:
    return sizes.ceil_div(rows, TASK_ROWS) * sizes.ceil_div(columns, TASK_COLUMNS)


def multiplier(left: View, stored: DType) -> Call:
    return Call(matmul.rows_by_panel, [left.strides[-2]], {"dtype": left.dtype, "stored": stored})


def by_weights(p: Program, a: Tensor, weights: Array, *, transposed: bool = False) -> Tensor:
    """`a` times a constant matrix. A 16-bit result is left as float32."""
    matrix = weights.T if transposed else weights
    inner, columns = matrix.shape
    p.same(a.shape[-1], inner, _MISMATCH)
    if result := sparse_product(p, a, matrix):
        return result
    dtype = computed_in(a.dtype)
    tile, stored = Tile.of(p.target, dtype), packing.narrowest(matrix)
    make = functools.partial(packing.panels, matrix, tile, stored)
    packed = p.weights([weights], ("panels", transposed), stored, make)
    left = Left.of(p.rows(stored_as(p, a, dtype)))
    launch = functools.partial(launch_product, p, left, packed, tile, 1, columns)
    p.fused["matrices of float32 weights held in 16 bits, exactly"] += stored != weights.dtype
    return p.tiled((*a.shape[:-1], columns), dtype, launch)


def _unmerged(p: Program, batch: Shape, *operands: Tensor) -> tuple[Shape, Sequence[Tensor]]:
    """The leading axes and the operands before a Reshape merged heads, which saves its copy."""
    if all(x.shape[:-2] == batch for x in operands):
        for source in filter(None, map(regrouped_matrices, operands)):
            if product(leading := source.shape[:-2]) == product(batch):
                return leading, [p.reshape(x, (*leading, *x.shape[-2:])) for x in operands]
    return batch, operands


def _launch_batched(p: Program, left: View, right: View, epilogue: Call, *, when: Dim = 1) -> None:
    """The operands have the same leading axes, and the left one has dense rows."""
    *leading, rows, inner = left.shape
    columns = right.shape[-1]
    merged, (a_steps, b_steps) = merged_axes(tuple(leading), left.strides, right.strides)
    p.launch(
        matmul.batched,
        left,
        [*a_steps, *left.strides[-2:]],
        right,
        [*b_steps, *right.strides[-2:]],
        [*merged, rows, inner, columns],
        multiplier(left, left.dtype),
        epilogue,
        tasks=product(leading) * task_count(rows, columns) * when,
        work=product(leading) * work_of(rows, inner, columns),
        scratch=(TASK_ROWS + DEPTH) * TASK_COLUMNS * left.dtype.itemsize,
        dense_along=density_of(right),
    )


def _by_matrix(p: Program, a: Tensor, b: Tensor) -> Tensor:
    """`a` times one matrix, which is packed beforehand if several tasks would each pack it."""
    dtype = computed_in(a.dtype)
    left, right = p.rows(stored_as(p, a, dtype)), p.view(stored_as(p, b, dtype))
    inner, columns = p.same(a.shape[-1], b.shape[0], _MISMATCH), b.shape[1]
    left = left.restrided([left.shape[0], inner], left.strides)
    is_tall, tile = sizes.less(TASK_ROWS, left.shape[0]), Tile.of(p.target, dtype)

    def launch(epilogue: Call) -> None:
        if is_tall != 1:
            _launch_batched(p, left, right, epilogue, when=1 - is_tall)
        if is_tall != 0:
            matrices = right.restrided([1, inner, columns], [0, *right.strides])
            panels = packed_panels(p, matrices, tile, when=is_tall)
            launch_product(p, Left.of(left), panels, tile, 1, columns, epilogue, when=is_tall)

    return p.tiled((*a.shape[:-1], columns), dtype, launch)


def batched(p: Program, a: Tensor, b: Tensor) -> Tensor:
    """Both have two axes or more. A 16-bit result is left as float32."""
    if b.rank == 2:
        return _by_matrix(p, a, b)
    dtype = computed_in(a.dtype)
    p.same(a.shape[-1], b.shape[-2], _MISMATCH)
    batch = p.broadcast(a.shape[:-2], b.shape[:-2])
    leading, operands = _unmerged(p, batch, a, b)
    left, right = (p.view(stored_as(p, x, dtype)) for x in operands)
    if left.strides[-1] != 1:
        left = p.packed(left)
    left, right = (x.broadcast_to((*leading, *x.shape[-2:])) for x in (left, right))
    launch = functools.partial(_launch_batched, p, left, right)
    return p.tiled((*batch, a.shape[-2], b.shape[-1]), dtype, launch)


@lowers("MatMul", types=_TYPES)
def lower_matmul(p: Program, a: Tensor, b: Tensor) -> Tensor:
    return stored_as(p, unrounded_matmul(p, a, b), a.dtype)


def unrounded_matmul(p: Program, a: Tensor, b: Tensor) -> Tensor:
    if not a.rank or not b.rank:
        raise ValueError("a scalar cannot be multiplied as a matrix")
    if b.constant is not None and b.rank == 2:
        return by_weights(p, a, b.constant)
    left = p.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = p.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    result = batched(p, left, right)
    *batch, rows, columns = result.shape
    return p.reshape(result, [*batch, *[rows][: a.rank - 1], *[columns][: b.rank - 1]])


@lowers("Gemm", since=7, types=FLOATS)
def gemm(p: Program, a: Tensor, b: Tensor, c: Tensor | None = None, **given: Any) -> Tensor:
    return stored_as(p, unrounded_gemm(p, a, b, c, **given), a.dtype)


def unrounded_gemm(
    p: Program,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise ValueError("its operands are not matrices")
    left = p.view(a).transposed((1, 0)) if transA else a
    if b.constant is not None:
        result = by_weights(p, left, b.constant, transposed=bool(transB))
    else:
        result = batched(p, left, p.view(b).transposed((1, 0)) if transB else b)
    shape = result.shape
    if alpha != 1:
        result = p.map(multiply, result, alpha)
    if c is not None and beta != 0:
        if c.rank > 2:
            raise ValueError("its bias has more than two axes")
        for size, wanted in zip(reversed(c.shape), reversed(shape)):
            fits = sizes.either(sizes.equal(size, 1), sizes.equal(size, wanted))
            p.require(fits, "its bias does not broadcast to the result")
        bias = stored_as(p, c, result.dtype)
        bias = bias if beta == 1 else p.map(multiply, bias, beta)
        result = p.map(
            add, result, bias if c.constant is not None else p.view(bias).broadcast_to(shape)
        )
    return result
