"""Arithmetic between tensors. Integer results carry bounds, or a guard against overflow."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore_coreml.builders.table import FLOATS, INTEGERS, builder, refuse_if
from ortcore_coreml.builders.unary import absolute
from ortcore_coreml.mil import guards, nans, shapes
from ortcore_coreml.mil.tensor import INT, Tensor, op

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
}
_MAX_INTEGER_EXPONENT = 8


def checked(operation: Callable[[Any, Any], Any], a: Tensor, b: Tensor) -> Tensor:
    corners = list(itertools.starmap(operation, itertools.product(a.bounds, b.bounds)))
    return guards.exactly(operation, (min(corners), max(corners)), a, b)


@builder(*_OPERATIONS, since=7)
def basic(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    return checked(_OPERATIONS[node.op_type], a, b)


def _divisor(b: Tensor) -> Tensor:
    if b.bounds[0] > 0 or b.bounds[1] < 0:
        return b
    is_zero = b.equals(0)
    guards.forbid(is_zero, "an integer is divided by zero")
    return (b + is_zero.to(INT)).within(b.bounds[0], max(b.bounds[1], 1))


@builder("Div", since=7)
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_float:
        return a / b
    b = _divisor(b)
    if a.bounds[0] >= 0 and b.bounds[0] >= 0:
        return (a // b).within(0, a.bounds[1])
    # ONNX rounds towards zero, and MIL downwards.
    size = absolute(a)
    quotient = size // absolute(b) * op("sign", x=a) * op("sign", x=b)
    return quotient.within(-size.bounds[1], size.bounds[1])


@builder("Mod", types=INTEGERS)
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """MIL's `mod` does not say which sign its result has."""
    b = _divisor(b)
    size, largest = absolute(b), max(map(abs, b.bounds))
    rest = (absolute(a) - absolute(a) // size * size) * op("sign", x=a)
    if not fmod:
        rest = rest + (op("sign", x=rest) * op("sign", x=b) < 0).to(INT) * b
    is_natural = (a if fmod else b).bounds[0] >= 0
    return rest.within(0 if is_natural else 1 - largest, largest - 1)


@builder("Pow", since=7)
def power(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_float:
        exponent = y.weights("the exponent of an integer")
        is_small = exponent.size == 1 and 1 <= exponent.item() <= _MAX_INTEGER_EXPONENT
        refuse_if(not is_small or exponent.item() % 1, "Core ML's powers of integers are not exact")
        factors = [shapes.with_rank(x, y.rank)] * int(exponent.item())
        return functools.reduce(functools.partial(checked, operator.mul), factors)
    if y.data is not None and np.all(y.data.astype(x.dtype) == 2):
        # coremltools cancels a `pow` by 2 against a `sqrt`, which is wrong for negative numbers.
        return shapes.expand(x * x, y.data.shape)
    return x.apply("pow", y.to(x.dtype))


@builder("Max", "Min", since=8)
def extreme(*operands: Tensor, node: ir.Node) -> Tensor:
    name, pick = ("maximum", max) if node.op_type == "Max" else ("minimum", min)
    result = functools.reduce(lambda a, b: a.apply(name, b), operands)
    result = nans.restored(result, *operands)
    return result.within(*map(pick, zip(*(operand.bounds for operand in operands))))


@builder("Sum", since=8, types=FLOATS)
def total(*operands: Tensor) -> Tensor:
    return functools.reduce(operator.add, operands)


@builder("Mean", since=8, types=FLOATS)
def mean(*operands: Tensor) -> Tensor:
    return total(*operands) / len(operands)
