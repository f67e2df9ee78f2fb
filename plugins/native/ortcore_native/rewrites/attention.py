"""Attention as exporters spell it: MatMul, elementwise steps, Softmax, MatMul."""

import onnx_ir as ir

from ortcore.plugin import (
    attributes,
    before_nan_guard,
    before_scaling,
    constant,
    feeds_only,
    made_by,
    rank,
)
from ortcore_native.lowering.table import ELEMENTWISE, FLOATS
from ortcore_native.rewrites.editing import replace_with

_TYPES = FLOATS - {ir.DataType.DOUBLE}
_MAX_STEPS = 16


def fuse_attention(node: ir.Node) -> bool:
    """`node` is the last MatMul."""
    if node.op_type != "MatMul" or node.domain or node.outputs[0].dtype not in _TYPES:
        return False
    weights, values = node.inputs
    weights, after = _before_moves(weights, "Cast", "Reshape")
    guarded = before_nan_guard(weights)
    softmax = made_by(guarded, "Softmax") or feeds_only(weights, "Softmax")
    if softmax is None or softmax.graph is not node.graph or not _is_along_rows(softmax):
        return False
    scores, before = _before_moves(softmax.inputs[0], "Reshape")
    if not (path := _from_first_matmul(scores, node.graph, _MAX_STEPS)):
        return False
    first, *steps = path
    reshapes = [*before, *after]
    replace_with(
        node,
        "AttentionResult",
        [scores, values, *(reshape.inputs[1] for reshape in reshapes)],
        allowzero=[attributes(reshape).get("allowzero", 0) for reshape in reshapes] or None,
        reshapes_before=len(before),
        is_guarded=int(guarded is not None),
    )
    queries, scale = before_scaling(first.inputs[0])
    columns, scale = before_scaling(first.inputs[1], scale)
    replace_with(first, "AttentionProducts", [queries, columns], scale=scale)
    for step in steps:
        if step.op_type == "Reshape":
            replace_with(step, "RegroupedScores", step.inputs, **attributes(step))
    return True


def measure_before_softmax(node: ir.Node) -> bool:
    """Have a Shape read a Softmax's input, so that the weights have one reader less."""
    softmax = made_by(node.inputs[0], "Softmax") if node.op_type == "Shape" else None
    if softmax is None or node.domain or softmax.graph is not node.graph:
        return False
    node.replace_input_with(0, softmax.inputs[0])
    return True


def _is_along_rows(softmax: ir.Node) -> bool:
    x = softmax.outputs[0]
    return x.dtype in _TYPES and attributes(softmax)["axis"] in (-1, (rank(x) or 0) - 1)


def _before_moves(value: ir.Value | None, *op_types: str) -> tuple[ir.Value | None, list[ir.Node]]:
    """What `value` is before these Reshapes and Casts, and the Reshapes in order."""
    reshapes: list[ir.Node] = []
    wanted = value and value.dtype
    while node := feeds_only(value, *op_types):
        # The kernels keep weights in float32, so only the rounding to the values' type may go.
        if node.op_type == "Cast" and node.outputs[0].dtype not in (wanted, ir.DataType.FLOAT):
            break
        reshapes = [node, *reshapes] if node.op_type == "Reshape" else reshapes
        value = node.inputs[0]
    return value, reshapes


def _from_first_matmul(value: ir.Value | None, graph: ir.Graph | None, steps: int) -> list[ir.Node]:
    """The product of two activations, and the elementwise steps that make `value` of it."""
    level: dict[ir.Value | None, list[ir.Node]] = {value: []}
    for _ in range(steps):
        paths = {
            node: [node, *path]
            for x, path in level.items()
            if x is not None and not x.is_graph_output()
            if (node := made_by(x, "MatMul", "Reshape", "Cast", *ELEMENTWISE))
            if node.graph is graph
        }
        for node, path in paths.items():
            if node.op_type == "MatMul" and constant(node.inputs[1]) is None:
                return path if node.outputs[0].dtype in _TYPES else []
        level = {x: paths[node] for node in paths if node.op_type != "MatMul" for x in node.inputs}
    return []
