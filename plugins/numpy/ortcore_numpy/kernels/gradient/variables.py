"""Reverse-mode differentiation. Derivatives are variables too, so they can be differentiated."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortcore.plugin import Array

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Variable | Array | float"
# An operand, and the function from the result's gradient to the operand's.
Source: TypeAlias = "tuple[Variable, Callable[[Variable], Variable]]"

_serials = itertools.count()


class Variable:
    """An array that remembers how it was computed. Floats are held as float64."""

    def __init__(self, value: Array | float, *sources: Source, varies: bool = False) -> None:
        array = np.asarray(value)
        self.value = array.astype(np.float64, copy=False) if "float" in array.dtype.name else array
        self.sources = [source for source in sources if source[0].varies]
        self.varies: bool = varies or bool(self.sources)
        self.serial = next(_serials)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def __add__(self, other: Operand) -> "Variable":
        a, b = self, variable(other)
        return Variable(
            a.value + b.value, (a, lambda g: g.sum_to(a.shape)), (b, lambda g: g.sum_to(b.shape))
        )

    def __mul__(self, other: Operand) -> "Variable":
        a, b = self, variable(other)
        return Variable(
            a.value * b.value,
            (a, lambda g: (g * b).sum_to(a.shape)),
            (b, lambda g: (g * a).sum_to(b.shape)),
        )

    def __pow__(self, other: Operand) -> "Variable":
        a, b = self, variable(other)
        return Variable(
            a.value**b.value,
            (a, lambda g: (g * b * a ** (b - 1 + (b.value == 0))).sum_to(a.shape)),
            (b, lambda g: (g * a**b * a.log()).sum_to(b.shape)),
        )

    def __neg__(self) -> "Variable":
        return self * -1.0

    def __sub__(self, other: Operand) -> "Variable":
        return self + -variable(other)

    def __truediv__(self, other: Operand) -> "Variable":
        return self * variable(other) ** -1.0

    def __matmul__(self, b: "Variable") -> "Variable":
        """For operands of at least two axes."""
        return Variable(
            self.value @ b.value,
            (self, lambda g: (g @ b.transposed()).sum_to(self.shape)),
            (b, lambda g: (self.transposed() @ g).sum_to(b.shape)),
        )

    def exp(self) -> "Variable":
        return Variable(np.exp(self.value), (self, lambda g: g * self.exp()))

    def log(self) -> "Variable":
        return Variable(np.log(self.value), (self, lambda g: g / self))

    def transposed(self) -> "Variable":
        return Variable(self.value.swapaxes(-1, -2), (self, Variable.transposed))

    def reshape(self, *shape: int) -> "Variable":
        return Variable(self.value.reshape(shape), (self, lambda g: g.reshape(*self.shape)))

    def sum(self, axes: Sequence[int]) -> "Variable":
        """The summed axes stay, with size one."""
        total = self.value.sum(tuple(axes), keepdims=True)
        return Variable(total, (self, lambda g: g + np.zeros(self.shape)))

    def sum_to(self, shape: Shape) -> "Variable":
        """The transpose of broadcasting from `shape`."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(*shape)

    def take(self, positions: Array) -> "Variable":
        """The elements at flat `positions`, where -1 gives zero."""
        picked = np.append(self.value, 0.0)[positions]
        return Variable(picked, (self, lambda g: g.put(positions, self.shape)))

    def put(self, positions: Array, shape: Shape) -> "Variable":
        """The transpose of `take` from an array of `shape`."""
        sums = np.bincount(positions.ravel() + 1, self.value.ravel(), math.prod(shape) + 1)
        return Variable(sums[1:].reshape(shape), (self, lambda g: g.take(positions)))

    def positions(self) -> Array:
        return np.arange(self.value.size).reshape(self.shape)


def variable(operand: Operand) -> Variable:
    return operand if isinstance(operand, Variable) else Variable(operand)


def independent(x: Variable) -> Variable:
    """A copy of `x` to differentiate by. An outer differentiation still sees through it."""
    return Variable(x.value, (x, lambda g: g), varies=True)


def gradients(y: Variable, xs: Sequence[Variable]) -> list[Variable]:
    """The derivatives of the sum of `y` by `xs`, which are independent and made in a row."""
    found = {y.serial: Variable(np.ones(y.shape))}
    newest_x = max(x.serial for x in xs)
    # Newest first: a variable's gradient is complete once all that came after it are done.
    waiting = [(-y.serial, y)]
    while waiting and waiting[0][1].serial > newest_x:
        _, result = heapq.heappop(waiting)
        gradient = found.pop(result.serial)
        for source, pull_back in result.sources:
            if source.serial in found:
                found[source.serial] += pull_back(gradient)
            else:
                found[source.serial] = pull_back(gradient)
                heapq.heappush(waiting, (-source.serial, source))
    return [found.get(x.serial) or Variable(np.zeros(x.shape)) for x in xs]
