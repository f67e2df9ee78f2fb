"""Arithmetic that is right where OpenVINO's own is not: large integers, indices and NaN."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_openvino.network.shapes import size_of
from ortcore_openvino.network.tensor import (
    EXACT_RANGE,
    FLOAT,
    INT,
    INT_RANGE,
    Bounds,
    Tensor,
    is_nan,
    op,
    where,
)

TOO_LARGE = "an integer is too large for OpenVINO to compute with exactly"
OUT_OF_RANGE = "an index is out of range"

# Below this, sizes and such constants are taken not to overflow int32 between them.
_SMALL_CONSTANT = 2**16


def exact(x: Tensor) -> Tensor:
    """An operand that any kernel computes with exactly. Floats pass unchanged."""
    if x.is_float:
        return x
    x = x.to(INT)
    x.checks.require(x, EXACT_RANGE, TOO_LARGE)
    return x


def is_size_arithmetic(*operands: Tensor) -> bool:
    """Whether these are a few sizes and small constants, which OpenVINO keeps in int32."""
    return all(
        x.dtype == INT
        and x.from_shapes
        and (x.data is None or max(map(abs, x.bounds)) <= _SMALL_CONSTANT)
        for x in operands
    )


def comparable(*operands: Tensor) -> list[Tensor]:
    return list(operands if is_size_arithmetic(*operands) else map(exact, operands))


def arithmetic(function: Callable[[Any, Any], Any], a: Tensor, b: Tensor) -> Tensor:
    """Add, subtract or multiply."""
    if a.is_float:
        return function(a, b)
    sizes = is_size_arithmetic(a, b)
    a, b = comparable(a, b)
    result: Tensor = function(a, b)
    corners = [function(*pair) for pair in itertools.product(a.bounds, b.bounds)]
    bounds = min(corners), max(corners)
    result.bounds = intersection(bounds, INT_RANGE)
    if sizes:
        return result
    if function is operator.mul and result.bounds != bounds:
        # The product may have wrapped around, so it is judged in float.
        forbid_large(a.to(FLOAT) * b.to(FLOAT))
        result.bounds = intersection(bounds, EXACT_RANGE)
    return exact(result)


def intersection(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def forbid_large(x: Tensor) -> None:
    """Check that floats which stand for integers are small enough to be exact."""
    x.checks.forbid(~(op("Abs", x) <= EXACT_RANGE[1]), TOO_LARGE)


def whole(x: Tensor, bounds: Bounds = EXACT_RANGE) -> Tensor:
    """Floats as integers, rounded towards zero. The caller has made sure of `bounds`."""
    result = x.to(INT)
    result.bounds = bounds
    return result


def checked_index(indices: Tensor, x: Tensor, axis: int, *, safe: bool = True) -> Tensor:
    """Indices into one axis of `x`, which raise an alarm if they are out of range.

    If `safe`, they are also counted from the front, and bad ones are replaced by zero: most of
    OpenVINO's kernels would reach outside the tensor before the alarm is read.
    """
    indices, size, checks = indices.to(INT), x.dims[axis], x.checks
    low, high = indices.bounds
    if size is not None and (indices.source is not None or (-size <= low and high < size)):
        checks.require(indices, (-size, size - 1), OUT_OF_RANGE)
        return where(indices < 0, indices + size, indices) if safe and low < 0 else indices
    length = size_of(x, axis)
    bad = indices >= length if low >= 0 else (indices >= length) | (indices < -length)
    checks.forbid(bad, OUT_OF_RANGE)
    if not safe:
        return indices
    return where(bad, 0, indices if low >= 0 else where(indices < 0, indices + length, indices))


def keeping_nan(result: Tensor, *operands: Tensor) -> Tensor:
    """`result`, with NaN wherever an operand has one, for kernels that lose it."""
    special = result.special
    for x in operands:
        if not (x.checks.is_finite(x) or (x.data is not None and not np.isnan(x.data).any())):
            result = where(is_nan(x), x, result)
    result.special = special
    return result


def nan_where(condition: Tensor, result: Tensor) -> Tensor:
    special = result.special
    result = where(condition, np.nan, result)
    result.special = special
    return result
