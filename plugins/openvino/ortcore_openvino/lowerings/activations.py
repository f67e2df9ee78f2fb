"""Activation functions."""

import math

import numpy as np
import onnx_ir as ir

from ortcore_openvino.building.checks import assume_finite, bounded
from ortcore_openvino.building.magnitudes import MODERATE
from ortcore_openvino.building.numbers import keeping_nan
from ortcore_openvino.building.shapes import reshape, shape_of
from ortcore_openvino.building.tensor import Tensor, barrier, fusible, maximum, minimum, op, where
from ortcore_openvino.lowerings.binary import extreme
from ortcore_openvino.lowerings.movement import flatten
from ortcore_openvino.lowerings.unary import (
    EXP_SAFE_UP_TO,
    SERIES_UP_TO,
    expm1,
    small_exp,
    small_expm1,
    small_log1p,
)
from ortcore_openvino.lowerings.windows import follows_convolution
from ortcore_openvino.table import FLOATS, MICROSOFT, NUMBERS, lowers, only

_FLOAT_MAX = float(np.finfo(np.float32).max)
_MISH_SATURATES = 20


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    result = keeping_nan(op("Clamp", x, min=float(low), max=float(high)), x)
    widest = max(-low, high)
    if x.non_finite and widest > MODERATE:
        return result
    return bounded(result, widest if x.non_finite else min(max(x.peak, low, -high), widest), x)


@lowers("Relu", since=6, types=NUMBERS)
def relu(x: Tensor) -> Tensor:
    if not x.is_float:
        return extreme(maximum, max, x, x.constant(0))
    # Convolutions fuse Relu as a multiplication by zero, which makes NaN of minus infinity.
    return op("Relu", x) if assume_finite(x) else where(x < 0, 0, x)


@lowers("Clip", since=6, until=10, types=FLOATS)
def clip_by_attributes(x: Tensor, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX) -> Tensor:
    return clip(x, x.constant(min), x.constant(max))


@lowers("Clip", since=11, types=NUMBERS)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if x.is_float:  # A bound that is left out is the largest finite number.
        low, high = low or x.constant(-_FLOAT_MAX), high or x.constant(_FLOAT_MAX)
    if x.is_float and low and high and low.data is not None and high.data is not None:
        limits = float(low.data.item()), float(high.data.item())
        if -math.inf < limits[0] <= limits[1] < math.inf:
            return clamp(x, *limits)
    if low:
        x = extreme(maximum, max, x, reshape(low, []))
    return extreme(minimum, min, x, reshape(high, [])) if high else x


@lowers("Sigmoid", since=6, types=FLOATS)
def sigmoid(x: Tensor, *, node: ir.Node | None = None) -> Tensor:
    """`node` is None for the activation of a fused operator."""
    # OpenVINO takes x * Sigmoid(x * factor) for a Swish, which has no kernel for a hidden factor.
    is_product = x.port.get_node().get_type_name() == "Multiply"
    result = op("Sigmoid", barrier(x) if is_product else x)
    if node is None or any(reader.op_type != "Mul" for reader in node.outputs[0].consumers()):
        # The kernel gives zero below -87. That is harmless before Mul, but not before Log.
        result = where(x < -EXP_SAFE_UP_TO, small_exp(minimum(x, 0)), result)
    return bounded(keeping_nan(result, x), 1, x)


@lowers("LeakyRelu", since=6, types=FLOATS)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    if x.rank and assume_finite(x):
        return op("PRelu", x, x.constant([alpha]))
    return where(x < 0, x * alpha, x)


@lowers("PRelu", since=7, types=FLOATS)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    # OpenVINO reads slopes along what it takes for the channels, which are last after a MatMul.
    if slope.data is not None and slope.rank <= x.rank and x.rank > 2 and assume_finite(x):
        sizes = (1,) * (x.rank - slope.rank) + slope.data.shape
        if slope.data.size == sizes[1] and (sizes[1] == 1 or follows_convolution(x)):
            return op("PRelu", x, reshape(slope, sizes))
    return reshape(where(x < 0, x * slope, x), shape_of(x))


@lowers("Elu", since=6, types=FLOATS)
def elu(x: Tensor, *, alpha: float) -> Tensor:
    # The kernel subtracts 1 from the exponential, which leaves no digits near zero.
    is_near = (x <= 0) & (x > -SERIES_UP_TO)
    result = where(is_near, small_expm1(x) * alpha, op("Elu", x, alpha=alpha))
    return _within(keeping_nan(result, x), x, abs(alpha))


def _within(result: Tensor, x: Tensor, margin: float) -> Tensor:
    return result if x.non_finite else bounded(result, x.peak + margin, x)


@lowers("Celu", types=FLOATS)
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > 0, x, expm1(x / alpha) * alpha)


@lowers("Shrink", types=FLOATS)
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


@lowers("Selu", since=6, types=FLOATS)
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@lowers("HardSigmoid", since=6, types=FLOATS)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


@lowers("HardSwish", types=FLOATS)
def hard_swish(x: Tensor) -> Tensor:
    return op("HSwish", x)


@lowers("Softplus", types=FLOATS)
def softplus(x: Tensor) -> Tensor:
    # The kernel adds 1 to the exponential, which loses the digits of a small one.
    power = small_exp(minimum(x, 0))
    result = where(power < SERIES_UP_TO, small_log1p(power), op("SoftPlus", x))
    return _within(keeping_nan(result, x), x, 1)


@lowers("Softsign", types=FLOATS)
def softsign(x: Tensor) -> Tensor:
    return x / (op("Abs", x) + 1)


@lowers("Mish", types=FLOATS)
def mish(x: Tensor) -> Tensor:
    """tanh(softplus(x)) as one fraction, which keeps its digits where OpenVINO's does not."""
    power = small_exp(minimum(x, _MISH_SATURATES))
    above = power * (power + 2)
    return _within(x * (above / (above + 2)), x, 0)


@lowers("Swish", types=FLOATS)
@lowers("QuickGelu", domain=MICROSOFT, types=FLOATS)
def swish(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return op("Swish", x) if alpha == 1 else x * op("Sigmoid", x * fusible(x.constant(alpha)))


@lowers("ThresholdedRelu", types=FLOATS)
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > alpha, x, 0)


@lowers("Gelu", types=FLOATS, check=only(approximate=("none", "tanh")))
@lowers("Gelu", domain=MICROSOFT, types=FLOATS)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    choices = x.state.choices
    # After an int8 MatMul it is not fused anyway, and for fixed shapes Erf is the faster kernel.
    if choices.avx2_floats or (choices.dynamic_codes and None not in x.dims):
        result = _spelled_gelu(x, approximate)
    else:
        result = op("Gelu", x, approximation_mode="TANH" if approximate == "tanh" else "ERF")
    # The kernel gives NaN for infinity, and overflows just below it.
    return result if assume_finite(x) else where(x > 10, x, result)


def _spelled_gelu(x: Tensor, approximate: str) -> Tensor:
    """In forms that OpenVINO does not recognize, and so does not fuse into the MatMul before."""
    if approximate == "tanh":
        slope = math.sqrt(8 / math.pi)
        return x * op("Sigmoid", x * (x * x * (0.044715 * slope) + slope))
    half = x * 0.5
    return half * op("Erf", x * math.sqrt(0.5)) + half


@lowers("BiasGelu", domain=MICROSOFT, types=FLOATS)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@lowers("FastGelu", domain=MICROSOFT, types=FLOATS)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x + bias if bias else x, approximate="tanh")


def softmax_along(x: Tensor, axis: int, name: str = "Softmax") -> Tensor:
    result = op(name, x, axis=x.axis(axis))
    if not assume_finite(x):
        # NaN spoils its whole row, where OpenVINO keeps it to one element.
        bad = op("ReduceLogicalOr", ~(x < math.inf), [x.axis(axis)], keep_dims=True)
        result = where(bad, np.nan, result)
    return bounded(result, 1, x) if name == "Softmax" else result


@lowers("Softmax", "LogSoftmax", types=FLOATS)
def softmax(x: Tensor, *, axis: int, node: ir.Node, version: int) -> Tensor:
    axis = x.axis(axis)
    if version >= 13 or axis == x.rank - 1:
        return softmax_along(x, axis, node.op_type)
    return reshape(softmax_along(flatten(x, axis=axis), 1, node.op_type), shape_of(x))
