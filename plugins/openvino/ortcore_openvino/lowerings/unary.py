"""Functions of one element."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortcore_openvino.network.checks import risky, tamed
from ortcore_openvino.network.numbers import exact, keeping_nan
from ortcore_openvino.network.tensor import (
    FLOAT,
    Tensor,
    equal,
    is_nan,
    maximum,
    minimum,
    op,
    where,
)
from ortcore_openvino.table import FLOATS, NUMBERS, lowers

# OpenVINO's Exp overflows a little before float32 does.
_EXP_SAFE_UP_TO = 80.0
_SERIES_UP_TO = 0.125


@lowers("Sin", "Cos", "Atan", "Asinh", "Floor", since=6, types=FLOATS)
def total_function(x: Tensor, *, node: ir.Node) -> Tensor:
    return op(node.op_type, x)


@lowers(
    *("Tan", "Asin", "Acos", "Sinh", "Cosh", "Acosh", "Atanh", "Log", "Sqrt"), since=6, types=FLOATS
)
def partial_function(x: Tensor, *, node: ir.Node) -> Tensor:
    return risky(op(node.op_type, x))


@lowers("Erf", "Tanh", since=6, types=FLOATS)
def odd_curve(x: Tensor, *, node: ir.Node) -> Tensor:
    if any(reader.op_type in ("Add", "Sum") for reader in node.outputs[0].consumers()):
        # True GELUs are fused already. The signs stop OpenVINO fusing what is only nearly one.
        return tamed(-op(node.op_type, -x))
    return tamed(op(node.op_type, x))


@lowers("Ceil", since=6, types=FLOATS)
def ceil(x: Tensor) -> Tensor:
    return op("Ceiling", x)


@lowers("Round", types=FLOATS)
def round_to_even(x: Tensor) -> Tensor:
    return op("Round", x, mode="half_to_even")


@lowers("Exp", since=6, types=FLOATS)
def exp(x: Tensor) -> Tensor:
    large = x > _EXP_SAFE_UP_TO
    result = op("Exp", x - where(large, 1, 0)) * where(large, math.e, 1)
    return risky(tamed(keeping_nan(result, x)))


def _near_zero(x: Tensor, coefficients: Sequence[float], elsewhere: Tensor) -> Tensor:
    """A power series with no constant term, where adding one would lose the digits of `x`."""
    series = x * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        series = (series + coefficient) * x
    return where(op("Abs", x) < _SERIES_UP_TO, series, elsewhere)


@lowers("Expm1", types=FLOATS)
def expm1(x: Tensor) -> Tensor:
    return _near_zero(x, [1 / math.factorial(n) for n in range(1, 7)], exp(x) - 1)


@lowers("Log1p", types=FLOATS)
def log1p(x: Tensor) -> Tensor:
    return risky(_near_zero(x, [(-1) ** n / (n + 1) for n in range(8)], op("Log", x + 1)))


@lowers("Reciprocal", since=6, types=FLOATS)
def reciprocal(x: Tensor) -> Tensor:
    return risky(1 / x)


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
    result = maximum(x, -x)
    result.bounds = 0, max(map(abs, x.bounds))
    return result


@lowers("Sign", types=NUMBERS)
def sign(x: Tensor) -> Tensor:
    if x.is_float:
        return op("Sign", x)
    x = exact(x)
    result = minimum(maximum(x, -1), 1)
    result.bounds = max(min(x.bounds[0], 0), -1), 1
    return result


@lowers("Not")
def logical_not(x: Tensor) -> Tensor:
    return ~x


@lowers("IsNaN", types=FLOATS)
def nan_test(x: Tensor) -> Tensor:
    return is_nan(x)


@lowers("IsInf", types={ir.DataType.FLOAT})
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    # Nothing equals NaN, so it stands for a side that is not wanted.
    low, high = (
        -math.inf if detect_negative else math.nan,
        math.inf if detect_positive else math.nan,
    )
    return equal(x, x.constant(low, FLOAT)) | equal(x, x.constant(high, FLOAT))
