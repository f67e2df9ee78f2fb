"""Activation functions."""

import math

import numpy as np

from ortcore.plugin import Array, check_broadcasts, check_choice, extremes
from ortcore_numpy import special
from ortcore_numpy.arrays import check_same_type, namespace, real_valued, widened
from ortcore_numpy.table import register


@register("Relu", since=6)
def relu(x: Array) -> Array:
    # NumPy clips three times as fast as it takes a maximum with a scalar.
    return x.clip(0, np.inf) if x.dtype.kind == "f" else namespace(x).maximum(x, x.dtype.type(0))


def _negative_part(x: Array) -> Array:
    return x.clip(-np.inf, 0)


@register("LeakyRelu", since=6)
@real_valued
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    xp = namespace(x)
    # Choosing by a mask is several times slower, since signs are hard to predict.
    return xp.maximum(x, alpha * x) if 0 < alpha <= 1 else xp.where(x < 0, alpha * x, x)


@register("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    check_same_type(x, slope)
    check_broadcasts("slope", slope, x.shape)
    xp = namespace(x)
    if xp is np and x.dtype.kind == "f" and np.isfinite(slope).all():
        return relu(x) + slope * _negative_part(x)
    return xp.where(x < 0, slope * x, x)


@register("ThresholdedRelu")
@real_valued
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return namespace(x).where(x > alpha, x, 0)


@register("Elu", since=6)
@real_valued
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return relu(x) + alpha * namespace(x).expm1(_negative_part(x))


@register("Selu", since=6)
@real_valued
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@register("Celu")
@real_valued
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    if alpha == 0:
        raise ValueError("alpha cannot be 0")
    return relu(x) + _negative_part(alpha * namespace(x).expm1(x / alpha))


@register("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    xp, wide = namespace(x), widened(x)
    # A float would round large integers.
    offset = np.int64(bias).astype(x.dtype) if x.dtype.kind in "iu" and bias % 1 == 0 else bias
    y = xp.where(wide < -lambd, wide + offset, xp.where(wide > lambd, wide - offset, 0))
    return y.astype(x.dtype, copy=False)


@register("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """A bound that is left out is the finite extreme of the type that does the arithmetic."""
    wide, bounds = widened(x), []
    for bound, default in zip((low, high), extremes(wide.dtype)):
        if bound is not None and bound.size != 1:
            raise ValueError(f"min and max must be scalars, not of shape {bound.shape}")
        bounds.append(default if bound is None else widened(bound).reshape(()))
    return wide.clip(*bounds).astype(x.dtype, copy=False)


@register("Clip", since=6, until=10)
@real_valued
def clip_6(x: Array, *, min: float, max: float) -> Array:
    return x.clip(min, max)


@register("Sigmoid", since=6)
@real_valued
def sigmoid(x: Array) -> Array:
    xp = namespace(x)
    y = xp.asarray(-x)
    xp.exp(y, out=y)
    y += 1
    return xp.divide(1, y, out=y)


@register("HardSigmoid", since=6)
@real_valued
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return (alpha * x + beta).clip(0, 1)


@register("HardSwish")
@real_valued
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@register("Swish")
@real_valued
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(x if alpha == 1 else alpha * x)


@register("Softplus")
@real_valued
def softplus(x: Array) -> Array:
    xp = namespace(x)
    return relu(x) + xp.log1p(xp.exp(-abs(x)))


@register("Softsign")
@real_valued
def softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@register("Mish")
@real_valued
def mish(x: Array) -> Array:
    return x * namespace(x).tanh(softplus(x))


@register("Gelu")
@real_valued
def gelu(x: Array, *, approximate: str = "none") -> Array:
    check_choice("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        y = namespace(x).tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        y = special.erf(x * math.sqrt(0.5))
    y += 1
    y *= 0.5
    y *= x
    return y


def _gated(gate: Array, value: Array) -> Array:
    if gate.shape != value.shape:
        raise ValueError(f"the inputs must have one shape, not {gate.shape} and {value.shape}")
    return (gate * widened(value)).astype(value.dtype, copy=False)


@register("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    return _gated(gelu(widened(gate), approximate=approximate), value)


@register("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return _gated(swish(widened(gate), alpha=alpha), value)
