"""Models that a module makes from its artifacts."""

from collections.abc import Mapping, Sequence

import onnx

from ortcore.frontend import Array
from ortcore_training.models.editing import prune, replace_all, set_outputs
from ortcore_training.models.layout import detach

_OPSET, _IR_VERSION = 21, 10


def adding_model(ports: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """Takes two sets of such tensors, one set after the other, and gives their sums."""
    totals, terms, sums = (
        [onnx.ValueInfoProto(name=f"{kind}/{port.name}", type=port.type) for port in ports]
        for kind in ("total", "term", "sum")
    )
    nodes = [
        onnx.helper.make_node("Add", [total.name, term.name], [result.name], result.name)
        for total, term, result in zip(totals, terms, sums)
    ]
    graph = onnx.helper.make_graph(nodes, "accumulation", [*totals, *terms], sums)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def embed(model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    """Turn these inputs into initializers."""
    graph = model.graph
    replace_all(graph.input, [value for value in graph.input if value.name not in weights])
    for name, array in weights.items():
        graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(array, name))


def cut_for_inference(
    model: onnx.ModelProto, outputs: Sequence[str], weights: Mapping[str, Array]
) -> None:
    detach(model)
    set_outputs(model, list(dict.fromkeys(outputs)))
    needed = prune(model.graph)
    replace_all(model.graph.input, [value for value in model.graph.input if value.name in needed])
    embed(model, {name: array for name, array in weights.items() if name in needed})
