"""The standard's Gradient operator, which a session replaces by a backward graph when it loads."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortcore import errors
from ortcore.plugin import (
    bodies,
    captures,
    describe,
    shape_deciding_inputs,
    static_shape,
    walk,
)
from ortcore_training.gradients.builder import Builder
from ortcore_training.gradients.forward import Copier, copied
from ortcore_training.gradients.reverse import NoGradient, differentiate, is_real
from ortcore_training.gradients.table import definition
from ortcore_training.gradients.tensor import Tensor

_TRAINING = "ai.onnx.preview.training"


def without_gradient_nodes(source: ir.Graph, simplify: Callable[..., ir.Graph]) -> ir.Graph:
    """A copy of a prepared graph, with the nodes that compute each Gradient in its place."""
    for node in walk(source):
        if (node.domain, node.op_type) == (_TRAINING, "Gradient"):
            _check(node)
    names = [str(value.name) for value in source.outputs]
    try:
        graph, inputs, outputs = copied(source, names, simplify)
    except NoGradient as error:
        is_open = any(static_shape(value) is None for value in source.inputs)
        if error.lacks_shapes and (is_open or shape_deciding_inputs(source)):
            raise errors.NeedsShapes(str(error)) from None
        raise
    return graph.finish(inputs, list(zip(names, outputs)), source.name)


def _check(node: ir.Node) -> None:
    faults = [
        f"y depends on {value.name!r}, which is in neither xs nor zs"
        for value in captures(node)
        if value.const_value is None
    ]
    xs = bodies(node)["body"].inputs[: len(node.attributes["xs"].as_strings())]
    if not all(map(is_real, xs)):
        faults.append("xs must be floating-point tensors")
    if faults:
        raise errors.InvalidGraph(f"{describe(node)} is invalid: {faults[0]}.")


@definition("Gradient", domain=_TRAINING)
def gradient(*operands: Tensor, body: ir.Graph, xs: Sequence[str], **_: Any) -> list[Tensor]:
    """The derivatives of the sum of y. An outer Gradient differentiates these nodes in turn."""
    graph = operands[0].graph
    assert isinstance(graph, Builder)
    # One value may be passed for several of the names.
    inputs = [x.op("Identity") for x in operands]
    start, wrt = len(graph.nodes), inputs[: len(xs)]
    (y,) = Copier(graph).run(body, inputs)
    found = differentiate(graph, start, [(y, graph.tensor(1, y).expand_like(y))], wrt)
    return [dx or x.zeros_like() for x, dx in zip(wrt, found)]
