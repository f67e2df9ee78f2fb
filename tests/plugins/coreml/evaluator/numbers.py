"""Elementwise operations, activations and reductions."""

import numpy as np
from scipy import special

from tests.plugins.coreml.evaluator.rules import B, F, I, axis_of, broadcast, need, operation, wide


def _unary(name, function, types=F):
    operation(name, x=types)(lambda x: function(wide(x)).astype(x.dtype))


def _binary(name, function, types=F + I, result=None):
    def compute(x, y):
        broadcast(x, y)
        return function(wide(x), wide(y)).astype(result or x.dtype)

    operation(name, x=types, y=types, same="x y")(compute)


def _floor_div(x, y):
    need(x.dtype.kind == "f" or y.all(), "an integer is divided by zero")
    return x // y


for _name in ("sqrt", "exp", "ceil", "floor", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _unary(_name, getattr(np, _name))
for _name in ("sin", "cos", "tan", "tanh"):
    _unary(f"a{_name}", getattr(np, f"arc{_name}"))
_unary("erf", special.erf)
_unary("abs", np.abs, F + I)
# MIL does not say what an operation that picks an extreme makes of NaN, so here it is lost.
_unary("sign", lambda x: np.subtract(x > 0, x < 0, dtype=x.dtype), F + I)
_unary("relu", lambda x: np.fmax(x, 0))
_unary("sigmoid", special.expit)
_unary("silu", lambda x: x * special.expit(x))
_unary("softplus", lambda x: np.log(1 + np.exp(-np.abs(x))) + np.maximum(x, 0))
_unary("softsign", lambda x: x / (1 + np.abs(x)))

_binary("add", np.add)
_binary("sub", np.subtract)
_binary("mul", np.multiply)
_binary("maximum", np.fmax)
_binary("minimum", np.fmin)
_binary("floor_div", _floor_div)
# The definitions do not say how these two round integers.
_binary("real_div", np.divide, F)
_binary("pow", np.power, F)
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    _binary(_name, getattr(np, _name), result=bool)
for _name in ("logical_and", "logical_or", "logical_xor"):
    _binary(_name, getattr(np, _name), B)


@operation(x=B)
def logical_not(x):
    return ~x


@operation(x=F + I + B)
def cast(x, *, dtype):
    types = {"fp16": np.float16, "fp32": np.float32, "int32": np.int32, "bool": np.bool_}
    need(dtype in types, f"there is no cast to {dtype}")
    return x.astype(types[dtype])


@operation(cond=B, a=F + I + B, b=F + I + B, same="a b")
def select(cond, a, b):
    return np.where(*broadcast(cond, a, b))


@operation(x=F, epsilon=F)
def inverse(x, *, epsilon=1e-4):
    return 1 / (x + epsilon if epsilon else x)


@operation(x=F, epsilon=F)
def rsqrt(x, *, epsilon=1e-12):
    return (1 / np.sqrt(wide(x) + epsilon)).astype(x.dtype)


@operation(x=F, epsilon=F)
def log(x, *, epsilon=1e-45):
    return np.log(wide(x) + epsilon).astype(x.dtype)


@operation(x=F, alpha=F, beta=F, same="x alpha beta")
def clip(x, *, alpha, beta):
    need(not alpha.ndim and not beta.ndim and alpha < beta, "the limits must be ordered scalars")
    return np.fmin(np.fmax(x, alpha), beta)


@operation(x=F, alpha=F)
def leaky_relu(x, *, alpha):
    return np.where(x >= 0, x, alpha * x).astype(x.dtype)


@operation(x=F, alpha=F)
def elu(x, *, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x)).astype(x.dtype)


@operation(x=F, alpha=F)
def prelu(x, *, alpha):
    need(x.ndim >= 3 and alpha.shape == x.shape[1:2], "alpha must have one entry for each channel")
    return np.where(x > 0, x, x * alpha.reshape(-1, *[1] * (x.ndim - 2))).astype(x.dtype)


@operation(x=F, alpha=F, beta=F, same="alpha beta")
def sigmoid_hard(x, *, alpha, beta):
    return np.fmin(np.fmax(alpha * x + beta, 0), 1).astype(x.dtype)


@operation(x=F)
def gelu(x, *, mode="EXACT"):
    need(mode in ("EXACT", "TANH_APPROXIMATION"), f"the mode {mode} is not known here")
    z = wide(x)
    if mode == "EXACT":
        return (z * special.ndtr(z)).astype(x.dtype)
    return (0.5 * z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)))).astype(x.dtype)


@operation(x=F)
def softmax(x, *, axis=-1):
    axis = axis_of(axis, x.ndim)
    powers = np.exp(wide(x) - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def _reduction(name, function, types):
    def compute(x, *, axes, keep_dims=False):
        chosen = tuple(axis_of(axis, x.ndim) for axis in axes)
        need(len(set(chosen)) == len(chosen), "an axis repeats")
        return function(wide(x), chosen, keepdims=keep_dims).astype(x.dtype)

    operation(f"reduce_{name}", x=types)(compute)


_reduction("sum", np.sum, F + I)
_reduction("prod", np.prod, F + I)
_reduction("max", np.fmax.reduce, F + I)
_reduction("min", np.fmin.reduce, F + I)
_reduction("mean", np.mean, F)


@operation(x=F + I)
def cumsum(x, *, axis=0, exclusive=False, reverse=False):
    rows = np.moveaxis(wide(x), axis_of(axis, x.ndim), 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(rows.cumsum(0)[:: -1 if reverse else 1], 0, axis).astype(x.dtype)
