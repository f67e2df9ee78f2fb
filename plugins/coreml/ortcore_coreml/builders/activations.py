"""Activations. Those that are missing here are built from ONNX's definitions of them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_coreml.builders import reductions, unary
from ortcore_coreml.builders.table import FLOATS, MICROSOFT, builder, refuse_if
from ortcore_coreml.mil import nans, shapes
from ortcore_coreml.mil.tensor import HALF, INT, Tensor, op

# Below the limit, so many terms of the series of log(1 + e) have all the digits of float32.
_LOG_SERIES_LIMIT, _LOG_TERMS = 1 / 16, 6


@builder("Relu")
def relu(x: Tensor) -> Tensor:
    if x.is_float:
        return nans.restored(op("relu", x=x), x)
    return x.apply("maximum", 0).within(0, max(x.bounds[1], 0))


@builder("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return op("leaky_relu", x=x, alpha=alpha)


@builder("PRelu", since=7, types=FLOATS)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """MIL's `prelu` has one constant slope for each channel, and no other broadcasting."""
    shapes.check_fits(x, slope)
    per_channel = (1, *x.shape[1:2], 1, 1)
    if x.rank == 4 and slope.data is not None and shapes.with_rank(slope, 4).shape == per_channel:
        return op("prelu", x=x, alpha=shapes.reshape(slope, [-1]))
    return shapes.where(x < 0, x * slope, x)


@builder("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return op("elu", x=x, alpha=alpha)


@builder("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@builder("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return op("sigmoid", x=x)


@builder("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return nans.restored(op("sigmoid_hard", x=x, alpha=alpha, beta=beta), x)


@builder("Softplus")
def softplus(x: Tensor) -> Tensor:
    """MIL's `softplus` takes log(1 + e), which loses a small e, and MIL has no log1p."""
    small = op("exp", x=-op("abs", x=x))
    series = x.like(0)
    for power in range(_LOG_TERMS, 0, -1):
        series = small * (x.like(1 / power) - series)
    return op("relu", x=x) + shapes.where(small < _LOG_SERIES_LIMIT, series, unary.log(small + 1))


@builder("Softsign")
def softsign(x: Tensor) -> Tensor:
    return op("softsign", x=x)


@builder("Gelu")
@builder("Gelu", "BiasGelu", domain=MICROSOFT, types=FLOATS)
def gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    refuse_if(approximate not in ("none", "tanh"), f"approximate={approximate!r} is unknown")
    refuse_if(bias and bias.rank > x.rank, "its bias has more axes than its data")
    mode = "EXACT" if approximate == "none" else "TANH_APPROXIMATION"
    return op("gelu", x=x + bias if bias else x, mode=mode)


@builder("FastGelu", domain=MICROSOFT, types=FLOATS)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x, bias, approximate="tanh")


@builder("QuickGelu", domain=MICROSOFT, types=FLOATS)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * sigmoid(x * alpha)


@builder("Clip", until=10)
def clip_by_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return clip(x, *(None if limit is None else x.like(limit) for limit in (min, max)))


@builder("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    low, high = (limit and shapes.reshape(limit, []) for limit in (low, high))
    if x.is_float and low and high and low.data is not None and high.data is not None:  # noqa: SIM102
        if low.data < high.data:
            return nans.restored(op("clip", x=x, alpha=low, beta=high), x)
    given = x
    if low:
        x = x.apply("maximum", low).within(*np.maximum(x.bounds, low.bounds).tolist())
    if high:
        x = x.apply("minimum", high).within(*np.minimum(x.bounds, high.bounds).tolist())
    return nans.restored(x, given, low, high)


def fused_activation(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    """An activation as ONNX Runtime's fused operators name it."""
    match name, *parameters:
        case ("",):
            return x
        case ("Relu",):
            return relu(x)
        case (("Sigmoid" | "Tanh"),):
            return op(name.lower(), x=x)
        case "LeakyRelu", float(alpha):
            return leaky_relu(x, alpha=alpha)
        case "HardSigmoid", float(alpha), float(beta):
            return hard_sigmoid(x, alpha=alpha, beta=beta)
        case "Clip", float(low), float(high):
            return clip(x, x.like(low), x.like(high))
    raise Unsupported(f"the activation {name!r} with {len(parameters)} parameters is unknown")


def _softmax_axes(x: Tensor, axis: int, version: int) -> range:
    """Before version 13, the axes from `axis` on count as one."""
    return range(x.axis(axis), x.rank if version < 13 else x.axis(axis) + 1)


@builder("Softmax")
def softmax(x: Tensor, *, node: ir.Node, axis: int, version: int) -> Tensor:
    axes = _softmax_axes(x, axis, version)
    if node.outputs[0].dtype == ir.DataType.FLOAT16 and x.dtype != HALF:
        # ONNX's definition rounds each step, and its float16 results depend on that.
        powers = op("exp", x=(x - shapes.reduce("max", x, axes)).halved()).halved()
        total = shapes.reduce("sum", powers, axes)
        return powers / shapes.where(total.halved() < np.inf, total.halved(), total)
    if len(axes) == 1:
        return op("softmax", x=x, axis=axes[0])
    powers = op("exp", x=x - shapes.reduce("max", x, axes))
    return powers / shapes.reduce("sum", powers, axes)


@builder("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int, version: int) -> Tensor:
    axes = _softmax_axes(x, axis, version)
    shifted = x - shapes.reduce("max", x, axes)
    powers = op("exp", x=shifted)
    total = shapes.reduce("sum", powers, axes)
    # Where the total is 1 and a little, rounding loses the little, and MIL has no log1p.
    rest = shapes.reduce("sum", powers * (shifted < 0).to(x.dtype), axes)
    return shifted - shapes.where(total < 1.001, rest - rest * rest * 0.5, unary.log(total))


@builder("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int) -> Tensor:
    axis = x.axis(axis)
    positions = shapes.along(shapes.iota(shapes.size_of(x, axis)), axis, x.rank)
    return reductions.position_of("max", x, axis).to(INT).equals(positions).to(x.dtype)
