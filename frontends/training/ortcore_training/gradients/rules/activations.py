"""Activations, softmax among them."""

import math

from ortcore.plugin import match_nan_guard
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor

_TANH_SLOPE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@gradient_rule("Relu")
def relu(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    return (call.y > 0).where(dy)


@gradient_rule("ThresholdedRelu")
def thresholded_relu(call: Call, dy: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return (x > alpha).where(dy)


@gradient_rule("LeakyRelu")
def leaky_relu(call: Call, dy: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return (x > 0).where(dy, dy * alpha)


@gradient_rule("PRelu")
def prelu(call: Call, dy: Tensor, x: Tensor, slope: Tensor) -> Tensors:
    return (x > 0).where(dy, dy * slope), (x > 0).where(0, dy * x).sum_to(slope)


@gradient_rule("Elu", "Selu")
def elu(call: Call, dy: Tensor, x: Tensor, *, alpha: float, gamma: float = 1.0) -> Tensor:
    return dy * (x > 0).where(gamma, call.y + alpha * gamma)


@gradient_rule("Celu")
def celu(call: Call, dy: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return dy * (x > 0).where(1, call.y / alpha + 1)


@gradient_rule("Shrink")
def shrink(call: Call, dy: Tensor, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return (x.op("Abs") > lambd).where(dy)


@gradient_rule("HardSigmoid")
def hard_sigmoid(call: Call, dy: Tensor, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ((call.y > 0) & (call.y < 1)).where(dy * alpha)


@gradient_rule("HardSwish")
def hard_swish(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    return (x > -3).where((x < 3).where(dy * (x / 3 + 0.5), dy))


@gradient_rule("Swish")
def swish(call: Call, dy: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    gate = (x * alpha).op("Sigmoid")
    return dy * (gate * (x * alpha * (1 - gate) + 1))


@gradient_rule("Gelu")
def gelu(call: Call, dy: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    x = x.widened()
    square = x * x
    if approximate == "tanh":
        curve = (x * (square * (_TANH_SLOPE * _TANH_CUBIC) + _TANH_SLOPE)).op("Tanh")
        steepness = square * (1.5 * _TANH_SLOPE * _TANH_CUBIC) + 0.5 * _TANH_SLOPE
        density = (1 - curve * curve) * steepness
    else:
        curve = (x * math.sqrt(0.5)).op("Erf")
        density = (square * -0.5).op("Exp") * (1 / math.sqrt(2 * math.pi))
    return dy.widened() * (curve * 0.5 + 0.5 + x * density)


@gradient_rule("Softmax")
def softmax(call: Call, dy: Tensor, x: Tensor, *, axis: int) -> Tensor:
    y = call.y
    # A wholly masked row is NaN. If the model replaces it, its gradient must be zero.
    if guard := next((node for node in y.value.consumers() if node.op_type == "Where"), None):
        is_at_hand = match_nan_guard(guard) and guard in call.graph.nodes
        y = Tensor(call.graph, guard.outputs[0]) if is_at_hand else y.op("IsNaN").where(0, y)
    y, dy = y.widened(), dy.widened()
    return y * (dy - (dy * y).sum([axis]))


@gradient_rule("LogSoftmax")
def log_softmax(call: Call, dy: Tensor, x: Tensor, *, axis: int) -> Tensor:
    dy = dy.widened()
    return dy - call.y.widened().op("Exp") * dy.sum([axis])
