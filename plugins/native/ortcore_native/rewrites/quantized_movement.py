"""Keeping a statically quantized model's tensors in 8 bits. No result changes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import add_constant, attributes, constant, feeds_only, input_at, only_reader
from ortcore_native.rewrites.codes import Coding, dequantization, is_linear, quantization

# Each element of their results is one of their first input's.
_MOVERS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("DepthToSpace", "SpaceToDepth"),
}


def _copy(
    node: ir.Node,
    first_inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value],
    before: ir.Node,
) -> Sequence[ir.Value]:
    """Add a node like `node`, with other first inputs."""
    assert before.graph is not None
    inputs = [*first_inputs, *node.inputs[len(first_inputs) :]]
    given = list(node.attributes.values())
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        given,
        outputs=outputs,
        version=node.version,
        name=node.name,
    )
    before.graph.insert_before(before, copy)
    return outputs


def _like(value: ir.Value, typed: ir.Value | None = None) -> ir.Value:
    """A new value with the shape of `value`, and the type of `typed`."""
    return ir.Value(type=(value if typed is None else typed).type, shape=value.shape)


def _replace(old: ir.Value, new: ir.Value) -> None:
    new.name = old.name
    ir.convenience.replace_all_uses_with([old], [new], replace_graph_outputs=True)


def _only_moves(node: ir.Node, source: Coding) -> bool:
    if node.op_type == "MaxPool":
        # The maximum of an empty window is minus infinity, which has to become the lowest code.
        target = quantization(only_reader(node.outputs[0]))
        return len(node.outputs) == 1 and target is not None and target.matches(source)
    if node.op_type == "Resize":
        given = attributes(node)
        extrapolates = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return given["mode"] == "nearest" and not extrapolates
    if node.op_type == "Pad":
        fill = np.zeros(()) if input_at(node, 2) is None else constant(node.inputs[2])
        return input_at(node, 1) is not None and fill is not None and not any(fill.tobytes())
    return node.op_type in _MOVERS


def move_codes(node: ir.Node) -> bool:
    """Dequantize after a node that only moves elements, rather than before it."""
    source = None if node.domain else dequantization(input_at(node, 0))
    if source is None or not source.is_plain or constant(source.codes) is not None:
        return False
    if not _only_moves(node, source):
        return False
    operands: list[ir.Value | None] = [source.codes]
    if node.op_type == "Pad" and node.graph is not None:
        operands += [node.inputs[1], add_constant(node.graph, source.zero)]
    results = [_like(value, source.codes) for value in node.outputs]
    for value, codes in zip(node.outputs, _copy(node, operands, results, node)):
        _replace(value, *_copy(source.node, [codes], [_like(value)], node))
    return True


def join_codes(node: ir.Node) -> bool:
    """Quantize the parts of a Concat, rather than its result."""
    target = quantization(node)
    concat = feeds_only(node.inputs[0], "Concat") if target and target.is_plain else None
    if target is None or concat is None:
        return False
    parts = [
        _copy(node, [part], [_like(part, target.codes)], node)[0]
        for part in concat.inputs
        if part is not None
    ]
    _replace(target.codes, *_copy(concat, parts, [_like(target.codes)], node))
    return True


def cancel_round_trip(node: ir.Node) -> bool:
    target = quantization(node)
    source = target and dequantization(node.inputs[0])
    if not target or not source or not target.matches(source) or target.codes.is_graph_output():
        return False
    ir.convenience.replace_all_uses_with([target.codes], [source.codes])
    return True


def unshare(node: ir.Node) -> bool:
    """Give each reader its own DequantizeLinear, so that codes are stored and not floats."""
    if not is_linear(node, "DequantizeLinear") or constant(node.inputs[0]) is not None:
        return False
    value = node.outputs[0]
    readers = [reader for reader in value.consumers() if reader.graph is node.graph]
    for reader in readers[1:]:
        (own,) = _copy(node, [], [_like(value)], reader)
        for position, operand in enumerate(reader.inputs):
            if operand is value:
                reader.replace_input_with(position, own)
    return len(readers) > 1
