"""Operators on quantized tensors. Integer sums are made in float32, which holds 24 bits."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortcore_openvino.building import shapes
from ortcore_openvino.building.numbers import forbid_large, whole
from ortcore_openvino.building.tensor import FLOAT, Tensor, op
from ortcore_openvino.lowerings.compressed import byte_matmul
from ortcore_openvino.lowerings.convolution import CHECK_CONVOLUTION, convolution
from ortcore_openvino.lowerings.matmul import matmul
from ortcore_openvino.lowerings.quantization import (
    aligned,
    centred,
    dequantize,
    dynamic_quantize,
    output_type,
    quantized,
    rescaled,
    saturate,
)
from ortcore_openvino.lowerings.reductions import mean
from ortcore_openvino.table import BYTES, FLOATS, MICROSOFT, all_of, lowers, ranks

_FLOAT = {ir.DataType.FLOAT}


def _one(parameter: Tensor | None) -> Any:
    return parameter and shapes.reshape(parameter, [])


def _per_row(parameter: Tensor | None) -> Any:
    """A vector of parameters for the left matrix has an entry for each row."""
    if parameter is None or parameter.rank != 1:
        return parameter
    return shapes.reshape(parameter, [] if parameter.dims == (1,) else [-1, 1])


def _as_integers(sums: Tensor, node: ir.Node, reach: Callable[[], Tensor]) -> Tensor:
    """`reach` gives the sums of the terms' absolute values, which bound every partial sum."""
    output = node.outputs[0]
    # What only becomes a float again may be rounded.
    if output.is_graph_output() or not all(map(_casts_to_float, output.consumers())):
        forbid_large(reach())
    result = whole(sums)
    result.as_floats = sums
    return result


def _casts_to_float(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.outputs[0].dtype in FLOATS


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    a_zero = _per_row(a_zero)
    return byte_matmul(a, b, a_zero, b_zero) or matmul(centred(a, a_zero), centred(b, b_zero))


_MATRICES = all_of(ranks(2), ranks(2, position=1))


@lowers("MatMulInteger", types={0: BYTES, 1: BYTES}, check=_MATRICES)
def matmul_integer(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    *,
    node: ir.Node,
) -> Tensor:
    def reach() -> Tensor:
        return matmul(op("Abs", centred(a, _per_row(a_zero))), op("Abs", centred(b, b_zero)))

    return _as_integers(integer_matmul(a, b, a_zero, b_zero), node, reach)


def _centred_pair(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None
) -> tuple[Tensor, Tensor]:
    return centred(x, _one(x_zero)), centred(w, w_zero and aligned(w_zero, w, 0))


@lowers("ConvInteger", types={0: BYTES, 1: BYTES}, check=CHECK_CONVOLUTION)
def convolution_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    node: ir.Node,
    **given: Any,
) -> Tensor:
    x, w = _centred_pair(x, w, x_zero, w_zero)
    sums = convolution(x, w, **given)
    return _as_integers(sums, node, lambda: convolution(op("Abs", x), op("Abs", w), **given))


@lowers("QLinearMatMul", types={0: BYTES, 1: _FLOAT, 3: BYTES}, check=ranks(2))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    node: ir.Node,
) -> Tensor:
    a_scale, y_scale, y_zero = map(_per_row, (a_scale, y_scale, y_zero))
    if a.state.choices.static_int8:
        reals = matmul(rescaled(a, _per_row(a_zero), a_scale), rescaled(b, b_zero, b_scale))
        return quantized(reals, y_scale, y_zero, output_type(node))
    sums = integer_matmul(a, b, a_zero, b_zero)
    return saturate(sums * (a_scale * b_scale / y_scale), y_zero, output_type(node))


@lowers("QLinearConv", types={0: BYTES, 3: BYTES}, check=CHECK_CONVOLUTION)
def qlinear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    **given: Any,
) -> Tensor:
    x_scale, y_scale, y_zero = map(_one, (x_scale, y_scale, y_zero))
    if x.state.choices.static_int8:
        bias = bias and bias.to(FLOAT) * (w_scale * x_scale)
        weights = dequantize(w, w_scale, w_zero, axis=0)
        reals = convolution(_real(x, x_scale, x_zero), weights, bias, **given)
        return quantized(reals, y_scale, y_zero, output_type(node))
    sums = convolution(*_centred_pair(x, w, x_zero, w_zero), **given)
    sums = sums + aligned(bias, sums, 1).to(FLOAT) if bias else sums
    factor = aligned(w_scale, sums, 1) * x_scale / y_scale
    return saturate(sums * factor, y_zero, output_type(node))


@lowers("MatMulIntegerToFloat", domain=MICROSOFT, types={0: BYTES, 1: BYTES}, check=_MATRICES)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = integer_matmul(a, b, _one(a_zero), b_zero) * (a_scale * b_scale)
    return result + bias if bias else result


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT, types={0: _FLOAT, 1: BYTES}, check=_MATRICES)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowers("QGemm", domain=MICROSOFT, types={0: BYTES, 3: BYTES}, check=ranks(2, 2))
def quantized_gemm(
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
    node: ir.Node,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    columns = centred(b, aligned(b_zero, b, 0 if transB else 1))
    sums = matmul(centred(a, _one(a_zero)), columns, bool(transA), bool(transB))
    sums, factor = sums + c.to(FLOAT) if c else sums, _one(a_scale) * alpha * b_scale
    if y_scale is None or y_zero is None:
        return sums * factor
    return saturate(sums * (factor / _one(y_scale)), _one(y_zero), output_type(node))


def _real(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return rescaled(x, _one(zero_point), _one(scale))


def _requantized(y: Tensor, node: ir.Node, parameters: Sequence[Any]) -> Tensor:
    scale, zero_point = [*parameters, None][:2]
    return quantized(y, _one(scale), _one(zero_point), output_type(node))


@lowers("QLinearAdd", "QLinearMul", domain=MICROSOFT, types=BYTES)
def qlinear_binary(*operands: Any, node: ir.Node) -> Tensor:
    combine = operator.add if node.op_type == "QLinearAdd" else operator.mul
    return _requantized(combine(_real(*operands[:3]), _real(*operands[3:6])), node, operands[6:])


@lowers("QLinearSigmoid", domain=MICROSOFT, types=BYTES)
def qlinear_sigmoid(*operands: Any, node: ir.Node) -> Tensor:
    return _requantized(op("Sigmoid", _real(*operands[:3])), node, operands[3:])


@lowers("QLinearGlobalAveragePool", domain=MICROSOFT, types=BYTES, check=ranks(3))
def qlinear_global_average_pool(*operands: Any, node: ir.Node, channels_last: int = 0) -> Tensor:
    x = _real(*operands[:3])
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _requantized(mean(x, list(axes), True), node, operands[3:])


@lowers("QLinearConcat", domain=MICROSOFT, types={1: BYTES})
def qlinear_concat(*operands: Any, node: ir.Node, axis: int) -> Tensor:
    parts = [_real(*operands[start : start + 3]) for start in range(2, len(operands), 3)]
    return _requantized(shapes.concat(parts, parts[0].axis(axis)), node, operands[:2])
