"""Activation functions and softmax."""

import math

import numpy as np
import onnx_ir as ir

from ortcore_qnn.builders.table import MICROSOFT, builder
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, INT, Operand, Unsupported, constant
from ortcore_qnn.lowering.quantization import fractions

_HARD_SIGMOID = 2


@builder("Relu", since=6)
def relu(net: Net, x: Operand) -> Operand:
    return a.elementwise(net, "Maximum", x, 0) if x.dtype == INT else a.unary(net, "Relu", x)


@builder("Sigmoid", "Tanh", "HardSwish", since=6)
def namesake(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    return a.unary(net, node.op_type, x)


@builder("Gelu")
@builder("Gelu", domain=MICROSOFT)
def gelu(net: Net, x: Operand, *, approximate: str = "none") -> Operand:
    """The two forms differ by less than float16 can show."""
    return a.unary(net, "Gelu", x)


@builder("BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(net: Net, x: Operand, bias: Operand | None = None) -> Operand:
    return gelu(net, x if bias is None else a.add(net, x, bias))


@builder("Elu", since=6)
def elu(net: Net, x: Operand, *, alpha: float) -> Operand:
    return a.unary(net, "Elu", x, alpha=float(alpha))


@builder("HardSigmoid", since=6)
def hard_sigmoid(net: Net, x: Operand, *, alpha: float, beta: float) -> Operand:
    params = {"operation": _HARD_SIGMOID, "alpha": float(alpha), "beta": float(beta)}
    return a.unary(net, "ElementWiseNeuron", x, **params)


@builder("Softplus")
def softplus(net: Net, x: Operand) -> Operand:
    """max(x, 0) - log(sigmoid(|x|)), in which nothing overflows."""
    tail = a.elementwise(net, "Log", a.unary(net, "Sigmoid", a.elementwise(net, "Abs", x)))
    return a.subtract(net, relu(net, x), tail)


@builder("LeakyRelu", since=6)
def leaky_relu(net: Net, x: Operand, *, alpha: float) -> Operand:
    return prelu(
        net, x, fractions(np.array(alpha, FLOAT), x) if alpha > 0 else constant(float(alpha))
    )


@builder("PRelu", since=7)
def prelu(net: Net, x: Operand, slope: Operand) -> Operand:
    if slope.rank > x.rank and slope.size != 1:
        raise Unsupported("the slope has more axes than the input", "shape")
    sizes = (1,) * (x.rank - slope.rank) + slope.shape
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
    tops = a.reduce(net, "Max", x, [axis])
    a.require_fine_scores(net, tops)
    if node.op_type == "Softmax":
        # The library scales the scores first, which costs large ones their last bits.
        x = x if x.quant else a.subtract(net, x.unmasked(), tops.unmasked())
        y = net.op("Softmax", [x], x.shape, a.axis_last(x, axis), axis=x.rank - 1)
    else:
        # The library's own is wrong for one class, and for scores that lie far apart.
        shifted = a.subtract(net, x, tops.unmasked())
        y = a.subtract(net, shifted, a.log_sum_exp(net, shifted, [axis]))
    return net.reshape(y, shape)
