"""The cost model: rough seconds for each node and each hop. Only its ratios decide anything."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortcore.errors import InvalidGraph
from ortcore.frontend import Context, port_of, reads, static_shape, walk

# The sizes assumed for an input's free dimensions: the first, and the others.
NOMINAL_BATCH, NOMINAL_LENGTH = 16, 128

# How many times the nominal length a decoder's context is taken to reach.
CONTEXT_GROWTH = 64

FLOPS_PER_CPU = 50e9
MEMORY_BYTES_PER_SECOND = 5e9
NODE_SECONDS = 5e-6
HOP_SECONDS = 2e-3
LINK_BYTES_PER_SECOND = 100e6
# How much longer a node is taken to need on a later provider than on the first that takes it.
SLOWDOWN = 3

_MATRIX_MULTIPLICATIONS = ("MatMul", "Gemm")


@dataclass(frozen=True)
class Costs:
    # For each node, on one CPU.
    seconds: Sequence[float]
    value_bytes: Mapping[str, int]


def hop_seconds(size: float) -> float:
    return HOP_SECONDS + size / LINK_BYTES_PER_SECOND


def estimate(graph: ir.Graph, context: Context) -> Costs:
    """Infer shapes for inputs of nominal size. A value of unknown size is like its node's input."""
    fixed = _with_nominal_sizes(graph, context)
    values = [*fixed.inputs, *(value for node in walk(fixed) for value in node.outputs)]
    shapes = {value.name: static_shape(value) for value in (*values, *fixed.initializers.values())}
    counts: dict[ir.Value, int] = {}

    def shape(value: ir.Value) -> Sequence[int] | None:
        # A value that `fixed` lacks depended on shapes alone, and was folded.
        return shapes.get(value.name, static_shape(value) or ())

    def count(value: ir.Value) -> int:
        known = shape(value)
        return counts.get(value, NOMINAL_BATCH) if known is None else math.prod(known)

    def size(value: ir.Value) -> int:
        dtype = port_of(value).dtype
        return count(value) * (4 if dtype is None else dtype.itemsize)

    def seconds(node: ir.Node) -> float:
        operands = [value for value in reads(node) if value.const_value is None]
        counts.update(dict.fromkeys(node.outputs, max(map(count, operands), default=1)))
        results = count(node.outputs[0]) if node.outputs else 0
        flops = 2 * results * _terms(node, [shape(v) if v else None for v in node.inputs])
        moved = sum(map(size, (*operands, *node.outputs)))
        return NODE_SECONDS + max(flops / FLOPS_PER_CPU, moved / MEMORY_BYTES_PER_SECOND)

    return Costs(
        [sum(map(seconds, walk([node]))) for node in graph],
        {str(v.name): size(v) for v in (*graph.inputs, *(v for n in graph for v in n.outputs))},
    )


def _with_nominal_sizes(graph: ir.Graph, context: Context) -> ir.Graph:
    """A guess may not suit the model, as for a cache's free head size. Then fewer are made."""
    nominal = {str(value.name): _nominal(value) for value in graph.inputs}
    matrices = {name: shape for name, shape in nominal.items() if len(shape or ()) <= 2}
    for shapes in (nominal, matrices):
        with contextlib.suppress(InvalidGraph):
            return context.simplify(graph, shapes)
    return graph


def _nominal(value: ir.Value) -> list[int] | None:
    known = port_of(value).sizes
    if known is None:
        return None
    sizes = (NOMINAL_BATCH, *[NOMINAL_LENGTH] * len(known))
    return [nominal if size is None else size for size, nominal in zip(known, sizes)]


def _terms(node: ir.Node, shapes: Sequence[Sequence[int] | None]) -> int:
    """The multiply-adds for each element of the result."""
    matrices = [shape for shape in shapes[1:] if shape is not None and len(shape) > 1]
    if not matrices:
        return 0
    if "Conv" in node.op_type:
        return math.prod(matrices[0][1:])
    if any(name in node.op_type for name in _MATRIX_MULTIPLICATIONS):
        return shapes[0][-1] if shapes[0] else matrices[0][-2]
    if node.domain or node.op_type in ("Einsum", "LSTM", "GRU", "RNN", "Attention"):
        return matrices[0][-1]
    return 0
