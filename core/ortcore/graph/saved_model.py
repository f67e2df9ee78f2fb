"""Writing a prepared model, with an EPContext node for each compiled partition."""

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ortcore.contract.errors import Fail
from ortcore.contract.executable import CHECKSUM, EP_CONTEXT, PAYLOAD, Compiled
from ortcore.contract.plan import Port
from ortcore.contract.types import Array
from ortcore.graph import ep_context
from ortcore.graph.model import Model, port_of
from ortcore.graph.names import Names
from ortcore.graph.nodes import constant, constant_bytes, dims, reads
from ortcore.graph.ordering import sort_nodes
from ortcore.graph.serialize import to_proto
from ortcore.graph.types import parse_type, type_to_proto

_DOMAIN, _OP_TYPE = EP_CONTEXT
# Protobuf stops at 2 GiB, so the weights that stay go to a file of their own past the first limit.
_MAX_INLINE_WEIGHT_BYTES = 2**28
_MAX_EMBEDDED_BYTES = 2**31 - 2**29
_SMALL_WEIGHT_BYTES = 1024
_ALIGNMENT = 64
# Before it, every initializer had to be listed as an input.
_OLDEST_IR_VERSION = 4


class SavedPartition(NamedTuple):
    provider: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    compiled: Compiled


def write_model(
    model: Model,
    saved: Sequence[SavedPartition],
    path: Path,
    *,
    embed: bool = False,
    stem: str | None = None,
    weights_file: str | None = None,
    inline_bytes: int | None = None,
) -> list[Path]:
    """Write the prepared `model` with an EPContext node for each saved partition.

    Returns the model's path, then those of its side files, whose names start with `stem`.
    `weights_file` is another name for the weights' file. Weights of over `inline_bytes` go there,
    and by default those of a large model.
    Existing files are replaced, and only once all the new ones are complete.
    """
    stem = path.stem if stem is None else stem
    if embed and sum(len(part.compiled.data) for part in saved) > _MAX_EMBEDDED_BYTES:
        raise Fail("The compiled model is too large to embed: set ep.context_embed_mode to 0.")
    proto, files = _remainder(model, saved, weights_file or f"{stem}_weights.bin", inline_bytes)
    nodes, node_names = list(proto.graph.node), Names(node.name for node in proto.graph.node)
    labels = Names(["weights"])
    for part in saved:
        label = labels.fresh(_label(part.provider))
        file_name = None if embed else f"{stem}_{label}.bin"
        name = node_names.fresh(str(part.compiled.attributes.get("partition_name", label)))
        nodes.append(_ep_context_node(part, name, file_name))
        if file_name:
            files[file_name] = [part.compiled.data]
    outer = {value.name for value in (*proto.graph.input, *proto.graph.initializer)}
    nodes = sort_nodes(nodes, outer)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    side_files = {path.parent / name: chunks for name, chunks in files.items()}
    _write_files({**side_files, path: [proto.SerializeToString()]})
    return [path, *side_files]


def _label(provider: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", provider.removesuffix("ExecutionProvider").lower())


def _ep_context_node(part: SavedPartition, name: str, file_name: str | None) -> onnx.NodeProto:
    given: dict[str, str | int | bytes] = {
        "source": part.provider,
        "partition_name": name,
        **{k: v if isinstance(v, str) else int(v) for k, v in part.compiled.attributes.items()},
        ep_context.VERSION: ep_context.FORMAT_VERSION,
    }
    given[CHECKSUM] = ep_context.payload_checksum(part.compiled.data, given)
    given[PAYLOAD] = file_name or part.compiled.data
    given |= {"embed_mode": int(file_name is None), "main_context": 1}
    node = onnx.helper.make_node(_OP_TYPE, part.inputs, part.outputs, name, domain=_DOMAIN)
    node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in given.items())
    return node


def _remainder(
    model: Model, saved: Sequence[SavedPartition], weights_file: str, inline_bytes: int | None
) -> tuple[onnx.ModelProto, dict[str, list[bytes | Array]]]:
    """The model without the saved partitions, and the file for its weights if it needs one."""
    graph = model.graph
    computed = {name for part in saved for name in part.outputs}
    needed = {str(v.name) for v in graph.outputs} | {name for p in saved for name in p.inputs}
    kept = []
    for node in reversed(graph):
        if any(value.name in needed and value.name not in computed for value in node.outputs):
            kept.append(node)
            needed.update(str(value.name) for value in reads(node))
    weights = [value for name, value in graph.initializers.items() if name in needed]
    view = ir.GraphView(
        graph.inputs,
        graph.outputs,
        nodes=kept[::-1],
        initializers=weights,
        opset_imports={**({_DOMAIN: 1} if saved else {}), **graph.opset_imports},
    )
    if inline_bytes is None and sum(map(constant_bytes, weights)) > _MAX_INLINE_WEIGHT_BYTES:
        inline_bytes = _SMALL_WEIGHT_BYTES
    proto, apart = to_proto(view, inline_bytes=inline_bytes)  # type: ignore[arg-type]
    # Other runtimes refuse an IR version that is newer than they are.
    needed_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(needed_version, _OLDEST_IR_VERSION)
    _declare(proto, model, computed)
    chunks = _place_weights(proto.graph, apart, weights_file)
    for tensor in proto.graph.initializer if saved else ():
        array = constant(graph.initializers[tensor.name])
        assert array is not None
        tensor.metadata_props.add(key=CHECKSUM, value=ep_context.weight_checksum(array))
    return proto, {weights_file: chunks} if chunks else {}


def _declare(proto: onnx.ModelProto, model: Model, computed: set[str]) -> None:
    """What callers see of the model, and the types and shapes of what EPContext nodes compute."""
    about, graph = model.metadata, proto.graph
    proto.producer_name, proto.domain = about.producer_name, about.domain
    proto.doc_string, proto.model_version = about.description, about.version
    graph.name, graph.doc_string = about.graph_name or graph.name, about.graph_description
    onnx.helper.set_model_props(proto, about.custom_metadata_map)
    del graph.input[:], graph.output[:]
    graph.input.extend(map(_value_info, model.inputs))
    graph.output.extend(map(_computed_output, model.outputs, model.graph.outputs))
    graph.value_info.extend(
        _value_info(port_of(value))
        for node in model.graph
        for value in node.outputs
        if value.name in computed and not value.is_graph_output()
    )


def _computed_output(port: Port, value: ir.Value) -> onnx.ValueInfoProto:
    """Declare only inferred sizes: loading trusts what an EPContext node's outputs declare."""
    sizes = dims(value)
    if sizes is None or port.shape is None:
        return _value_info(Port(port.name, port.type, sizes))
    shape = tuple(d if isinstance(d, str) else size for d, size in zip(port.shape, sizes))
    return _value_info(Port(port.name, port.type, shape))


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(
        name=port.name, type=type_to_proto(parse_type(port.type), port.shape)
    )


def _place_weights(
    graph: onnx.GraphProto, weights: Mapping[str, Array], location: str
) -> list[bytes | Array]:
    chunks: list[bytes | Array] = []
    offset = 0
    for name, array in weights.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        if data := tensor.raw_data:  # Strings have no external form.
            onnx.external_data_helper.set_external_data(tensor, location, offset, len(data))
            tensor.ClearField("raw_data")
            is_packed = len(data) != array.nbytes
            chunks += [
                data if is_packed else array.ravel().view("u1"),
                bytes(-len(data) % _ALIGNMENT),
            ]
            offset += len(data) + len(chunks[-1])
        graph.initializer.append(tensor)
    return chunks


def _write_files(files: Mapping[Path, Sequence[bytes | Array]]) -> None:
    partial = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, chunks in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial[path].open("xb") as file:
                file.writelines(chunks)  # type: ignore[arg-type]
        for path in files:
            partial[path].replace(path)
    except OSError as error:
        raise Fail(f"The model cannot be written to {str(path)!r}: {error}") from None
    finally:
        for leftover in filter(os.path.exists, partial.values()):
            leftover.unlink()
