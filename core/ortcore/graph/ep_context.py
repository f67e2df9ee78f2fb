"""EPContext nodes, which carry a provider's compiled work. See docs/compiled-models.md."""

import json
from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import xxhash

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.executable import CHECKSUM, EP_CONTEXT, PAYLOAD, STORAGE_ATTRIBUTES
from ortcore.contract.types import Array
from ortcore.graph.files import ExternalFiles
from ortcore.graph.nodes import attributes, constant, describe, walk

FORMAT_VERSION = 1
VERSION = "ortcore_format_version"

_REMEDY = "Compile it again from the original model."


def is_ep_context(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == EP_CONTEXT


def sources(graph: ir.Graph) -> set[str]:
    """The providers that compiled the graph's EPContext nodes."""
    return {str(attributes(node).get("source")) for node in graph if is_ep_context(node)}


def payload_checksum(data: bytes, given: Mapping[str, object]) -> str:
    meaning = {name: value for name, value in given.items() if name not in STORAGE_ATTRIBUTES}
    state = xxhash.xxh3_128(json.dumps(meaning, sort_keys=True, default=repr).encode())
    state.update(data)
    return state.hexdigest()


def weight_checksum(array: Array) -> str:
    if array.dtype == object:
        return xxhash.xxh3_128_hexdigest(json.dumps(array.tolist()).encode())
    return xxhash.xxh3_128_hexdigest(array.ravel().view(np.uint8).data)


def load_payloads(
    graph: ir.Graph, proto: onnx.GraphProto, files: ExternalFiles, replaced: Container[str]
) -> None:
    """Verify each EPContext node of a graph just read, and put its bytes in the node.

    Args:
        replaced: the initializers for which the caller gave other arrays.
    """
    nodes = [node for node in walk(graph) if is_ep_context(node)]
    if not nodes:
        return
    mains = {n: _payload(n, files) for n in nodes if n.attributes.get_int("main_context", 1)}
    for node in nodes:
        data = mains[node] if node in mains else _shared_payload(node, mains)
        _verify(node, data)
        node.attributes[PAYLOAD] = ir.Attr(PAYLOAD, ir.AttributeType.STRING, data)
        for name in ("embed_mode", "main_context"):
            node.attributes[name] = ir.AttrInt64(name, 1)
    _verify_weights(graph, [t for t in proto.initializer if t.name not in replaced])


def _payload(node: ir.Node, files: ExternalFiles) -> bytes:
    stored = attributes(node).get(PAYLOAD)
    if not stored or not isinstance(stored, str | bytes):
        raise InvalidGraph(f"{describe(node)} has no {PAYLOAD}. {_REMEDY}")
    if node.attributes.get_int("embed_mode", 1):
        return stored.encode() if isinstance(stored, str) else stored
    if isinstance(stored, bytes):
        raise InvalidGraph(f"{describe(node)} has embed_mode 0, but names no file. {_REMEDY}")
    return files.contents(stored)


def _shared_payload(node: ir.Node, mains: Mapping[ir.Node, bytes]) -> bytes:
    """A main node's bytes may hold several graphs, which other nodes refer to by name."""
    given = attributes(node)
    found = [
        d for main, d in mains.items() if attributes(main).get("source") == given.get("source")
    ]
    if not found:
        raise InvalidGraph(f"{describe(node)} has main_context 0, but there is no main context.")
    name = str(given.get("partition_name", node.name)).encode()
    return next((data for data in found[:-1] if name in data), found[-1])


def _verify(node: ir.Node, data: bytes) -> None:
    given = attributes(node)
    if VERSION not in given and CHECKSUM not in given:
        return  # ONNX Runtime writes neither.
    if given.get(VERSION) != FORMAT_VERSION:
        raise InvalidGraph(
            f"{describe(node)} has format version {given.get(VERSION)}, and this ortcore reads "
            f"version {FORMAT_VERSION}. {_REMEDY}"
        )
    if given.get(CHECKSUM) != payload_checksum(data, given):
        where = "its data" if given.get("embed_mode", 1) else f"the file {given[PAYLOAD]!r}"
        raise InvalidGraph(
            f"{describe(node)} fails its checksum: {where} is damaged, or was made for another "
            f"model. {_REMEDY}"
        )


def _verify_weights(graph: ir.Graph, tensors: Sequence[onnx.TensorProto]) -> None:
    for tensor in tensors:
        expected = next((e.value for e in tensor.metadata_props if e.key == CHECKSUM), None)
        array = constant(graph.initializers.get(tensor.name))
        if expected and array is not None and weight_checksum(array) != expected:
            raise InvalidGraph(
                f"Weight {tensor.name!r} is damaged: it fails its checksum. {_REMEDY}"
            )
