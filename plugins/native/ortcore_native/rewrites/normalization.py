"""Layer and RMS normalization as exporters spell them, with the scale and the bias that follow."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ortcore.plugin import (
    attributes,
    constant,
    either_order,
    input_at,
    made_by,
    match_normalization,
    other_operand,
    rank,
    read_only_by,
    scalar,
)
from ortcore_native.rewrites.editing import replace_with

# In a 16-bit type the spelled form rounds each step, and its squares overflow.
_TYPES = ir.DataType.FLOAT, ir.DataType.DOUBLE


class _Match(NamedTuple):
    x: ir.Value
    # Sorted, and counted from the end.
    axes: tuple[int, ...]
    epsilon: float


def fuse_layer_normalization(node: ir.Node) -> bool:
    found = match_normalization(node)
    return found is not None and _fuse(node, _Match(found.x, found.axes, found.epsilon), True)


def fuse_rms_normalization(node: ir.Node) -> bool:
    return any(_fuse(node, found, False) for found in _rms_matches(node))


def _fuse(last: ir.Node, found: _Match, is_centred: bool) -> bool:
    """The nodes that others still read stay, and the rest are dropped."""
    count = len(found.axes)
    is_trailing = found.axes == tuple(range(-count, 0)) and count <= (rank(found.x) or 0)
    if not is_trailing or found.x.dtype not in _TYPES:
        return False
    inputs: list[ir.Value | None] = [found.x]
    for op_type in ("Mul", "Add"):
        result = _recast(last.outputs[0])
        reader = read_only_by(result, op_type)
        operand = _uncast(other_operand(reader, result)) if reader else None
        if reader is None or reader.graph is not last.graph or constant(operand) is None:
            break
        inputs.append(operand)
        last = reader
    options = {"axis": -count, "epsilon": found.epsilon, "centred": int(is_centred)}
    replace_with(last, "Normalization", inputs, **options)
    return True


def _uncast(value: ir.Value | None) -> ir.Value | None:
    """`value` before any casts that change nothing."""
    while value is not None and (cast := made_by(value, "Cast")) is not None:
        if (source := cast.inputs[0]) is None or source.dtype != value.dtype:
            break
        value = source
    return value


def _recast(value: ir.Value) -> ir.Value:
    """`value` after any casts that change nothing, and that alone read it."""
    while (cast := read_only_by(value, "Cast")) and cast.outputs[0].dtype == value.dtype:
        value = cast.outputs[0]
    return value


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    return made_by(_uncast(value), *op_types)


def _denominator(value: ir.Value | None, max_rank: int | None) -> ir.Value | None:
    """The d of 1 / d."""
    node = _made_by(value, "Reciprocal", "Div")
    if node is None or (node.op_type == "Div" and scalar(node.inputs[0], max_rank) != 1):
        return None
    return node.inputs[-1]


def _quotients(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None]]:
    if made_by(node.outputs[0], "Div"):
        return [(node.inputs[0], node.inputs[1])]
    if made_by(node.outputs[0], "Mul"):
        return [(a, _denominator(b, rank(a))) for a, b in either_order(node)]
    return []


def _is_square_of(value: ir.Value | None, x: ir.Value) -> bool:
    node = _made_by(value, "Pow", "Mul")
    if node is None or _uncast(node.inputs[0]) is not x:
        return False
    other = node.inputs[1]
    return scalar(other, rank(x)) == 2 if node.op_type == "Pow" else _uncast(other) is x


def _mean_axes(mean: ir.Node, count: int) -> tuple[int, ...]:
    """Empty unless they are constant, and the mean keeps them."""
    given, operand = attributes(mean), constant(input_at(mean, 1))
    listed = given.get("axes", ()) if operand is None else operand.ravel().tolist()
    axes = sorted(axis - count if axis >= 0 else axis for axis in listed)
    return tuple(axes) if given["keepdims"] else ()


def _rms_matches(last: ir.Node) -> Iterator[_Match]:
    """x / sqrt(mean(x ** 2) + epsilon), from its last Div or Mul."""
    for numerator, deviation in _quotients(last):
        x, root = _uncast(numerator), _made_by(deviation, "Sqrt")
        padded = _made_by(root.inputs[0], "Add") if root else None
        if x is None or padded is None or not (count := rank(x)):
            continue
        for variance, offset in either_order(padded):
            mean, epsilon = _made_by(variance, "ReduceMean"), scalar(offset, count)
            if mean is None or epsilon is None or not _is_square_of(mean.inputs[0], x):
                continue
            if axes := _mean_axes(mean, count):
                yield _Match(x, axes, epsilon)
