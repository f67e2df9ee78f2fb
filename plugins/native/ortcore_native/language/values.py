"""Scalars and vectors, with Python's operators."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_native.language.code import Code
from ortcore_native.language.types import BOOL, DType, literal, spelled, suffix

Operand: TypeAlias = "Value | int | float"

# For floats, signed integers, and unsigned integers or booleans.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "", ""),
    "//": ("", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def _binary(symbol: str, *, swapped: bool = False) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        instruction = _INSTRUCTIONS[symbol][{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        if not instruction:
            raise TypeError(f"{symbol} is not defined for {a.dtype}")
        dtype = BOOL if "cmp" in instruction else a.dtype
        return a.derived(f"{instruction} {a}, {b.name}", dtype)

    return operator


class Value:
    """A scalar, or a vector of `lanes` elements. A scalar or a number broadcasts to a vector.

    Operands must have one type. `//` and `%` round toward zero. They, and shifts, are undefined
    where C's are, so guard any operand that comes from a model.
    """

    __slots__ = ("code", "dtype", "lanes", "name")
    # So that NumPy's scalars leave the operators to this class.
    __array_ufunc__ = None

    def __init__(self, code: Code, dtype: DType, lanes: int, name: str) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name

    @classmethod
    def constant(cls, code: Code, number: Any, dtype: DType, lanes: int = 1) -> "Value":
        """One number in every lane, or a sequence of numbers."""
        if np.ndim(number):
            items = [f"{spelled(dtype)} {literal(item, dtype)}" for item in number]
            if len(items) > 1:
                return cls(code, dtype, len(items), f"<{', '.join(items)}>")
            number, lanes = number[0], 1
        text = literal(number, dtype)
        return cls(code, dtype, lanes, text if lanes == 1 else f"splat ({spelled(dtype)} {text})")

    @property
    def type(self) -> str:
        return spelled(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `where` or `with k.when(...)`")

    def like(self, number: Any) -> "Value":
        """A constant of this value's type and width."""
        return Value.constant(self.code, number, self.dtype, self.lanes)

    def derived(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> "Value":
        dtype = self.dtype if dtype is None else dtype
        return Value(self.code, dtype, lanes or self.lanes, self.code.assign(instruction))

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """LLVM's overloaded intrinsic `name`, whose result is like this value."""
        arguments = [(value.type, value.name) for value in (self, *others)]
        full_name = f"llvm.{name}.{suffix(self.dtype, self.lanes)}"
        return Value(
            self.code, self.dtype, self.lanes, self.code.call(full_name, self.type, arguments)
        )

    __add__, __radd__ = _binary("+"), _binary("+", swapped=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swapped=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swapped=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", swapped=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", swapped=True)
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", swapped=True)
    __rshift__ = _binary(">>")
    __and__, __or__, __xor__ = _binary("&"), _binary("|"), _binary("^")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.derived(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.dtype.kind == "i":
            return self.intrinsic("abs", Value.constant(self.code, False, BOOL))
        return self.intrinsic("fabs") if self.dtype.kind == "f" else self

    def to(self, dtype: DType, *, in_range: bool = False) -> "Value":
        """Convert as C does. A float that no such integer holds gives the lowest one.

        Args:
            in_range: the caller knows that there is no such float, which saves the test.
        """
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        kinds, sign = (self.dtype.kind == "f", dtype.kind == "f"), self.dtype.kind == "i"
        grows = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if kinds == (True, True):
            operation = "fpext" if grows else "fptrunc"
        elif kinds == (True, False):
            operation = "fptosi" if dtype.kind == "i" else "fptoui"
        elif kinds == (False, True):
            operation = "sitofp" if sign else "uitofp"
        elif grows or dtype.itemsize < self.dtype.itemsize:
            operation = "trunc" if not grows else "sext" if sign else "zext"
        else:
            return self.bits_as(dtype)
        result = self.derived(f"{operation} {self} to {spelled(dtype, self.lanes)}", dtype)
        if kinds != (True, False) or in_range:
            return result
        limits = np.iinfo(dtype)
        fits = (self >= float(limits.min)) & (self < float(limits.max + 1))
        return result.derived(f"select {fits}, {result}, {result.like(limits.min)}")

    def bits_as(self, dtype: DType) -> "Value":
        """The same bits, in as many lanes as they fill."""
        bits = self.lanes * (1 if self.dtype == BOOL else 8 * self.dtype.itemsize)
        lanes = bits // (8 * dtype.itemsize)
        return self.derived(f"bitcast {self} to {spelled(dtype, lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"a vector of {self.lanes} lanes does not broadcast to {lanes}")
        empty = Value(self.code, self.dtype, lanes, "poison")
        return empty.with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: "int | Value") -> "Value":
        if self.lanes == 1:
            return self
        position = f"i64 {index}" if isinstance(index, int) else index
        return self.derived(f"extractelement {self}, {position}", lanes=1)

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        if self.lanes == 1:
            return scalar
        return self.derived(f"insertelement {self}, {scalar}, i64 {index}")

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes at `indices`, counting on into `other`."""
        other = self if other is None else other
        if len(indices) == 1 or self.lanes == 1:
            picked = [(self, other)[i // self.lanes].lane(i % self.lanes) for i in indices]
            result = picked[0].splat(len(indices))
            for position, scalar in enumerate(picked[1:], 1):
                result = result.with_lane(position, scalar)
            return result
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        return self.derived(f"shufflevector {self}, {other}, {mask}", lanes=len(indices))

    def split(self, parts: int) -> "list[Value]":
        width = self.lanes // parts
        return [self.shuffle(range(n * width, (n + 1) * width)) for n in range(parts)]

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine the lanes by halving, an order that no CPU changes. They must number 2**n."""
        return self if self.lanes == 1 else combine(*self.split(2)).reduce(combine)

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)

    def any(self) -> "Value":
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{suffix(BOOL, self.lanes)}"
        return Value(self.code, BOOL, 1, self.code.call(name, "i1", [(self.type, self.name)]))


def alike(*operands: Operand) -> list[Value]:
    """The operands as values of one type and width. At least one must be a value."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    first, lanes = values[0], max(value.lanes for value in values)
    if any(value.dtype != first.dtype for value in values):
        raise TypeError(f"the operands' types differ: {[str(value.dtype) for value in values]}")
    return [
        operand.splat(lanes)
        if isinstance(operand, Value)
        else Value.constant(first.code, operand, first.dtype, lanes)
        for operand in operands
    ]
