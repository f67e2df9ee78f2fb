"""Sizes that depend on a length which changes from call to call, so that one plan serves many.

A `Size` holds its value at every length of a range, and does an integer's arithmetic on them all.
Whatever asks it for a plain answer, as a comparison or `int()` does, gets that of the present
length, and the lengths at which the answer would differ are no longer served. So code that was
written for integers is right for every length that is left.
"""

import itertools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any


class Lengths:
    """The lengths of a range that one plan serves. `select` makes one of them the present one."""

    def __init__(self, span: range, length: int) -> None:
        self._span, self.at = span, span.index(length)
        self.served = (True,) * len(span)
        self._sizes: dict[tuple[int, ...], Size] = {}
        # A model's layers repeat the same arithmetic.
        self._results: dict[Hashable, Any] = {}
        self._values: dict[int, frozenset[int]] = {}
        self.length: Any = self.size(span)

    def select(self, length: int) -> bool:
        """Returns whether it is served."""
        if length not in self._span or not self.served[length - self._span.start]:
            return False
        self.at = length - self._span.start
        return True

    def size(self, values: Iterable[int]) -> "Size | int":
        """The size with a value for each length, or a plain integer if those served have one."""
        values = tuple(values)
        if len(set(itertools.compress(values, self.served))) == 1:
            return values[self.at]
        return self._sizes.setdefault(values, Size(self, values))

    def require(self, holds: Iterable[bool]) -> None:
        served = tuple(map(operator.and_, self.served, holds))
        if served != self.served:
            self.served, self._values = served, {}

    def values_of(self, size: "Size") -> frozenset[int]:
        if id(size) not in self._values:
            self._values[id(size)] = frozenset(itertools.compress(size.values, self.served))
        return self._values[id(size)]

    def apply(self, function: Callable[..., Any], *operands: Any, is_test: bool = False) -> Any:
        """`function` at each length. A test gives the present answer, and keeps those alike."""
        key = function, *[(id(x),) if type(x) is Size else x for x in operands]
        if key not in self._results:
            columns = (x.values if type(x) is Size else itertools.repeat(x) for x in operands)
            results = list(map(function, *columns))
            if is_test:
                self.require(result == results[self.at] for result in results)
            self._results[key] = results[self.at] if is_test else self.size(results)
        return self._results[key]


def _method(function: Callable[..., Any], *, swap: bool = False, is_test: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if type(other) is not Size or other.lengths is not self.lengths:
            if not hasattr(other, "__index__"):
                if not isinstance(other, numbers.Real):
                    return NotImplemented
                return function(other, int(self)) if swap else function(int(self), other)
            other = operator.index(other)
        left, right = (other, self) if swap else (self, other)
        if function in (_quotient, _remainder) and not right:
            raise ZeroDivisionError("integer division by zero")
        return self.lengths.apply(function, left, right, is_test=is_test)

    return method


# A divisor is 0 only at lengths that are not served.
def _quotient(x: int, y: int) -> int:
    return x // (y or 1)


def _remainder(x: int, y: int) -> int:
    return x % (y or 1)


class Size:
    """An integer that depends on the length."""

    __slots__ = ("lengths", "values")
    # Makes NumPy's scalars leave their arithmetic with a size to it.
    __array_ufunc__ = None

    def __init__(self, lengths: Lengths, values: tuple[int, ...]) -> None:
        self.lengths, self.values = lengths, values

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, swap=True)
    __floordiv__, __rfloordiv__ = _method(_quotient), _method(_quotient, swap=True)
    __mod__, __rmod__ = _method(_remainder), _method(_remainder, swap=True)
    __eq__, __ne__ = _method(operator.eq, is_test=True), _method(operator.ne, is_test=True)
    __lt__, __le__ = _method(operator.lt, is_test=True), _method(operator.le, is_test=True)
    __gt__, __ge__ = _method(operator.gt, is_test=True), _method(operator.ge, is_test=True)

    def __neg__(self) -> Any:
        return self.lengths.apply(operator.neg, self)

    def __abs__(self) -> Any:
        return self.lengths.apply(abs, self)

    def __bool__(self) -> bool:
        return bool(self.lengths.apply(bool, self, is_test=True))

    def __index__(self) -> int:
        return int(self.lengths.apply(int, self, is_test=True))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __hash__(self) -> int:
        return hash(present(self))

    def __repr__(self) -> str:
        return repr(present(self))


def present(size: Any) -> Any:
    """A size at the present length. Like the functions below, this rules out no length."""
    return size.values[size.lengths.at] if type(size) is Size else size


def varies(size: Any) -> bool:
    """Whether it is a size that differs among the lengths served."""
    return type(size) is Size and len(size.lengths.values_of(size)) > 1


def at_each_length(function: Callable[..., int], size: Any, *numbers: int) -> Any:
    """`function(size, *numbers)`, which may compare its integers as it likes."""
    if type(size) is Size:
        return size.lengths.apply(function, size, *numbers)
    return function(size, *numbers)


def greatest(size: Any) -> int:
    """The most that a size is at any length served."""
    return int(max(size.lengths.values_of(size)) if type(size) is Size else size)


def common_factor(size: Any, number: int) -> int:
    """The greatest divisor of `number` that divides a size at every length served."""
    return math.gcd(number, *(size.lengths.values_of(size) if type(size) is Size else (size,)))
