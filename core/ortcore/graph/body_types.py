"""Types and shapes into and out of the bodies of If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.graph.cut import detach
from ortcore.graph.gradients import BODY, GRADIENT
from ortcore.graph.nodes import attributes, bodies, describe, dims
from ortcore.graph.types import UNKNOWN, Dims, Info, common_dims

# Rebuilds a body for inputs of the given types.
Visit: TypeAlias = Callable[[ir.Graph, Sequence[Info]], ir.Graph]
Typed: TypeAlias = tuple[dict[str, ir.Graph], list[Info]]


def info(value: ir.Value | None) -> Info:
    return UNKNOWN if value is None else (value.type, dims(value))


def type_bodies(node: ir.Node, operands: list[Info], visit: Visit, attempts: int) -> Typed:
    """The node's rebuilt bodies, and its outputs' types.

    `attempts` bounds the search for shapes that hold in every iteration of a loop.
    """
    if not node.domain and node.op_type == "If":
        return _if(node, visit)
    if not node.domain and node.op_type == "Loop":
        return _loop(node, operands, visit, attempts)
    if not node.domain and node.op_type == "Scan":
        return _scan(node, operands, visit, attempts)
    if (node.domain, node.op_type) == GRADIENT:
        check_counts(node, bodies(node)[BODY], len(operands), 1)
        return {BODY: visit(bodies(node)[BODY], operands)}, operands[: len(node.outputs)]
    rebuilt = {
        name: visit(body, [(value.type, None) for value in body.inputs])
        for name, body in bodies(node).items()
    }
    return rebuilt, [UNKNOWN] * len(node.outputs)


def check_counts(node: ir.Node, body: ir.Graph, inputs: int, outputs: int) -> None:
    if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
        raise InvalidGraph(
            f"{describe(node)} needs a body with {inputs} inputs and {outputs} outputs; "
            f"{body.name!r} has {len(body.inputs)} and {len(body.outputs)}."
        )


def _if(node: ir.Node, visit: Visit) -> Typed:
    branches = {}
    for name, body in bodies(node).items():
        check_counts(node, body, 0, len(node.outputs))
        branches[name] = visit(body, [])
    outputs: list[Info] = []
    for a, b in zip(*(branch.outputs for branch in branches.values())):
        if a.type and b.type and a.dtype != b.dtype:
            raise InvalidGraph(f"The branches of {describe(node)} give {a.type} and {b.type}.")
        kind = b.type if isinstance(b.type, ir.OptionalType) else a.type or b.type
        outputs.append((kind, common_dims(dims(a), dims(b))))
    return branches, outputs


def _loop(node: ir.Node, operands: list[Info], visit: Visit, attempts: int) -> Typed:
    body, carried = bodies(node)["body"], operands[2:]
    check_counts(node, body, 2 + len(carried), 1 + max(len(node.outputs), len(carried)))
    # Some exporters declare the counter and the condition as vectors of one.
    counters: list[Info] = [
        (ir.TensorType(dtype), (1,) if len(dims(value) or ()) == 1 else ())
        for dtype, value in zip((ir.DataType.INT64, ir.DataType.BOOL), body.inputs)
    ]
    body, final = _with_stable_shapes(body, counters, carried, [], 1, visit, attempts)
    stacked = [_stacked(value, 0) for value in body.outputs[1 + len(carried) :]]
    return {"body": body}, final + stacked


def _scan(node: ir.Node, operands: list[Info], visit: Visit, attempts: int) -> Typed:
    body, given = bodies(node)["body"], attributes(node)
    batched = (node.version or 0) < 9
    if batched:
        operands = [(kind, None) for kind, _ in operands[1:]]
    states = len(operands) - given["num_scan_inputs"]
    check_counts(node, body, len(operands), len(node.outputs))
    if not 0 <= states < len(operands):
        raise InvalidGraph(f"The num_scan_inputs of {describe(node)} does not fit its inputs.")
    scans = len(node.outputs) - states
    input_axes = given.get("scan_input_axes") or [0] * (len(operands) - states)
    output_axes = given.get("scan_output_axes") or [0] * scans
    if (len(input_axes), len(output_axes)) != (len(operands) - states, scans):
        raise InvalidGraph(f"The attributes of {describe(node)} do not fit its inputs and outputs.")
    slices = [(kind, _without(s, axis)) for (kind, s), axis in zip(operands[states:], input_axes)]
    body, final = _with_stable_shapes(body, [], operands[:states], slices, 0, visit, attempts)
    outputs = final + [_stacked(v, axis) for v, axis in zip(body.outputs[states:], output_axes)]
    return {"body": body}, [(kind, None) for kind, _ in outputs] if batched else outputs


def _with_stable_shapes(
    body: ir.Graph,
    before: list[Info],
    carried: list[Info],
    after: list[Info],
    first_output: int,
    visit: Visit,
    attempts: int,
) -> tuple[ir.Graph, list[Info]]:
    """Rebuild the body with shapes for its carried values that hold in every iteration."""
    kinds = [
        formal.type if isinstance(formal.type, ir.OptionalType) else kind or formal.type
        for (kind, _), formal in zip(carried, body.inputs[len(before) :])
    ]
    shapes = [shape for _, shape in carried]
    while True:
        if attempts <= 0:
            shapes = [None] * len(shapes)
        rebuilt = visit(body, [*before, *zip(kinds, shapes), *after])
        results = rebuilt.outputs[first_output : first_output + len(carried)]
        widened = [common_dims(shape, dims(value)) for shape, value in zip(shapes, results)]
        if widened == shapes:
            return rebuilt, [(v.type or kind, s) for v, kind, s in zip(results, kinds, shapes)]
        detach(rebuilt)
        shapes, attempts = widened, attempts - 1


def _without(shape: Dims | None, axis: int) -> Dims | None:
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    return tuple(size for position, size in enumerate(shape) if position != axis % len(shape))


def _stacked(value: ir.Value, axis: int) -> Info:
    shape = dims(value)
    if shape is None or not -len(shape) - 1 <= axis <= len(shape):
        return value.type, None
    axis %= len(shape) + 1
    return value.type, (*shape[:axis], None, *shape[axis:])
