"""MatMulInteger, and the operators that wrap it in scales."""

import functools

import numpy as np

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels import integer_matmul, integer_packing, integer_tiles, quantization
from ortcore_native.kernels.integer_matmul import STEP
from ortcore_native.language import F32, I8, I16, I32, I64, U8, DType, Value, dot
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOAT32, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.block_weights import MISMATCH, tile_tasks
from ortcore_native.operators.matmul import lower_matmul, stored_as
from ortcore_native.operators.quantization import (
    BYTES,
    SCALES,
    dynamic_quantize_linear,
    zero_point_or_zero,
)


def _moved(x: Value, *, by: int, to: DType) -> Value:
    return x.to(to) + by


def _centred(x: Value, zero_point: Value) -> Value:
    return x.to(I32) - zero_point.to(I32)


def _less_left_zero(sums: Value, zero_point: Value, column_sums: Value, *, moved: int) -> Value:
    return sums - (zero_point.to(I32) + moved) * column_sums


def _less_right_zero(sums: Value, zero_point: Value, row_sums: Value, *, centre: int) -> Value:
    return sums - (zero_point.to(I32) - centre) * row_sums


def _centred_sum(total: Value, zero_point: Value, count: Value, *, moved: int) -> Value:
    return total - (zero_point.to(I32) + moved) * count


def _scaled(sums: Value, left: Value, right: Value) -> Value:
    return sums.to(F32) * (left * right)


def _requantized(sums: Value, left: Value, right: Value, scale: Value, zero_point: Value) -> Value:
    return quantization.saturated(sums.to(F32) * (left * right / scale), zero_point)


def _along(p: Program, parameter: Tensor, operand: Tensor, axis: int) -> Tensor:
    """A scale or zero point of one number, or of one for each row (axis -2) or column (-1)."""
    if parameter.size == 1:
        return p.reshape(parameter, ())
    reason = "the shape of a scale or zero point does not match its operand's"
    p.require(operand.rank >= 2 and parameter.rank <= operand.rank, reason)
    if parameter.rank == 1 and axis == -2:
        parameter = p.reshape(parameter, (*parameter.shape, 1))
    wanted = list(operand.shape)
    wanted[-1 if axis == -2 else -2] = 1
    for have, size in zip(reversed(parameter.shape), reversed(wanted)):
        p.require(sizes.either(sizes.equal(have, 1), sizes.equal(have, size)), reason)
    shape = tuple(wanted[-parameter.rank :])
    return parameter if parameter.shape == shape else p.view(parameter).broadcast_to(shape)


def _centre(weights: Array, zero_point: Array | None) -> int:
    """A number near the zero point that can be taken from every weight to leave an int8."""
    if weights.dtype == I8:
        return 0
    wanted = 128 if zero_point is None or not zero_point.size else int(zero_point.mean())
    return min(max(wanted, int(weights.max()) - 127), int(weights.min()) + 128)


def _left_operand(p: Program, a: Tensor, inner: int, dtype: DType, moved: int) -> View:
    """As a matrix with rows of whole steps. What pads them only meets weights of zero."""
    converted = a if a.dtype == dtype else p.map(_moved, a, dtype=dtype, by=moved, to=dtype)
    if inner % STEP == 0:
        return p.rows(converted)
    padded = p.new((*a.shape[:-1], -(-inner // STEP) * STEP), dtype)
    p.copy(converted, padded.sliced(a.rank - 1, 0, inner))
    return p.rows(padded)


def _by_weights(p: Program, a: Tensor, weights: Array, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    inner, columns = weights.shape
    p.same(a.shape[-1], inner, MISMATCH)
    centre = _centre(weights, b_zero.constant)
    form = integer_packing.fastest_form(weights, centre, p.target)
    pack = functools.cache(lambda: integer_packing.packed(weights, centre, form, p.target))

    def part(index: int, dtype: DType) -> View:
        return p.weights([weights], ("int8", centre, index), dtype, lambda: pack()[index])

    *parts, column_sums = (part(*described) for described in enumerate((I8, I64, I64, I32)))
    dtype = I16 if form.is_wide else dot.left_type(p.target)
    moved = {(I8, U8): 128, (U8, I8): -128}.get((a.dtype, dtype), 0)
    left = p.once(("int8", a, inner, dtype), lambda: _left_operand(p, a, inner, dtype, moved))
    (rows, depth), stride = left.shape, left.strides[0]
    shape, tasks = tile_tasks(rows, columns)

    def launch(epilogue: Call) -> None:
        p.launch(
            integer_matmul.by_weights,
            left,
            stride,
            depth,
            parts,
            shape,
            epilogue,
            tasks=tasks,
            work=(sizes.sealed(rows) + 8) * inner * columns // 8,
            scratch=integer_tiles.SCRATCH_BYTES,
            form=form,
        )

    result = p.tiled((*a.shape[:-1], columns), I32, launch)
    if a_zero.constant is None or (a_zero.constant != -moved).any():
        sums = column_sums.restrided((columns,), (1,))
        result = p.map(_less_left_zero, result, a_zero, sums, moved=moved)
    if b_zero.constant is None or (b_zero.constant != centre).any():
        sums = p.new((*a.shape[:-1], 1), I32)
        p.launch(integer_matmul.row_sums, left, stride, inner, sums, tasks=rows, work=left.size)
        count = Constant.of(np.int64(inner).astype(I32))
        centred = p.map(_centred_sum, sums, a_zero, count, moved=moved)
        result = p.map(_less_right_zero, result, b_zero, centred, centre=centre)
    return result


@lowers("MatMulInteger", types={0: BYTES, 1: BYTES})
def matmul_integer(
    p: Program, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right = zero_point_or_zero(p, a_zero, a.dtype), zero_point_or_zero(p, b_zero, b.dtype)
    left, right = _along(p, left, a, -2), _along(p, right, b, -1)
    if b.constant is not None and b.rank == 2 and b.constant.size and a.rank >= max(right.rank, 1):
        return _by_weights(p, a, b.constant, left, right)
    return lower_matmul(
        p, p.map(_centred, a, left, dtype=I32), p.map(_centred, b, right, dtype=I32)
    )


def _scales(p: Program, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> list[Tensor]:
    left, right = _along(p, a_scale, a, -2), _along(p, b_scale, b, -1)
    if (left.rank and b.rank == 1) or (right.rank > 1 and a.rank == 1):
        raise Unsupported("it has scales along an axis, and multiplies by a vector", "shape")
    return [left, right]


@lowers("QLinearMatMul", types={0: BYTES, 1: SCALES, 3: BYTES, 4: SCALES, 6: SCALES, 7: BYTES})
def qlinear_matmul(
    p: Program,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = matmul_integer(p, a, b, a_zero, b_zero)
    scale, zero_point = p.reshape(y_scale, ()), p.reshape(y_zero, ())
    scales = _scales(p, a, b, a_scale, b_scale)
    return p.map(_requantized, sums, *scales, scale, zero_point, dtype=y_zero.dtype)


@lowers(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    types={0: BYTES, 1: BYTES, 2: SCALES, 3: SCALES, 6: SCALES},
)
def matmul_integer_to_float(
    p: Program,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(p, a, b, a_zero, b_zero)
    result = p.map(_scaled, sums, *_scales(p, a, b, a_scale, b_scale), dtype=F32)
    if bias is not None:
        result = p.map(add, result, p.reshape(bias, result.shape[-1:]))
    return stored_as(p, result, a_scale.dtype)


@lowers(
    "DynamicQuantizeMatMul", domain=MICROSOFT, types={0: FLOAT32, 1: BYTES, 2: FLOAT32, 4: FLOAT32}
)
def dynamic_quantize_matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize_linear(p, a)
    return matmul_integer_to_float(p, codes, b, a_scale, b_scale, a_zero, b_zero, bias)
