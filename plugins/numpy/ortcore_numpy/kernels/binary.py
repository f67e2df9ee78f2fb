"""Arithmetic, comparison, logic and bitwise operators on tensors that broadcast together."""

import functools
from collections.abc import Callable

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.arrays import as_float, check_same_type, namespace, widened
from ortcore_numpy.table import register

UFUNCS = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}


def _ufunc(name: str) -> Callable[[Array, Array], Array]:
    def kernel(a: Array, b: Array) -> Array:
        check_same_type(a, b)
        return getattr(namespace(a), name)(a, b)

    return kernel


# Before version 7 these broadcast by rules of their own.
for _op_type, _name in UFUNCS.items():
    register(_op_type, since=7)(_ufunc(_name))


def _check_divisor(a: Array, b: Array) -> None:
    if a.size and not b.all():
        raise ZeroDivisionError("integer division by zero")


@register("Div", since=7)
def div(a: Array, b: Array) -> Array:
    check_same_type(a, b)
    if a.dtype.kind not in "iu":
        return a / b
    _check_divisor(a, b)
    # Without its remainder the dividend divides exactly, so flooring becomes truncating.
    return (a - namespace(a).fmod(a, b)) // b


@register("Mod")
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    check_choice("fmod", fmod, 0, 1)
    check_same_type(a, b)
    if a.dtype.kind in "iu":
        _check_divisor(a, b)
    xp = namespace(a)
    return (xp.fmod if fmod else xp.remainder)(widened(a), widened(b)).astype(a.dtype, copy=False)


# A general power costs tens of multiplications, and models mostly use these.
_COMMON_POWERS: dict[float, Callable[[Array], Array]] = {
    0.5: lambda x: np.where(x == -np.inf, np.inf, np.sqrt(x)),
    2: np.square,
    3: lambda x: np.square(x) * x,
    4: lambda x: np.square(np.square(x)),
}


@register("Pow", since=7)
def power(base: Array, exponent: Array) -> Array:
    xp = namespace(base)
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return _integer_power(base, exponent)
    x, n = as_float(base), as_float(exponent)
    if base.dtype.kind in "iu" and ((n == xp.rint(n)) & (n >= 0) & (n < 64)).all():
        return _integer_power(base, n.astype(np.int64))
    is_uniform = xp is np and n.size == 1 and n.ndim <= x.ndim
    shortcut = _COMMON_POWERS.get(n.item()) if is_uniform else None
    return (shortcut(x) if shortcut else xp.power(x, n)).astype(base.dtype, copy=False)


def _integer_power(base: Array, exponent: Array) -> Array:
    """Exact modulo 2**64. A negative power truncates to zero unless the base is 1 or -1."""
    xp = namespace(base)
    negative = exponent < 0
    if (negative & (base == 0)).any():
        raise ZeroDivisionError("integer zero raised to a negative power")
    # As unsigned numbers, negative exponents keep their parity, which is all that 1 and -1 need.
    y = xp.power(base.astype(np.uint64), exponent.astype(np.uint64)).astype(base.dtype)
    return xp.where(negative & (xp.abs(base) != 1), 0, y)


@register("BitShift")
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    check_choice("direction", direction, "LEFT", "RIGHT")
    check_same_type(x, amount)
    return x << amount if direction == "LEFT" else x >> amount


@register("Max", since=6)
def maximum(*inputs: Array) -> Array:
    return functools.reduce(_ufunc("maximum"), inputs)


@register("Min", since=6)
def minimum(*inputs: Array) -> Array:
    return functools.reduce(_ufunc("minimum"), inputs)


def _wide_sum(inputs: tuple[Array, ...]) -> Array:
    return functools.reduce(_ufunc("add"), map(widened, inputs))


@register("Sum", since=6)
def total(*inputs: Array) -> Array:
    return _wide_sum(inputs).astype(inputs[0].dtype, copy=False)


@register("Mean", since=6)
def mean(*inputs: Array) -> Array:
    return (_wide_sum(inputs) / len(inputs)).astype(inputs[0].dtype, copy=False)


@register("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    check_same_type(x, y)
    xp = namespace(x)
    # Exporters guard against NaN with a condition that is almost never true.
    is_guard = xp is np and x.size == 1 and x.ndim <= y.ndim and condition.shape == y.shape
    if is_guard and not condition.any():
        return y
    return xp.where(condition, x, y)
