"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, element_type, tensor_dtype
from ortcore_qnn.builders.table import builder, require_known
from ortcore_qnn.interface import LARGEST_RESULT
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import (
    BOOL,
    FLOAT,
    INT,
    MASK_THRESHOLD,
    Operand,
    constant,
    storage_type,
)

# Past this, float16 steps are too coarse for an angle.
_LARGEST_ANGLE = 16
_LARGEST_EXPONENT = 64
# The library's powers are garbage below float32's range.
_LOWEST_LOG_OF_POWER = -80
# These make whole numbers of whole numbers.
_KEEPING_WHOLE = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Concat", "Gather", "Where", "Add", "Sub", "Mul", "Neg", "Abs"}
    | {"Min", "Max", "Clip", "Relu"}
)


@builder("Add", "Sub", "Mul", since=7)
def arithmetic(net: Net, x: Operand, y: Operand, *, node: ir.Node) -> Operand:
    maximum = node.inputs[1] and node.inputs[1].producer()
    if x.dtype == FLOAT and node.op_type == "Sub" and maximum and maximum.op_type == "ReduceMax":
        a.require_precise_scores(net, y)  # A softmax, written out.
    step: Any = {"Add": a.add, "Sub": a.subtract, "Mul": a.multiply}[node.op_type]
    return a.wrapped(net, step(net, x, y), element_type(node.outputs[0]))


@builder("Div", since=7)
def div(net: Net, x: Operand, y: Operand, *, node: ir.Node) -> Operand:
    if x.dtype == FLOAT and _is_truncated(node.outputs[0]):
        reason = "its result is truncated, and QNN's quotient of a multiple may not be whole"
        raise Unsupported(reason, "inexact")
    return a.wrapped(net, a.divide(net, x, y), element_type(node.outputs[0]))


def _is_truncated(quotient: ir.Value) -> bool:
    """Whether a float goes on to Floor, Ceil or a cast to integers."""
    pending, seen = [quotient], set[ir.Node]()
    while pending:
        for reader in set(pending.pop().consumers()) - seen:
            seen.add(reader)
            dtype = tensor_dtype(reader.outputs[0])
            is_cast = reader.op_type in ("Cast", "CastLike")
            if reader.op_type in ("Floor", "Ceil") or (is_cast and dtype and dtype.is_integer()):
                return True
            if is_cast or reader.op_type in _KEEPING_WHOLE:
                pending += reader.outputs
    return False


@builder("Mod")
def mod(net: Net, x: Operand, y: Operand, *, fmod: int) -> Operand:
    if x.dtype != INT:
        raise Unsupported("QNN has remainders only of integers", "type")
    require_known("fmod", fmod, 0, 1)
    if fmod:
        multiple = a.elementwise(net, "Multiply", a.divide(net, x, y), y)
        return a.elementwise(net, "Subtract", x, multiple)
    a.require_integer_division(net, x, y)
    return a.elementwise(net, "Mod", x, y)


@builder("Pow", since=7)
def power(net: Net, x: Operand, y: Operand) -> Operand:
    if x.dtype == INT:
        raise Unsupported("QNN has powers only of floats", "type")
    data = y.data
    if data is None or data.size != 1:
        y = a.cast(net, y, FLOAT)
        logarithm = a.multiply(net, a.log(net, x), y)
        what = "overflows float16, or underflows it by far"
        net.require(logarithm, _LOWEST_LOG_OF_POWER, math.log(LARGEST_RESULT), what)
        return a.elementwise(net, "Power", x, y)
    exponent = float(data.item())
    x = net.reshape(x, np.broadcast_shapes(x.shape, y.shape))
    if exponent == 0.5:
        return a.square_root(net, x)
    if exponent in (1, 2):
        return x if exponent == 1 else a.multiply(net, x, x)
    if not exponent:
        raise Unsupported("QNN makes 0 of 0 to the power 0")
    if not abs(exponent) <= _LARGEST_EXPONENT:
        raise Unsupported("its exponent would magnify the rounding of float16", "inexact")
    edge = LARGEST_RESULT ** (1 / math.copysign(max(abs(exponent), 1), exponent))
    low, high = (0, edge) if exponent > 0 else (max(edge, a.SMALLEST_NORMAL), LARGEST_RESULT)
    what = "has a result that is not finite in float16"
    net.require(x, low, high, what, absolute=exponent.is_integer())
    # The library's power of -0 can be any number, and so can one that underflows by far.
    base = a.elementwise(net, "Abs", x)
    if abs(exponent) > 2:
        kind = "Maximum" if exponent > 0 else "Minimum"
        base = a.elementwise(net, kind, base, math.exp(a.LOWEST_EXPONENT / exponent))
    magnitude = a.elementwise(net, "Power", base, exponent)
    return a.multiply(net, magnitude, a.sign(net, x)) if exponent % 2 == 1 else magnitude


@builder("Sum", "Mean", since=6)
def total(net: Net, *terms: Operand, node: ir.Node) -> Operand:
    if node.op_type == "Mean" and len(terms) > 1:
        terms = tuple(a.multiply(net, term, 1 / len(terms)) for term in terms)
    return functools.reduce(functools.partial(a.add, net), terms)


@builder("Max", "Min", since=6)
def extreme(net: Net, *terms: Operand, node: ir.Node) -> Operand:
    kind = "Maximum" if node.op_type == "Max" else "Minimum"
    return functools.reduce(functools.partial(a.elementwise, net, kind), terms)


@builder("Greater", "Less", "GreaterOrEqual", "LessOrEqual", since=7)
def ordering(net: Net, x: Operand, y: Operand, *, node: ir.Node) -> Operand:
    return a.compare(net, node.op_type.replace("Or", ""), x, y)


@builder("Equal", since=7)
def equal(net: Net, x: Operand, y: Operand) -> Operand:
    data = y.data
    if y.masked and data is not None and data.size == 1 and y.rank <= x.rank:
        # Attention asks which rows are wholly masked. Softmax declines those, so none is here.
        net.require(x, MASK_THRESHOLD, math.inf, "compares values that do not fit float16")
        return a.compare(net, "Less", x.unmasked(), MASK_THRESHOLD)
    return a.compare(net, "Equal", x, y)


@builder("And", "Or", "Xor", since=7)
@builder("Not", "Floor", "Ceil", "Asin")
def same_name(net: Net, *terms: Operand, node: ir.Node) -> Operand:
    return a.elementwise(net, node.op_type, *terms)


@builder("Round")
def round_to_even(net: Net, x: Operand) -> Operand:
    """From 1024 on float16 has only whole numbers, and the library rounds that one up."""
    is_whole = a.compare(net, "GreaterEqual", a.elementwise(net, "Abs", x), 1024)
    return a.select(net, is_whole, x, a.elementwise(net, "Round", x))


@builder("Atan")
def arctangent(net: Net, x: Operand) -> Operand:
    """The library's overflows for large values."""
    x = a.clamp(net, x, -(2**14), 2**14)
    return _straight_near_zero(net, x, a.elementwise(net, "Atan", x))


@builder("Abs", since=6)
def absolute(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    return a.wrapped(net, a.elementwise(net, "Abs", x), element_type(node.outputs[0]))


@builder("Neg", since=6)
def neg(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    if x.dtype == INT:
        return a.wrapped(net, a.subtract(net, 0, x), element_type(node.outputs[0]))
    return a.elementwise(net, "Neg", x)


@builder("Sin", "Cos")
def wave(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    net.require(x, -_LARGEST_ANGLE, _LARGEST_ANGLE, "has an angle too large for float16")
    y = a.elementwise(net, node.op_type, x)
    return _straight_near_zero(net, x, y) if node.op_type == "Sin" else y


def _straight_near_zero(net: Net, x: Operand, curve: Operand) -> Operand:
    """Near 0 the library's Sin and Atan lose their digits or their sign, and `x` is closer."""
    return a.select(net, a.compare(net, "Less", a.elementwise(net, "Abs", x), 0.125), x, curve)


builder("Sqrt", since=6)(a.square_root)
builder("Exp", since=6)(a.exp)
builder("Log", since=6)(a.log)
builder("Sign")(a.sign)
builder("Where")(a.select)


@builder("Reciprocal", since=6)
def reciprocal(net: Net, x: Operand) -> Operand:
    return a.divide(net, 1.0, x)


@builder("IsNaN", "IsInf")
def not_finite(net: Net, x: Operand, **detected: int) -> Operand:
    """The NPU cannot tell NaN from infinity or overflow, so calls with any of them are declined."""
    net.require(x, -LARGEST_RESULT, LARGEST_RESULT, "meets a value that is not finite in float16")
    return a.unary(net, "IsNan", x, BOOL)


@builder("Cast", since=6)
@builder("CastLike")
def cast(
    net: Net, x: Operand, like: Operand | None = None, *, node: ir.Node, **how: Any
) -> Operand:
    source, target = element_type(node.inputs[0]), element_type(node.outputs[0])
    for dtype in (source, target):
        if storage_type(dtype) not in (FLOAT, INT, BOOL):
            raise Unsupported(f"QNN has no {dtype} tensors", "type")
    producer = node.inputs[0] and node.inputs[0].producer()
    if producer and producer.op_type in ("MatMulInteger", "ConvInteger"):
        raise Unsupported("the sums of MatMulInteger and ConvInteger seldom fit float16", "range")
    y = a.cast(net, x, storage_type(target))
    return y if np.can_cast(source, target) else a.wrapped(net, y, target)


@builder("Identity")
def identity(net: Net, x: Operand) -> Operand:
    return x


@builder("Dropout", since=7)
def dropout(
    net: Net,
    x: Operand,
    ratio: Operand | None = None,
    training: Operand | None = None,
    **unused: Any,
) -> Operand:
    if training is not None and training.known("training_mode").any():
        raise Unsupported("QNN does not train")
    return x


@builder("Clip", since=6)
def clip(
    net: Net, x: Operand, low: Operand | None = None, high: Operand | None = None, **bounds: float
) -> Operand:
    low = constant(bounds["min"]) if "min" in bounds else low
    high = constant(bounds["max"]) if "max" in bounds else high
    low, high = (bound and net.reshape(bound, ()) for bound in (low, high))
    lowest, highest = _bound(low, -1), _bound(high, 1)
    if x.dtype == FLOAT and lowest is not None and highest is not None and lowest < highest:
        # An overflow must not be clamped to a bound that the model never set.
        if net.target or max(-lowest, highest) < LARGEST_RESULT:
            return a.clamp(net, x, lowest, highest)
        low = None if lowest == -LARGEST_RESULT else low
        high = None if highest == LARGEST_RESULT else high
    for kind, bound in (("Maximum", low), ("Minimum", high)):
        x = x if bound is None else a.elementwise(net, kind, x, bound)
    return x


def _bound(bound: Operand | None, side: int) -> float | None:
    """A constant bound, brought within float16 on its own side."""
    data = np.array(side * math.inf) if bound is None else bound.data
    if data is None:
        return None
    return side * min(side * float(data.item()), LARGEST_RESULT)
