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
    attributes,
    constant,
    describe,
    dims,
    extract,
    is_read,
    shape_operands,
    static_shape,
)
from ortcore_coreml.agreement import disagreement
from ortcore_coreml.lowering import has_builder
from ortcore_coreml.mil.shapes import LONGEST_AXIS, MAX_ELEMENTS
from ortcore_coreml.options import Range

Shapes = Mapping[str, Sequence[int]]

# Tried in turn for each flexible axis: a stack of convolutions needs a large enough image.
_TRIAL_SIZES = (1, 16, 64, 224, 256, 512)


def why_unfit(
    graph: ir.Graph, shapes: Shapes, values: Mapping[str, Array], context: Context
) -> str | None:
    # Simplifying would drop a value of which only the shape is read, but Core ML computes it.
    results = [value for node in graph for value in filter(is_read, node.outputs)]
    whole = extract(list(graph), results, graph.inputs)
    try:
        fixed = context.simplify(whole, shapes, values, expand=lambda node: not has_builder(node))
    except InvalidGraph as error:
        return str(error)
    for value in (*filter(is_read, fixed.inputs), *fixed.outputs):
        sizes = [size for size in dims(value) or () if size is not None]
        if not 0 < math.prod(sizes) <= MAX_ELEMENTS or max(sizes, default=1) > LONGEST_AXIS:
            return f"{value.name!r} would be empty, or too large for Core ML"
    for node in fixed:
        if reason := disagreement(node) or _wide_pad(node):
            return f"{describe(node)} does not fit these shapes: {reason}"
        if None in map(static_shape, filter(is_read, node.outputs)):
            return f"the shape that {describe(node)} gives cannot be worked out before a run"
    return None


def _wide_pad(node: ir.Node) -> str | None:
    """A flexible program reflects or replicates an axis only once."""
    if node.op_type != "Pad" or attributes(node)["mode"] not in ("reflect", "edge"):
        return None
    _, pads, _, axes = map(constant, [*node.inputs, None, None, None][:4])
    amounts = attributes(node).get("pads", ()) if pads is None else pads.tolist()
    sizes = static_shape(node.inputs[0]) or ()
    lengths = sizes if axes is None else [sizes[axis] for axis in axes]
    is_wide = any(amount >= length for amount, length in zip(amounts, [*lengths, *lengths]))
    return "it pads an axis by its whole length or more" if is_wide else None


def data_dependent(fixed: ir.Graph) -> list[ir.Node]:
    """Of a graph whose input shapes are fixed, the nodes whose output shapes are not."""
    return [n for n in fixed if any(constant(n.inputs[i]) is None for i in shape_operands(n))]


def default_shapes(graph: ir.Graph, ranges: Mapping[str, list[Range]], context: Context) -> Shapes:
    """Core ML loads a flexible program at its default shapes, so they must make sense."""
    for size in _TRIAL_SIZES:
        for batch in dict.fromkeys((1, size)):
            shapes = {
                name: [min(max(size if axis else batch, a), b) for axis, (a, b) in enumerate(axes)]
                for name, axes in ranges.items()
            }
            if not (reason := why_unfit(graph, shapes, {}, context)):
                return shapes
    raise NeedsShapes(f"no shape was found to load it at: {reason}")
