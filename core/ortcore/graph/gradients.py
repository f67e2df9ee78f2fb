"""Giving a Gradient node, which only names the values that it differentiates, a body."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx

from ortcore.contract.errors import InvalidGraph
from ortcore.graph import limits
from ortcore.graph.ordering import read_names

GRADIENT = ("ai.onnx.preview.training", "Gradient")
BODY = "body"


def with_body(
    call: onnx.NodeProto, nodes: Sequence[onnx.NodeProto], built: Iterator[int] | None = None
) -> onnx.NodeProto:
    """A copy of `call` whose body computes its `y` from its `xs` and `zs`, by the sorted `nodes`.

    Any other node comes back as it is. So does a Gradient that has its body already.
    """
    given = {attribute.name: attribute for attribute in call.attribute}
    if (call.domain, call.op_type) != GRADIENT or BODY in given or not {"xs", "y"} <= given.keys():
        return call
    xs, zs, y = _names(given, "xs"), _names(given, "zs"), given["y"].s.decode(errors="replace")
    if len(call.input) != len(xs + zs) or len(call.output) > len(xs) or not all(call.input):
        raise InvalidGraph(
            f"Gradient node {call.name!r} needs an input for each of xs and zs, and at most one "
            "output for each of xs."
        )
    needed, body = {y}.difference(xs, zs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            if node.output == call.output:
                raise InvalidGraph(f"The y of Gradient node {call.name!r} depends on that node.")
            body.append(_without_outputs(node, xs + zs))
            needed.update(set(read_names(node)).difference(xs, zs))
    body.reverse()
    built = built or itertools.count()
    if next(built) > limits.MAX_INNER_GRADIENTS:
        raise InvalidGraph(
            f"Gradient nodes around {call.name!r} differentiate one another more often than the "
            f"limit of {limits.MAX_INNER_GRADIENTS}."
        )
    # A Gradient within the body differentiates values of the enclosing graph too.
    earlier = [node for node in nodes if node.output != call.output]
    graph = onnx.helper.make_graph(
        [with_body(node, earlier, built) for node in body],
        BODY,
        [onnx.ValueInfoProto(name=name) for name in xs + zs],
        [onnx.ValueInfoProto(name=y)],
    )
    copy = onnx.NodeProto.FromString(call.SerializeToString())
    copy.attribute.append(onnx.helper.make_attribute(BODY, graph))
    return copy


def _names(attributes: Mapping[str, onnx.AttributeProto], key: str) -> list[str]:
    strings = attributes[key].strings if key in attributes else ()
    return [name.decode(errors="replace") for name in strings]


def _without_outputs(node: onnx.NodeProto, inputs: Sequence[str]) -> onnx.NodeProto:
    """A node may have other outputs than the one needed, which the body takes as inputs."""
    copy = onnx.NodeProto.FromString(node.SerializeToString())
    copy.output[:] = ["" if name in inputs else name for name in node.output]
    return copy
