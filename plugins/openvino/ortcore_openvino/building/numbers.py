"""Arithmetic that is right where OpenVINO's own is not: large integers, indices and NaN."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_openvino.building.checks import assume_finite, forbid, require
from ortcore_openvino.building.shapes import shape_of, size_of
from ortcore_openvino.building.tensor import (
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

# With room for the rounding of the float in which it is checked.
_SAFELY_32_BITS = 2.0**31 - 2**10
# So many rows, each too long for 32 bits, would take over 128 GiB.
_FITS_NO_MEMORY = 64


def exact(x: Tensor) -> Tensor:
    """An operand that any kernel computes with exactly. Floats pass unchanged."""
    if x.is_float:
        return x
    x = x.to(INT)
    require(x, EXACT_RANGE, TOO_LARGE)
    return x


def arithmetic(function: Callable[[Any, Any], Any], a: Tensor, b: Tensor) -> Tensor:
    """Add, subtract or multiply. A result of integers may take all 32 bits."""
    if a.is_float:
        return function(a, b)
    a, b = exact(a), exact(b)
    result: Tensor = function(a, b)
    corners = [function(*pair) for pair in itertools.product(a.bounds, b.bounds)]
    bounds = min(corners), max(corners)
    result.bounds = intersection(bounds, INT_RANGE)
    if result.bounds != bounds:
        # The product may have wrapped around, so it is checked in float.
        forbid_large(a.to(FLOAT) * b.to(FLOAT), _SAFELY_32_BITS)
    return result


def floor_divide(a: Tensor, b: Tensor, offset: Tensor, divisor: Tensor) -> Tensor:
    """(a * b + offset) // divisor, however large the product. The divisor is below 2^23."""
    floats = [x.to(FLOAT) for x in (a, b, offset, divisor)]
    estimate = op("Floor", (floats[0] * floats[1] + floats[2]) / floats[3]).to(INT)
    # Both products wrap around alike, and so their small difference is right.
    rest = a * b + offset - estimate * divisor
    return estimate + op("Floor", rest.to(FLOAT) / floats[3]).to(INT)


def intersection(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def forbid_large(x: Tensor, limit: float = EXACT_RANGE[1]) -> None:
    """Check that floats which stand for integers are small enough to be exact."""
    forbid(~(op("Abs", x) <= limit), TOO_LARGE)


def whole(x: Tensor, bounds: Bounds = EXACT_RANGE) -> Tensor:
    """Floats as integers, rounded towards zero. The caller has made sure of `bounds`."""
    return x.to(INT).between(*bounds)


def checked_index(indices: Tensor, x: Tensor, axis: int, *, safe: bool = True) -> Tensor:
    """Indices into one axis of `x`, which raise an alarm if they are out of range.

    If `safe`, they are also counted from the front, and bad ones are replaced by zero: most of
    OpenVINO's kernels would reach outside the tensor before the alarm is read.
    """
    indices, size = indices.to(INT), x.dims[axis]
    if size is None or size > EXACT_RANGE[1]:
        indices = exact(indices)  # Comparisons and choices are made in float.
    low, high = indices.bounds
    if size is not None and (indices.source is not None or (-size <= low and high < size)):
        require(indices, (-size, size - 1), OUT_OF_RANGE)
        return where(indices < 0, indices + size, indices) if safe and low < 0 else indices
    length = size_of(x, axis)
    bad = indices >= length if low >= 0 else (indices >= length) | (indices < -length)
    forbid(bad, OUT_OF_RANGE)
    if not safe:
        return indices
    return where(bad, 0, indices if low >= 0 else where(indices < 0, indices + length, indices))


def keeping_nan(result: Tensor, *operands: Tensor) -> Tensor:
    """`result`, with NaN wherever an operand has one, for kernels that lose it."""
    for x in operands:
        if not (assume_finite(x) or (x.data is not None and not np.isnan(x.data).any())):
            result = where(is_nan(x), x, result)
    return result


def within_32_bits(result: Tensor, *operands: Tensor) -> Tensor:
    """Check that an axis into which `operands` were merged or joined has a size that fits."""
    known = math.prod(filter(None, result.dims))
    if None in result.dims and known < _FITS_NO_MEMORY:
        counts = [op("ReduceProd", shape_of(x).to(FLOAT), [0], keep_dims=False) for x in operands]
        total = functools.reduce(operator.add, counts)
        forbid(total >= _SAFELY_32_BITS * known, "a size may not fit 32 bits")
    return result
