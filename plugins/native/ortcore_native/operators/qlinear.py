"""ONNX Runtime's operators on codes. Each dequantizes, computes in float32, and quantizes."""

from typing import Any

import onnx_ir as ir

from ortcore_native import functions
from ortcore_native.kernels import quantization
from ortcore_native.language import F32, DType, where
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOAT32, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators import activations, pooling
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.movement import concat
from ortcore_native.operators.quantization import BYTES, zero_point_or_zero
from ortcore_native.operators.reductions import mean
from ortcore_native.operators.softmax import softmax_of_version

_UNARY = {0: BYTES, 1: FLOAT32, 3: FLOAT32}


def _parameters(p: Program, scale: Tensor, zero: Tensor | None, dtype: DType) -> list[Tensor]:
    if scale.dtype != F32:
        raise ValueError("a scale is not float32")
    return [p.reshape(x, ()) for x in (scale, zero_point_or_zero(p, zero, dtype))]


def as_reals(p: Program, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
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
    y = p.map(function, as_reals(p, a, a_scale, a_zero), as_reals(p, b, b_scale, b_zero))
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
    y = p.map(functions.sigmoid, as_reals(p, x, x_scale, x_zero))
    return _codes(p, y, y_scale, y_zero, x.dtype)


@lowers("QLinearLeakyRelu", domain=MICROSOFT, types=_UNARY)
def leaky_relu(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    y = p.map(activations.leaky_relu, as_reals(p, x, x_scale, x_zero), alpha=alpha)
    return _codes(p, y, y_scale, y_zero, x.dtype)


@lowers("QLinearSoftmax", domain=MICROSOFT, types=_UNARY)
def softmax(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Tensor:
    """`opset` is that of the Softmax that it stands for."""
    y = softmax_of_version(p, as_reals(p, x, x_scale, x_zero), axis, opset)
    return _codes(p, y, y_scale, y_zero, x.dtype)


@lowers("QLinearAveragePool", domain=MICROSOFT, types=_UNARY)
def average_pool(
    p: Program,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    if x.rank < 3:
        raise ValueError("its input has no spatial axes")
    image = p.view(x).channels_from_end() if channels_last else x
    y = pooling.average_pool(p, as_reals(p, image, x_scale, x_zero), **attributes)
    y = p.view(y).channels_to_end() if channels_last else y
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
    return _codes(p, mean(p, as_reals(p, x, x_scale, x_zero), axes), y_scale, y_zero, x.dtype)


@lowers("QLinearConcat", domain=MICROSOFT, types={0: FLOAT32, 1: BYTES})
def qlinear_concat(
    p: Program, y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int
) -> Tensor:
    """Each tensor among the `operands` is followed by its scale and zero point."""
    reals = (as_reals(p, *operands[n : n + 3]) for n in range(0, len(operands), 3))
    return concat(p, *(_codes(p, y, y_scale, y_zero, y_zero.dtype) for y in reals), axis=axis)


@lowers("QLinearWhere", domain=MICROSOFT, types={1: BYTES, 4: BYTES})
def qlinear_where(p: Program, condition: Tensor, *operands: Tensor) -> Tensor:
    """The two choices, each with its scale and zero point, and then those of the result."""
    choices = as_reals(p, *operands[:3]), as_reals(p, *operands[3:6])
    y = p.map(where, condition, *choices, dtype=F32)
    return _codes(p, y, operands[6], operands[7], operands[0].dtype)
