"""The conditions under which a program's answer is right.

Core ML has 32-bit integers and checks no index. What cannot be proved while building is checked
on the host if it concerns an input, and otherwise by added operations, called alarms, whose
results are one more output.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.shapes import Size
from ortcore_coreml.mil.tensor import INT, INT_RANGE, SINGLE, Bounds, Tensor, build_state, op

# An estimate in float32 that is below this leaves room for any rounding.
_SAFE_ESTIMATE = 2.0**31 - 2.0**21
OVERFLOW = "an integer does not fit Core ML's 32 bits"


def forbid(bad: Tensor, fault: str) -> None:
    """Decline the calls in which any element of `bad` is true."""
    if bad.data is None:
        build_state().alarms.append((bad, f"{build_state().subject}: {fault}"))
    elif bad.data.any():
        raise Unsupported(fault, "inexact")


def verdicts() -> Tensor:
    """1 for each alarm that went off, else 0."""
    # Reduced as floats, since the Neural Engine has no integers.
    flags = [bad.to(build_state().floats) for bad, _ in build_state().alarms]
    worst = (shapes.reduce("max", flag, range(flag.rank), keep=False) for flag in flags)
    return shapes.concat([shapes.unsqueeze(flag, [0]) for flag in worst], 0).to(INT)


def require(x: Tensor, bounds: Bounds, fault: str) -> Tensor:
    """`x`, whose integers are within `bounds` even in a call that will be declined."""
    low, high = max(bounds[0], INT_RANGE[0]), min(bounds[1], INT_RANGE[1])
    if low <= x.bounds[0] and x.bounds[1] <= high:
        return x
    if x.source is not None:
        build_state().limits.setdefault(x.source, []).append(
            (low, high, f"{build_state().subject}: {fault}")
        )
        return x.within(low, high)
    clamped = x.apply("maximum", low).apply("minimum", high)
    forbid(clamped.differs(x), fault)
    return clamped.within(max(low, x.bounds[0]), min(high, x.bounds[1]))


def index(x: Tensor, size: Size) -> Tensor:
    """Indices into an axis, counted from its start: Core ML takes no negative ones."""
    fault = "an index is out of range"
    if isinstance(size, int):
        x = require(x, (-size, size - 1), fault)
        if x.data is not None:
            return x.like(np.where(x.data < 0, x.data.astype(np.int64) + size, x.data))
    elif x.bounds[0] < -size.bounds[0] or x.bounds[1] >= size.bounds[0]:
        length = shapes.scalar(size)
        clamped = x.apply("maximum", -length).apply("minimum", length - 1)
        forbid(clamped.differs(x), fault)
        x = clamped.within(min(x.bounds[0], 0), INT_RANGE[1])
    if x.bounds[0] < 0:
        x = x + (x < 0).to(INT) * shapes.scalar(size)
    return x.within(0, shapes.bounds_of(size)[1] - 1)


def exactly(compute: Callable[..., Tensor], bounds: Bounds, *operands: Tensor) -> Tensor:
    """`compute` of the operands. For integers the true result is within `bounds`."""
    result = compute(*operands)
    if result.is_float:
        return result
    if bounds[0] < INT_RANGE[0] or bounds[1] > INT_RANGE[1]:
        forbid_large(compute(*(operand.to(SINGLE) for operand in operands)))
    return bounded(result, bounds)


def bounded(x: Tensor, bounds: Bounds) -> Tensor:
    """Clamp integers whose true values are within `bounds`, in case they have wrapped round."""
    low, high = bounds
    if not x.is_float and (low < INT_RANGE[0] or high > INT_RANGE[1]):
        x = x.apply("maximum", low) if low > INT_RANGE[0] else x
        x = x.apply("minimum", high) if high < INT_RANGE[1] else x
    return x.within(low, high)


def forbid_large(estimate: Tensor) -> None:
    """Decline the calls in which these floats are NaN, or near the end of int32."""
    forbid(~(op("abs", x=estimate.to(SINGLE)) < _SAFE_ESTIMATE), OVERFLOW)


def type_range(dtype: np.dtype[Any]) -> Bounds:
    limits = np.iinfo(dtype)
    return max(int(limits.min), INT_RANGE[0]), min(int(limits.max), INT_RANGE[1])


def as_type(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Integers as ONNX's `dtype` would hold them: the narrow types wrap round."""
    low, high = type_range(dtype)
    if dtype.itemsize >= INT.itemsize or (low <= x.bounds[0] and x.bounds[1] <= high):
        return require(x, (low, high), OVERFLOW)
    count = high - low + 1
    wrapped = x - x // count * count
    if low:
        wrapped = wrapped - (wrapped > high).to(INT) * count
    return wrapped.within(low, high)
