"""Nodes, each with its meaning in float64 as the standard defines it."""

import functools
import math

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tests.random_graphs import bounds
from tests.random_graphs.graph import BOOL, FLOAT, INT, Tensor, require

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _softplus(x):
    return np.logaddexp(x, 0)


def _hard_sigmoid(x, alpha=0.2):
    return np.clip(alpha * x + 0.5, 0, 1)


# Each keeps its digits over its whole range.
SMOOTH = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu": lambda x: 1.05070102 * np.where(x > 0, x, 1.67326319 * np.expm1(x)),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "LeakyRelu": lambda x: np.where(x < 0, x * np.float32(0.01), x),
    **{"Tanh": np.tanh, "Erf": _erf, "Exp": np.exp, "Log": np.log, "Sinh": np.sinh},
    **{"Atan": np.arctan, "Asinh": np.arcsinh, "Sin": np.sin, "Cos": np.cos},
}
# Their definitions cancel, so each may also err by this much at x.
CANCELLING = {
    "Gelu": (lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2, np.abs),
    "HardSwish": (lambda x: x * _hard_sigmoid(x, 1 / 6), np.abs),
    "HardSigmoid": (_hard_sigmoid, np.ones_like),
}
EXACT = {"Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt}
JUMPING = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign}
ARITHMETIC = {"Add": bounds.add, "Sub": bounds.subtract, "Mul": bounds.multiply}
EXTREMES = {"Max": np.maximum, "Min": np.minimum}
COMPARISONS = {
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
}
_INTEGER = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Mod": np.mod, **EXTREMES},
    "Div": lambda a, b: np.trunc(a / b),
}
UNARY = [*SMOOTH, *CANCELLING, *EXACT, *JUMPING, "Relu", "Reciprocal"]


def _unary(op_type, x):
    if op_type in EXACT:
        return bounds.elementwise(EXACT[op_type], x)
    if op_type in JUMPING:
        y = bounds.jumping(JUMPING[op_type], x)
        return bounds.unsigned(y) if op_type == "Sign" or x.error.any() else y
    if op_type == "Reciprocal":
        return bounds.divide(bounds.exact(1), x)
    if op_type == "Relu":
        return bounds.unsigned(bounds.elementwise(np.maximum, x, bounds.exact(0)))
    function, floor = CANCELLING.get(op_type) or (SMOOTH[op_type], np.zeros_like)
    y = bounds.elementwise(function, x, relative=bounds.LIBRARY)
    y = bounds.widened(y, 8 * bounds.UNIT * floor(x.value))
    if op_type in ("Sin", "Cos", "Mish", "Gelu", "HardSwish"):
        # They turn, and at minus infinity some are zero by their limit and NaN by their formula.
        return bounds.unjudged(y, (x.error > 0.1) | np.isneginf(x.value))
    return y


def unary(g, op_type, x):
    return g.add(op_type, [x], functools.partial(_unary, op_type))


def binary(g, op_type, a, b):
    """Either operand may be a plain number."""
    dtype = (a if isinstance(a, Tensor) else b).dtype
    a, b = (x if isinstance(x, Tensor) else g.constant(x, dtype) for x in (a, b))

    def compute(a, b):
        if op_type in COMPARISONS:
            y = bounds.jumping(COMPARISONS[op_type], a, b)
            return bounds.unjudged(y, bounds.may_be_zero(bounds.subtract(a, b)))
        if dtype is INT:
            y = bounds.jumping(lambda a, b: _INTEGER[op_type](a, b) + 0.0, a, b)
            require((np.abs(y.value) < 2**50).all())
            return y
        if op_type in EXTREMES:
            return bounds.unsigned(bounds.elementwise(EXTREMES[op_type], a, b))
        return ARITHMETIC.get(op_type, bounds.divide)(a, b)

    return g.add(op_type, [a, b], compute, BOOL if op_type in COMPARISONS else dtype)


def power(g, x, exponent):
    def compute(x, exponent):
        # NumPy takes a square root for one exponent of 0.5, which differs at minus infinity.
        exponents = bounds.exact(np.broadcast_to(exponent.value, (2, *x.shape)).copy())
        y = bounds.elementwise(np.power, x, exponents, relative=bounds.LIBRARY)
        y = bounds.moved(lambda v: v[0], y)
        is_root = (np.abs(exponent.value) == 0.5) & ((x.value == 0) | np.isneginf(x.value))
        return bounds.unjudged(y, (bounds.may_be_zero(x) & (exponent.value < 0)) | is_root)

    return g.add("Pow", [x, g.constant(exponent)], compute)


def clip(g, x, low, high):
    def compute(x):
        return bounds.unsigned(bounds.elementwise(lambda v: np.clip(v, low, high), x))

    return g.add("Clip", [x, FLOAT(low), FLOAT(high)], compute)


def where(g, condition, a, b):
    def compute(condition, a, b):
        y = bounds.moved(functools.partial(np.where, condition.value != 0), a, b)
        return bounds.unjudged(y, condition.error > 0)

    return g.add("Where", [condition, a, b], compute, a.dtype)


def cast(g, x, dtype):
    def compute(x):
        if dtype is FLOAT:
            return bounds.elementwise(np.positive, x)
        y = bounds.jumping((lambda v: v != 0) if dtype is BOOL else lambda v: np.trunc(v) + 0.0, x)
        is_undefined = ~(np.abs(y.value) < 2**50) | (bounds.may_be_zero(x) & (dtype is BOOL))
        return bounds.unjudged(y._replace(value=np.where(is_undefined, 0, y.value)), is_undefined)

    return g.add("Cast", [x], compute, dtype, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))


def reduce(g, name, x, axes, keepdims=1):
    def total(x):
        return bounds.summed(lambda v: v.sum(axes, keepdims=bool(keepdims)), x)

    def compute(x):
        if name in EXTREMES:
            return bounds.extreme(
                lambda v: EXTREMES[name].reduce(v, axes, keepdims=keepdims > 0), x
            )
        if name == "Mean":
            return bounds.mean(x, axes, bool(keepdims))
        if name in ("L2", "SumSquare"):
            squares = total(bounds.multiply(x, x))
            squares = bounds.unjudged(squares, np.isinf(squares.value))
            return bounds.sqrt(squares) if name == "L2" else squares
        return total(bounds.elementwise(np.abs, x) if name == "L1" else x)

    listed = [axis - x.rank for axis in axes] if g.chance(0.5) else list(axes)
    return g.add(f"Reduce{name}", [x, listed], compute, keepdims=keepdims)


def softmax(g, x, axis, log=False):
    compute = functools.partial(bounds.softmax, axis=axis, log=log)
    return g.add("LogSoftmax" if log else "Softmax", [x], compute, axis=axis)


def matmul(g, a, b):
    return g.add("MatMul", [a, b], functools.partial(bounds.summed, np.matmul))


def move(g, op_type, inputs, function, **attributes):
    return g.add(op_type, inputs, functools.partial(bounds.moved, function), **attributes)


def transpose(g, x, order):
    return move(g, "Transpose", [x], lambda v: v.transpose(order), perm=list(order))


def reshape(g, x, shape):
    """None in `shape` is the one size that is left to work out."""
    shape = [-1 if size is None else size for size in shape]
    return move(g, "Reshape", [x, np.array(shape, INT)], lambda v: v.reshape(shape))


def concat(g, parts, axis):
    return move(g, "Concat", parts, lambda *v: np.concatenate(v, axis), axis=axis)


def part(g, x, axis, start, stop, step=1):
    index = (*[slice(None)] * axis, slice(start, stop, step))
    return move(g, "Slice", [x, [start], [stop], [axis], [step]], lambda v: v[index])
