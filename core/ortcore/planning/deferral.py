"""Which partitions cannot be compiled until a call shows their inputs."""

import math

import onnx_ir as ir

from ortcore.contract.provider import Needs
from ortcore.graph.limits import COMPILE_AT_LOAD_ELEMENTS
from ortcore.graph.nodes import dims, reads, shape_operands, static_shape, tensor_dtype, walk
from ortcore.runtime.deferred import MAX_SHAPE_ENTRIES, TensorInput


def shape_deciding_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The inputs on whose values the shape of some value depends."""
    deciding: set[ir.Value] = set()
    for node in reversed(list(walk(graph))):
        deciding.update(v for i in shape_operands(node) if (v := node.inputs[i]) is not None)
        if node.op_type not in ("Shape", "Size") and not deciding.isdisjoint(node.outputs):
            deciding.update(reads(node))
    return {value for value in graph.inputs if value in deciding and _may_be_small(value)}


def _may_be_small(value: ir.Value) -> bool:
    sizes = dims(value)
    is_number = tensor_dtype(value) not in (None, ir.DataType.STRING)
    return (
        is_number and len(sizes or ()) <= 1 and sum(filter(None, sizes or ())) <= MAX_SHAPE_ENTRIES
    )


def must_wait(graph: ir.Graph, needs: Needs) -> bool:
    """Whether the graph lacks the input ranks or shapes that `needs` asks for."""
    tensors = [value for value in graph.inputs if tensor_dtype(value) is not None]
    if any((dims if needs is Needs.RANKS else static_shape)(value) is None for value in tensors):
        return True
    deciding = shape_deciding_inputs(graph)
    if needs is Needs.SHAPES:
        return bool(deciding)
    return any(static_shape(v) is None for v in deciding) and _has_sizes_of_unknown_count(graph)


def _has_sizes_of_unknown_count(graph: ir.Graph) -> bool:
    operands = (node.inputs[i] for node in walk(graph) for i in shape_operands(node))
    return any(value is not None and static_shape(value) is None for value in operands)


def has_huge_tensor(graph: ir.Graph) -> bool:
    """Whether compiling would take memory out of all proportion to the model's file."""
    values = (*graph.inputs, *(value for node in walk(graph) for value in node.outputs))
    return any(math.prod(static_shape(v) or ()) > COMPILE_AT_LOAD_ELEMENTS for v in values)


def tensor_inputs(graph: ir.Graph) -> list[TensorInput]:
    deciding = shape_deciding_inputs(graph)
    return [
        TensorInput(position, str(value.name), dims(value), value in deciding)
        for position, value in enumerate(graph.inputs)
        if tensor_dtype(value) is not None
    ]
