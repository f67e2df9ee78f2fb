"""Which values are shape arithmetic, and so stay on the host."""

import math
from collections.abc import Collection

import onnx_ir as ir

from ortcore.graph.nodes import constant, dims, input_at, shape_operands

_READS_ONLY_A_SHAPE = ("Shape", "Size")
# Operators whose results are no larger than their operands put together.
_KEEP_SMALL = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "CastLike"),
    *("Gather", "Slice", "Split", "Concat", "Where", "ReduceProd", "ReduceSum"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Sqrt", "Pow", "Reciprocal"),
    *("Floor", "Ceil", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not"),
}
# Operands that decide no shape, but that a kernel reads as Python numbers.
_PARAMETERS = {
    **{("", op_type): (1,) for op_type in ("CumSum", "CumProd", "Trilu")},
    ("com.microsoft", "GroupQueryAttention"): (6,),
}
_MAX_ENTRIES = 64


def reads_only_a_shape(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _READS_ONLY_A_SHAPE


def host_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values a node's kernel needs on the host."""
    positions = (*shape_operands(node), *_PARAMETERS.get((node.domain, node.op_type), ()))
    return [value for position in positions if (value := input_at(node, position)) is not None]


def host_values(graph: ir.Graph, outer: Collection[str]) -> set[str]:
    """The names of the inputs and results to keep on the host.

    These are the values that decide a shape without depending on data, and small tensors computed
    from them. `outer` has the host values of any graphs that enclose this one.
    """
    made = {value for node in graph for value in node.outputs}
    read = {value for node in graph for value in node.inputs if value is not None}
    inputs = {value for value in read - made if value.const_value is None}
    inherited = {value for value in inputs if value.name in outer}
    derived = inherited | set(filter(_may_be_a_shape, inputs))
    for node in graph:
        if reads_only_a_shape(node) or _reads_only(node, derived, math.inf):
            derived.update(node.outputs)

    host: set[ir.Value] = set()
    for node in reversed(graph):
        host.update(value for value in host_operands(node) if value in derived)
        if reads_only_a_shape(node):
            host.update(node.outputs)
        elif not host.isdisjoint(node.outputs):
            host.update(value for value in (*node.inputs, *node.outputs) if value in derived)

    small = inherited | (inputs & host)
    for node in graph:
        is_cheap = not node.domain and node.op_type in _KEEP_SMALL
        if reads_only_a_shape(node) or (is_cheap and _reads_only(node, small, _MAX_ENTRIES)):
            small.update(node.outputs)
    return {value.name for value in host | small if value.name}


def _reads_only(node: ir.Node, values: set[ir.Value], max_constant_size: float) -> bool:
    """Whether every input is one of `values` or a constant. Bodies may read anything."""
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        return False
    others = (constant(value) for value in node.inputs if value is not None and value not in values)
    return all(array is not None and array.size <= max_constant_size for array in others)


def _may_be_a_shape(value: ir.Value) -> bool:
    sizes = dims(value)
    if sizes is None or None in sizes:
        return len(sizes or ()) <= 1 and value.dtype in (ir.DataType.INT64, ir.DataType.INT32)
    return len(sizes) <= 1 and math.prod(filter(None, sizes)) <= _MAX_ENTRIES
