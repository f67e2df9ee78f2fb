"""Eight-bit matrix multiplications that are scaled back to floats, and an LSTM made of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, as_scalar, check_broadcasts, check_shape
from ortcore_numpy.arrays import widened
from ortcore_numpy.kernels.contrib.fused import with_bias
from ortcore_numpy.kernels.integer_linear import Centred, centred, integer_matmul, requantize
from ortcore_numpy.kernels.quantization import dequantize_linear, dynamic_quantize_linear
from ortcore_numpy.kernels.recurrent import lstm
from ortcore_numpy.table import MICROSOFT, register
from ortcore_numpy.weights import once_if_constant, register_with_weights


def _integer_sums(a: Array, a_zero: Array | None, b: Centred) -> Array:
    a_zero = None if a_zero is None else as_scalar(a_zero, "the left operand's zero point")
    return integer_matmul(centred(a, a_zero), b)


def _rescaled(total: Array, a_scale: Array, b_scale: Array, bias: Array | None) -> Array:
    scale = widened(a_scale) * widened(b_scale)
    scale = scale.reshape(()) if scale.size == 1 else scale
    check_broadcasts("the scale", scale, total.shape)
    return with_bias(total.astype(np.float32) * scale, bias).astype(b_scale.dtype, copy=False)


@register_with_weights("MatMulIntegerToFloat", centred, at=(1, 5), domain=MICROSOFT)
def matmul_integer_to_float(
    a: Array,
    b: Centred,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    return _rescaled(_integer_sums(a, a_zero, b), a_scale, b_scale, bias)


@register_with_weights("DynamicQuantizeMatMul", centred, at=(1, 3), domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Array, b: Centred, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, a_scale, a_zero = dynamic_quantize_linear(widened(a))
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, bias=bias)


@register("QGemm", domain=MICROSOFT, factory=True)
def bind_quantized_gemm(
    *, node: ir.Node, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Callable[..., Array]:
    columns = once_if_constant(centred, node, 3, 5)

    def quantized_gemm(
        a: Array,
        a_scale: Array,
        a_zero: Array,
        b: Array,
        b_scale: Array,
        b_zero: Array,
        c: Array | None = None,
        y_scale: Array | None = None,
        y_zero: Array | None = None,
    ) -> Array:
        """The result is float32 unless it has a scale."""
        check_shape("A", a, "rows", "columns")
        check_shape("B", b, "rows", "columns")
        total = _integer_sums(a.T if transA else a, a_zero, columns(b.T if transB else b, b_zero))
        if c is not None:
            check_broadcasts("C", c, total.shape)
            total += c
        if y_scale is None or y_zero is None:
            return _rescaled(total, alpha * a_scale, b_scale, None)
        return requantize(total, alpha * a_scale * b_scale / y_scale, y_zero)

    return quantized_gemm


def _rounded(x: Array) -> Array:
    """`x` after dynamic quantization to eight bits."""
    return dequantize_linear(*dynamic_quantize_linear(x))


def _recurrent_weights(codes: Array, scale: Array, zero_point: Array) -> Array:
    """LSTM's W or R, from its transpose. Each direction, or each of its columns, has a scale."""
    check_shape("a weight", codes, "directions", "inputs", "4 * hidden_size")
    scale, zero_point = (p.reshape(len(codes), 1, -1) for p in (scale, zero_point))
    return (centred(codes, zero_point).values * scale).swapaxes(1, 2)


@register("DynamicQuantizeLSTM", domain=MICROSOFT, factory=True)
def bind_dynamic_quantize_lstm(
    *,
    node: ir.Node,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Callable[..., tuple[Array, ...]]:
    input_weights = once_if_constant(_recurrent_weights, node, 1, 8, 9)
    state_weights = once_if_constant(_recurrent_weights, node, 2, 10, 11)

    def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *rest: Any) -> tuple[Array, ...]:
        """The input is quantized once, and the hidden state at every step."""
        *optional, w_scale, w_zero, r_scale, r_zero = rest
        return lstm(
            _rounded(x),
            input_weights(w, w_scale, w_zero),
            state_weights(r, r_scale, r_zero),
            *optional,
            fed_back=_rounded,
            activation_alpha=activation_alpha,
            activation_beta=activation_beta,
            activations=activations,
            clip=clip,
            direction=direction,
            hidden_size=hidden_size,
            input_forget=input_forget,
        )

    return dynamic_quantize_lstm
