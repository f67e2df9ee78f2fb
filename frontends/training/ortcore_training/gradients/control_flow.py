"""Building If, Loop and Scan nodes, with the types of their results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore_training.gradients.builder import Builder
from ortcore_training.gradients.tensor import Tensor

# From a body's inputs to its outputs.
Step: TypeAlias = Callable[..., Sequence[Tensor]]


def formal(graph: Builder, x: Tensor, without_axis: int | None = None) -> Tensor:
    """An input of a body that has the type and the shape of `x`, or of a slice of it."""
    result, shape = graph.new_value("gradients/formal", x.value.type), graph.shapes.of(x.value)
    if shape is not None:
        sizes = list(shape)
        if without_axis is not None:
            del sizes[without_axis]
        graph.shapes.assign(result.value, sizes)
    return result


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Declare that `y` has the type and the shape of `x`."""
    y.value.type = x.value.type
    y.graph.shapes.assign(y.value, x.graph.shapes.of(x.value))
    return y


def scan(
    states: Sequence[Tensor],
    scanned: Sequence[Tensor],
    step: Step,
    axes: Sequence[int] | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """The last states, then the other results of `step`, stacked."""
    graph = scanned[0].graph
    assert isinstance(graph, Builder)
    axes = axes or [0] * len(scanned)
    inputs = [formal(graph, x) for x in states]
    inputs += [formal(graph, x, axis) for x, axis in zip(scanned, axes)]
    body = graph.body(inputs, lambda: step(*inputs))
    given = {"num_scan_inputs": len(scanned), "scan_input_axes": axes, **attributes}
    outputs = graph.ops("Scan", len(body.outputs), *states, *scanned, body=body, **given)
    for y, x in zip(outputs, states):
        shaped_like(y, x)
    stacked = zip(outputs[len(states) :], body.outputs[len(states) :])
    for n, (y, part) in enumerate(stacked):
        axis = (attributes.get("scan_output_axes") or [0] * len(outputs))[n]
        type_as_stack(y, part, axis)
    return outputs


def type_as_stack(y: Tensor, part: ir.Value, axis: int = 0) -> Tensor:
    y.value.type = part.type
    if (shape := y.graph.shapes.of(part)) is not None:
        # Sizes that the body names may differ from one iteration to the next.
        sizes = [size if isinstance(size, int) else None for size in shape]
        sizes.insert(axis % (len(sizes) + 1), None)
        y.graph.shapes.assign(y.value, sizes)
    return y
