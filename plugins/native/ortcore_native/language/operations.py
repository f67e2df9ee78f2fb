"""Operations that have no Python operator. Each rounds once, so every CPU gives the same bits."""

from collections.abc import Sequence

from ortcore_native.language.types import F32, F64, I64
from ortcore_native.language.values import Operand, Value, alike


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Two plain numbers give an int64."""
    if not isinstance(if_true, Value) and not isinstance(if_false, Value):
        if_true = Value.constant(condition.code, if_true, I64)
    a, b = alike(if_true, if_false)
    lanes = max(condition.lanes, a.lanes)
    a, b = a.splat(lanes), b.splat(lanes)
    return a.derived(f"select {condition}, {a}, {b}")


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once. A CPU without the instruction rounds twice."""
    x, y, z = alike(a, b, c)
    if x.code.target.has_fma:
        return x.intrinsic("fma", y, z)
    return (x.to(F64) * y.to(F64) + z.to(F64)).to(F32) if x.dtype == F32 else x * y + z


def maximum(a: Operand, b: Operand) -> Value:
    """`b` unless `a` is greater: so `b` if either is NaN. One instruction on x86."""
    x, y = alike(a, b)
    return where(x > y, x, y)


def minimum(a: Operand, b: Operand) -> Value:
    """`b` unless `a` is less: so `b` if either is NaN."""
    x, y = alike(a, b)
    return where(x < y, x, y)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def _can_round(x: Value) -> bool:
    # Otherwise LLVM would call the C library.
    return x.code.target.has("sse4.1") or x.code.target.has("neon")


def floor(x: Value) -> Value:
    if _can_round(x):
        return x.intrinsic("floor")
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return x.intrinsic("ceil") if _can_round(x) else -floor(-x)


def trunc(x: Value) -> Value:
    return x.intrinsic("trunc") if _can_round(x) else copysign(floor(abs(x)), x)


def rint(x: Value) -> Value:
    """The nearest whole number; at a tie, the even one."""
    if _can_round(x):
        return x.intrinsic("rint")
    # From here on every float is whole, so adding it rounds.
    whole = 2.0**23 if x.dtype == F32 else 2.0**52
    return where(abs(x) < whole, copysign(abs(x) + whole - whole, x), x)


def copysign(magnitude: Operand, sign: Operand) -> Value:
    x, y = alike(magnitude, sign)
    return x.intrinsic("copysign", y)


def concatenate(parts: Sequence[Value]) -> Value:
    """One vector from 2**n of equal width."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)
