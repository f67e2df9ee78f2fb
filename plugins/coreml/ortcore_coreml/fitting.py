"""Whether a partition makes sense at given input shapes.

Core ML does not say what it makes of empty tensors or of sizes that do not agree, so the shapes of
a call are followed through the ONNX graph first.
"""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Context,
    InvalidGraph,
    NeedsShapes,
    constant,
    describe,
    dims,
    inconsistency,
    is_read,
    shape_operands,
    static_shape,
)
from ortcore_coreml.lowering import has_builder
from ortcore_coreml.mil.shapes import LONGEST_AXIS
from ortcore_coreml.options import Range

Shapes = Mapping[str, Sequence[int]]

# Tried in turn for each flexible axis: a stack of convolutions needs a large enough image.
_TRIAL_SIZES = (1, 16, 64, 224, 256, 512)


def misfit(
    graph: ir.Graph, shapes: Shapes, values: Mapping[str, Array], context: Context
) -> str | None:
    try:
        fixed = context.simplify(graph, shapes, values, expand=lambda node: not has_builder(node))
    except InvalidGraph as error:
        return str(error)
    made = {value.name for node in graph for value in node.outputs}
    for value in (*fixed.initializers.values(), *(v for node in fixed for v in node.outputs)):
        sizes = [size for size in dims(value) or () if size is not None]
        if value.name in made and not all(0 < size <= LONGEST_AXIS for size in sizes):
            return f"{value.name!r} would be empty, or too long for Core ML"
    for node in fixed:
        if reason := inconsistency(node) or _lost_elements(node):
            return f"{describe(node)} does not fit these shapes: {reason}"
        if None in map(static_shape, filter(is_read, node.outputs)):
            return f"the shape that {describe(node)} gives cannot be worked out before a run"
    return None


def data_dependent(fixed: ir.Graph) -> list[ir.Node]:
    """Of a graph whose input shapes are fixed, the nodes whose output shapes are not."""
    return [n for n in fixed if any(constant(n.inputs[i]) is None for i in shape_operands(n))]


def _lost_elements(node: ir.Node) -> str | None:
    if node.op_type != "Reshape":
        return None
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if before is None or after is None or math.prod(before) == math.prod(after):
        return None
    return f"{list(before)} cannot become {list(after)}"


def default_shapes(graph: ir.Graph, ranges: Mapping[str, list[Range]], context: Context) -> Shapes:
    """Core ML loads a flexible program at its default shapes, so they must make sense."""
    for size in _TRIAL_SIZES:
        for batch in dict.fromkeys((1, size)):
            shapes = {
                name: [min(max(size if axis else batch, a), b) for axis, (a, b) in enumerate(axes)]
                for name, axes in ranges.items()
            }
            if not (reason := misfit(graph, shapes, {}, context)):
                return shapes
    raise NeedsShapes(f"no shape was found to load it at: {reason}")
