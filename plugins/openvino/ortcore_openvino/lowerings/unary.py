"""Functions of one element."""

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from ortcore_openvino.building.checks import bounded, unproven
from ortcore_openvino.building.numbers import exact, keeping_nan
from ortcore_openvino.building.tensor import (
    FLOAT,
    Tensor,
    equal,
    fusible,
    is_nan,
    maximum,
    minimum,
    op,
    where,
)
from ortcore_openvino.table import FLOATS, NUMBERS, lowers

# OpenVINO's Exp overflows a little before float32 does, and gives no subnormal numbers.
EXP_SAFE_UP_TO = 80.0
SERIES_UP_TO = 0.125


@lowers(
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Log", "Sqrt", "Floor"),
    since=6,
    types=FLOATS,
)
def same_name(x: Tensor, *, node: ir.Node) -> Tensor:
    return op(node.op_type, x)


@lowers("Tanh", since=6, types=FLOATS)
def tanh(x: Tensor) -> Tensor:
    return bounded(op("Tanh", x), 1, x)


@lowers("Erf", types=FLOATS)
def erf(x: Tensor) -> Tensor:
    """OpenVINO's kernel subtracts a number near 1 from 1, which leaves no digits near zero."""
    terms = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(4)]
    near = polynomial(x * x, terms) * x
    return bounded(where(op("Abs", x) < SERIES_UP_TO, near, op("Erf", x)), 1, x)


@lowers("Ceil", since=6, types=FLOATS)
def ceil(x: Tensor) -> Tensor:
    return op("Ceiling", x)


@lowers("Round", types=FLOATS)
def round_to_even(x: Tensor) -> Tensor:
    return op("Round", x, mode="half_to_even")


@lowers("Exp", since=6, types=FLOATS)
def exp(x: Tensor) -> Tensor:
    large = x > EXP_SAFE_UP_TO
    result = small_exp(x - where(large, 1, 0)) * where(large, math.e, 1)
    return unproven(keeping_nan(result, x))


def small_exp(x: Tensor) -> Tensor:
    """For `x` up to `EXP_SAFE_UP_TO` and a little more. It may lose NaN."""
    tiny = x < -EXP_SAFE_UP_TO
    return op("Exp", x + where(tiny, 32, 0)) * where(tiny, math.exp(-32), 1)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    last, *rest = (fusible(x.constant(coefficient)) for coefficient in coefficients[::-1])
    return functools.reduce(lambda total, coefficient: total * x + coefficient, rest, last)


def small_expm1(x: Tensor) -> Tensor:
    """For `x` within `SERIES_UP_TO`, where adding one would lose its digits."""
    return polynomial(x, [1 / math.factorial(n) for n in range(1, 7)]) * x


def small_log1p(x: Tensor) -> Tensor:
    return polynomial(x, [(-1) ** n / (n + 1) for n in range(8)]) * x


@lowers("Expm1", types=FLOATS)
def expm1(x: Tensor) -> Tensor:
    return unproven(where(op("Abs", x) < SERIES_UP_TO, small_expm1(x), exp(x) - 1))


@lowers("Log1p", types=FLOATS)
def log1p(x: Tensor) -> Tensor:
    return unproven(where(op("Abs", x) < SERIES_UP_TO, small_log1p(x), op("Log", x + 1)))


@lowers("Reciprocal", since=6, types=FLOATS)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@lowers("Neg", since=6, types=NUMBERS)
def negative(x: Tensor) -> Tensor:
    x = exact(x)
    result = -x
    if not x.is_float:
        result.bounds = -x.bounds[1], -x.bounds[0]
    return result


@lowers("Abs", since=6, types=NUMBERS)
def absolute(x: Tensor) -> Tensor:
    if x.is_float:
        return op("Abs", x)
    x = exact(x)
    return maximum(x, -x).between(0, max(map(abs, x.bounds)))


@lowers("Sign", types=NUMBERS)
def sign(x: Tensor) -> Tensor:
    if x.is_float:
        return op("Sign", x)
    x = exact(x)
    result = minimum(maximum(x, -1), 1)
    return result.between(max(min(x.bounds[0], 0), -1), 1)


@lowers("Not")
def logical_not(x: Tensor) -> Tensor:
    return ~x


lowers("IsNaN", types=FLOATS)(is_nan)


@lowers("IsInf", types={ir.DataType.FLOAT})
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    # Nothing equals NaN, so it stands for a side that is not wanted.
    low = -math.inf if detect_negative else math.nan
    high = math.inf if detect_positive else math.nan
    return equal(x, x.constant(low, FLOAT)) | equal(x, x.constant(high, FLOAT))
