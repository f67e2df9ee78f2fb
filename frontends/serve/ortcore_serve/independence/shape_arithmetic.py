"""Following the short integer tensors in which a graph computes shapes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.frontend import attributes, constant, static_shape
from ortcore_serve.independence.facts import Fact, NotProven, Size

Entry: TypeAlias = Size | None
Entries: TypeAlias = tuple[Entry, ...]

_MAX_ENTRIES = 64
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_UNCHANGED = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Cast")


def entries_of(value: ir.Value) -> Entries | None:
    """A constant's elements, or as many unknown ones as a computed value has."""
    shape = static_shape(value)
    is_short = shape is not None and len(shape) <= 1 and sum(shape) <= _MAX_ENTRIES
    if shape is None or not is_short or value.dtype not in (*_INTEGERS, ir.DataType.BOOL):
        return None
    if (array := constant(value)) is not None:
        return tuple(Size(int(number)) for number in array.flat)
    return (None,) * (shape[0] if shape else 1)


def computed_entries(node: ir.Node, operands: Sequence[Fact | None]) -> Entries | None:
    """The output's entries, or None if the node is not arithmetic on shapes."""
    unknown = entries_of(node.outputs[0])
    if node.domain or unknown is None or not operands or operands[0] is None:
        return None
    if node.op_type == "Shape" and (shape := operands[0].shape) is not None:
        return shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    known = [operand.entries for operand in operands if operand and operand.entries is not None]
    if len(known) == sum(map(bool, operands)):
        with contextlib.suppress(IndexError, ValueError):  # The node fails in any call.
            found = _compute(node, known)
            return found if found is not None and len(found) == len(unknown) else None
    return None


def _compute(node: ir.Node, operands: Sequence[Entries]) -> Entries | None:
    first = operands[0]
    if node.op_type == "Concat":
        return tuple(entry for operand in operands for entry in operand)
    if node.op_type in _ELEMENTWISE:
        arrays = np.broadcast_arrays(*(np.array(operand, object) for operand in operands))
        return tuple(map(_ELEMENTWISE[node.op_type], *arrays))
    if any(value is not None and constant(value) is None for value in node.inputs[1:]):
        return None
    if node.op_type in _UNCHANGED and node.outputs[0].dtype in _INTEGERS:
        return first
    numbers: list[Any] = [None if value is None else constant(value) for value in node.inputs]
    if node.op_type == "Gather":
        return tuple(first[index] for index in numbers[1].flat)
    if node.op_type == "Slice" and len(numbers) == 1:
        return first[attributes(node)["starts"][0] : attributes(node)["ends"][0]]
    if node.op_type == "Slice":
        step = numbers[4].item() if len(numbers) > 4 and numbers[4] is not None else 1
        return first[numbers[1].item() : numbers[2].item() : step]
    return None


def _unknown(*operands: Entry) -> Entry:
    if any(entry and entry.degree for entry in operands):
        raise NotProven("computes with the number of rows")
    return None


def _multiply(a: Entry, b: Entry) -> Entry:
    return a * b if a and b and min(a.factor, b.factor) > 0 else _unknown(a, b)


def _divide(a: Entry, b: Entry) -> Entry:
    return (a and b and a.over(b)) or _unknown(a, b)


def _add(a: Entry, b: Entry) -> Entry:
    return b if a == Size(0) else a if b == Size(0) else _unknown(a, b)


def _equal(a: Entry, b: Entry) -> Entry:
    if a and b and (a == b or min(a.factor, b.factor) < 0 or not (a.powers or b.powers)):
        return Size(int(a == b))
    return _unknown(a, b)


def _where(condition: Entry, a: Entry, b: Entry) -> Entry:
    if condition is None or condition.number is None:
        return _unknown(condition, a, b)
    return a if condition.number else b


_ELEMENTWISE: dict[str, Callable[..., Entry]] = {
    "Mul": _multiply,
    "Div": _divide,
    "Add": _add,
    "Equal": _equal,
    "Where": _where,
}
