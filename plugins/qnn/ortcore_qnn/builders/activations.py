"""Activation functions and softmax."""

import math

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_qnn.builders.table import MICROSOFT, builder, require_known
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, INT, Operand, constant
from ortcore_qnn.lowering.quantization import fractions

_HARD_SIGMOID = 2


@builder("Relu", since=6)
def relu(net: Net, x: Operand) -> Operand:
    return a.elementwise(net, "Maximum", x, 0) if x.dtype == INT else a.unary(net, "Relu", x)


@builder("Sigmoid", since=6)
def sigmoid(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    """The library's is off by up to 4e-4, which suits a gate but not a small probability."""
    y = node.outputs[0]
    is_gate = not y.is_graph_output() and all(reader.op_type == "Mul" for reader in y.consumers())
    if is_gate or net.target:
        return a.sigmoid(net, x)
    rising = a.exp_of_small(net, a.elementwise(net, "Minimum", x, 0))
    return a.elementwise(net, "Divide", rising, a.add(net, _decay(net, x), 1))


def _decay(net: Net, x: Operand) -> Operand:
    """exp(-|x|)."""
    return a.exp_of_small(net, a.elementwise(net, "Neg", a.elementwise(net, "Abs", x)))


builder("Tanh", since=6)(a.tanh)


@builder("HardSwish", since=6)
def hard_swish(net: Net, x: Operand) -> Operand:
    return a.unary(net, "HardSwish", x)


@builder("Gelu")
@builder("Gelu", domain=MICROSOFT)
def gelu(net: Net, x: Operand, *, approximate: str = "none") -> Operand:
    """The two forms differ by less than float16 can show."""
    require_known("approximate", approximate, "none", "tanh")
    return a.unary(net, "Gelu", x)


@builder("BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(net: Net, x: Operand, bias: Operand | None = None) -> Operand:
    return gelu(net, x if bias is None else a.add(net, x, bias))


@builder("Elu", since=6)
def elu(net: Net, x: Operand, *, alpha: float) -> Operand:
    """The library's has the wrong sign near 0, where the curve is as good as straight."""
    curve = a.unary(net, "Elu", x, alpha=float(alpha))
    is_straight = a.compare(net, "Greater", x, -(2.0**-7))
    return a.select(net, is_straight, prelu(net, x, constant(float(alpha))), curve)


@builder("HardSigmoid", since=6)
def hard_sigmoid(net: Net, x: Operand, *, alpha: float, beta: float) -> Operand:
    params = {"operation": _HARD_SIGMOID, "alpha": float(alpha), "beta": float(beta)}
    return a.unary(net, "ElementWiseNeuron", x, **params)


@builder("Softplus")
def softplus(net: Net, x: Operand) -> Operand:
    """max(x, 0) + log(1 + exp(-|x|)), by its series where adding 1 would lose the digits."""
    small = _decay(net, x)
    series = a.multiply(net, small, 1 / 3)
    for coefficient in (1 / 2, 1):
        series = a.multiply(net, small, a.subtract(net, coefficient, series))
    logarithm = a.elementwise(net, "Log", a.add(net, small, 1))
    tail = a.select(net, a.compare(net, "Less", small, 0.2), series, logarithm)
    return a.add(net, relu(net, x), tail)


@builder("LeakyRelu", since=6)
def leaky_relu(net: Net, x: Operand, *, alpha: float) -> Operand:
    slope = fractions(np.array(alpha, FLOAT), x) if alpha > 0 else constant(float(alpha))
    return prelu(net, x, slope)


@builder("PRelu", since=7)
def prelu(net: Net, x: Operand, slope: Operand) -> Operand:
    sizes = (1,) * (x.rank - slope.rank) + slope.shape
    if len(sizes) > x.rank or any(size not in (1, own) for size, own in zip(sizes, x.shape)):
        raise Unsupported("the slope does not broadcast to the input", "shape")
    long_axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if not slope.is_constant or len(long_axes) > 1:
        raise Unsupported("QNN takes one constant slope, or one for each channel")
    order = a.axis_last(x, long_axes[0]) if long_axes else x.order
    return net.op("Prelu", [x, net.tensor(net.reshape(slope, [-1]))], x.shape, order)


@builder("Softmax", "LogSoftmax", "Hardmax")
def softmax(net: Net, x: Operand, *, axis: int, node: ir.Node, version: int) -> Operand:
    shape, axis = x.shape, x.axis(axis)
    if version < 13 and axis != x.rank - 1:
        x, axis = net.reshape(x, (math.prod(shape[:axis]), -1)), 1
    if node.op_type == "Hardmax":
        first = a.arg_extreme(net, "Argmax", x, axis)
        y = a.cast(net, a.compare(net, "Equal", first, a.positions(net, x, axis)), x.dtype)
        return net.reshape(y, shape)
    maxima = a.reduce(net, "Max", x, [axis])
    a.require_precise_scores(net, maxima)
    if node.op_type == "Softmax":
        # The library scales the scores first, which costs large ones their last bits.
        x = x if x.quant else a.minus_row_maxima(net, x, maxima)
        y = net.op("Softmax", [x], x.shape, a.axis_last(x, axis), axis=x.rank - 1)
    else:
        # The library's own is wrong for one class, and for scores that lie far apart.
        shifted = a.subtract(net, x, maxima.unmasked())
        y = a.subtract(net, shifted, a.log_sum_exp(net, shifted, [axis]))
    return net.reshape(y, shape)
