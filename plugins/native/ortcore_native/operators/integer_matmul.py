"""MatMulInteger, and the operators that wrap it in scales."""

import math

from ortcore.plugin import Unsupported
from ortcore_native.language import F32, I32
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOAT32, FUSED, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators import integer_products as products
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.block_weights import MISMATCH
from ortcore_native.operators.casts import cast
from ortcore_native.operators.matmul import lower_matmul, stored_as
from ortcore_native.operators.quantization import (
    BYTES,
    SCALES,
    dynamic_quantize_linear,
    rescaled,
    zero_point_or_zero,
)

# So many products of 8-bit integers less their zero points add up exactly in float32.
_EXACT_TERMS = 2**24 // 255**2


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


def by_packed(
    p: Program, a: Tensor, weights: products.Weights, a_zero: Tensor, bias: Tensor | None = None
) -> Tensor:
    p.same(a.shape[-1], weights.inner, MISMATCH)
    dtype = weights.left_type(p)
    left = p.once(("int8", a, dtype), lambda: products.converted_codes(p, a, dtype))
    zero = products.converted_codes(p, a_zero, dtype)
    sums = p.tiled((*a.shape[:-1], weights.columns), I32, products.by_rows(p, left, weights))
    return products.offset_sums(p, sums, zero, weights.totals, bias)


def integer_sums(
    p: Program,
    a: Tensor,
    b: Tensor,
    zeros: tuple[Tensor | None, Tensor | None],
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """If `transposed`, `b` is a matrix that is to be. The bias must broadcast to the result."""
    source = b.constant
    if transposed:
        b = p.view(b).transposed((1, 0)) if source is None else Constant.of(source.T)
    a_zero = _along(p, zero_point_or_zero(p, zeros[0], a.dtype), a, -2)
    b_zero = _along(p, zero_point_or_zero(p, zeros[1], b.dtype), b, -1)
    is_packable = b.rank == 2 and b.size != 0 and a.rank >= max(b_zero.rank, 1)
    if source is not None and b_zero.constant is not None and is_packable:
        matrix = source.T if transposed else source
        weights = products.constant_weights(
            p, [source], transposed, lambda: matrix, b_zero.constant, rows=math.prod(a.shape[:-1])
        )
        return by_packed(p, a, weights, a_zero, bias)
    dtype = F32 if a.rank and sizes.at_most(a.shape[-1], _EXACT_TERMS) else I32
    factors = (products.centred(p, *operand, dtype) for operand in ((a, a_zero), (b, b_zero)))
    sums = cast(p, lower_matmul(p, *factors), I32)
    return sums if bias is None else p.map(add, sums, bias)


@lowers("MatMulInteger", types={0: BYTES, 1: BYTES})
def matmul_integer(
    p: Program, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_sums(p, a, b, (a_zero, b_zero))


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
    left, right = _scales(p, a, b, a_scale, b_scale)
    return rescaled(p, sums, left, right, y_scale, y_zero)


@lowers("QuantizedMatMul", domain=FUSED)
def quantized_matmul(
    p: Program,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    transB: int = 0,
) -> Tensor:
    """By a matrix. The bias is int32. With no `y_scale`, the result and `addend` are float32."""
    sums = integer_sums(p, a, b, (a_zero, b_zero), bias, transposed=bool(transB))
    right = _along(p, b_scale, Tensor(b.dtype, b.shape[::-1]) if transB else b, -1)
    y = rescaled(p, sums, p.reshape(a_scale, ()), right, y_scale, y_zero)
    return y if addend is None else p.map(add, y, addend)


@lowers("QGemm", domain=MICROSOFT, types={0: BYTES, 1: FLOAT32, 3: BYTES, 4: FLOAT32, 7: FLOAT32})
def quantized_gemm(
    p: Program,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if (a.rank, b.rank) != (2, 2) or (c is not None and c.rank > 2):
        raise ValueError("its operands are not matrices")
    a = p.view(a).transposed((1, 0)) if transA else a
    shape = a.shape[0], b.shape[0 if transB else 1]
    if c is not None and c.shape != shape[2 - c.rank :]:
        for size, wanted in zip(reversed(c.shape), reversed(shape)):
            fits = sizes.either(sizes.equal(size, 1), sizes.equal(size, wanted))
            p.require(fits, "its bias does not broadcast to the result")
        c = p.view(c).broadcast_to(shape)
    a_scale = a_scale if alpha == 1 else p.map(multiply, a_scale, alpha)
    left = a, a_scale, p.reshape(a_zero, ())
    return quantized_matmul(p, *left, b, b_scale, b_zero, y_scale, y_zero, c, transB=transB)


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
    result = rescaled(p, sums, *_scales(p, a, b, a_scale, b_scale))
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
