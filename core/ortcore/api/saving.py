"""Writing the simplified model, for `SessionOptions.optimized_model_filepath`."""

from pathlib import Path

import onnx

from ortcore.errors import Fail
from ortcore.graph.model import Model, Port
from ortcore.graph.nodes import weight_bytes
from ortcore.graph.serialize import to_proto
from ortcore.graph.types import type_to_proto

# Protobuf stops at 2 GiB, so the weights of a model near that go to a file beside it.
_MAX_INLINE_BYTES = 2**31 - 2**27


def save_model(model: Model, path: Path) -> None:
    if path.suffix == ".ort":
        raise Fail(f"Cannot write {str(path)!r}: ortcore writes ONNX, not the .ort format.")
    proto, _ = to_proto(model.graph)
    graph, facts = proto.graph, model.metadata
    for values, ports in ((graph.input, model.inputs), (graph.output, model.outputs)):
        del values[:]
        values.extend(map(_declared, ports))
    graph.name, graph.doc_string = facts.graph_name or graph.name, facts.graph_description
    proto.producer_name, proto.domain = facts.producer_name, facts.domain
    proto.doc_string, proto.model_version = facts.description, facts.version
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, 4)  # Earlier versions list weights as inputs.
    onnx.helper.set_model_props(proto, facts.custom_metadata_map)
    apart = weight_bytes(model.graph) > _MAX_INLINE_BYTES
    try:
        onnx.save(
            proto, path, "protobuf", save_as_external_data=apart, location=f"{path.name}.data"
        )
    except OSError as error:
        raise Fail(f"Cannot write the optimized model to {str(path)!r}: {error}.") from None


def _declared(port: Port) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=port.name, type=type_to_proto(port.type, port.shape))
