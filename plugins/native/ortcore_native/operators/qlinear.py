"""ONNX Runtime's operators on codes. Each dequantizes, computes in float32, and quantizes."""

import onnx_ir as ir

from ortcore_native import functions
from ortcore_native.kernels import quantization
from ortcore_native.language import F32, DType
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOAT32, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.movement import concat
from ortcore_native.operators.quantization import BYTES, zero_point_or_zero
from ortcore_native.operators.reductions import mean

_UNARY = {0: BYTES, 1: FLOAT32, 3: FLOAT32}


def _parameters(p: Program, scale: Tensor, zero: Tensor | None, dtype: DType) -> list[Tensor]:
    if scale.dtype != F32:
        raise ValueError("a scale is not float32")
    return [p.reshape(x, ()) for x in (scale, zero_point_or_zero(p, zero, dtype))]


def _real(p: Program, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return p.map(quantization.dequantized, x, *_parameters(p, scale, zero, x.dtype), dtype=F32)


def _codes(p: Program, y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    parameters = _parameters(p, scale, zero, dtype)
    return p.map(quantization.quantized, y, *parameters, dtype=dtype, precision=F32)


@lowers("QLinearAdd", "QLinearMul", domain=MICROSOFT, types={0: BYTES, 3: BYTES})
def binary(
    p: Program,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    node: ir.Node,
) -> Tensor:
    function = add if node.op_type == "QLinearAdd" else multiply
    y = p.map(function, _real(p, a, a_scale, a_zero), _real(p, b, b_scale, b_zero))
    return _codes(p, y, y_scale, y_zero, a.dtype)


@lowers("QLinearSigmoid", domain=MICROSOFT, types=_UNARY)
def sigmoid(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    y = p.map(functions.sigmoid, _real(p, x, x_scale, x_zero))
    return _codes(p, y, y_scale, y_zero, x.dtype)


@lowers("QLinearGlobalAveragePool", domain=MICROSOFT, types=_UNARY)
def global_average_pool(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    if x.rank < 3:
        raise ValueError("its input has no spatial axes")
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _codes(p, mean(p, _real(p, x, x_scale, x_zero), axes), y_scale, y_zero, x.dtype)


@lowers("QLinearConcat", domain=MICROSOFT, types={0: FLOAT32, 1: BYTES})
def qlinear_concat(
    p: Program, y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int
) -> Tensor:
    """Each tensor among the `operands` is followed by its scale and zero point."""
    reals = (_real(p, *operands[n : n + 3]) for n in range(0, len(operands), 3))
    return concat(p, *(_codes(p, y, y_scale, y_zero, y_zero.dtype) for y in reals), axis=axis)
