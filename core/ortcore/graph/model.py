"""A loaded model: its graph, and what it declares to callers."""

import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from ortcore.contract.cache import BlobCache
from ortcore.contract.errors import InvalidArgument, InvalidGraph, warn
from ortcore.contract.plan import Interface, Metadata, Port
from ortcore.contract.types import Array
from ortcore.graph.collector import collector_paused
from ortcore.graph.ep_context import load_payloads
from ortcore.graph.external import ExternalData, external_tensors
from ortcore.graph.files import ExternalFiles
from ortcore.graph.functions import LocalFunctions, opset_imports
from ortcore.graph.names import Names
from ortcore.graph.nodes import dims, numpy_dtype
from ortcore.graph.reader import GraphReader, Scope
from ortcore.graph.schemas import newest_opsets
from ortcore.graph.source import Source, parse
from ortcore.graph.types import dims_from_proto, type_from_proto, type_name
from ortcore.graph.weights import WeightReader

# Before this IR version every initializer had to be listed as an input, and stayed constant.
_OVERRIDABLE_SINCE = 4
# Before this IR version there was one opset, and no import.
_OPSETS_SINCE = 3


@dataclass(frozen=True, kw_only=True)
class Model(Interface):
    """`graph` is valid and sorted, but has only the declared types until it is simplified."""

    graph: ir.Graph
    path: Path | None
    # The size and time of each external data file when it was read, by location.
    data_files: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def interface(self) -> Interface:
        """The model without its graph."""
        return Interface(self.inputs, self.outputs, self.overridable, self.metadata)

    def with_graph(self, graph: ir.Graph) -> "Model":
        """The model with another prepared graph, such as a part of its own."""
        inputs, outputs = tuple(map(port_of, graph.inputs)), tuple(map(port_of, graph.outputs))
        return replace(self, graph=graph, inputs=inputs, outputs=outputs, overridable=())


def port_of(value: ir.Value) -> Port:
    return Port(value.name or "", type_name(value.type), dims(value))


@collector_paused()
def load(
    source: Source,
    *,
    folder: Path | None = None,
    initializers: Mapping[str, Array] | None = None,
    files_in_memory: Mapping[str, bytes] | None = None,
    cache: BlobCache | None = None,
) -> Model:
    """Read and check a model.

    Args:
        folder: where external data lies, for a model that is not given by its path.
        initializers: arrays to use in place of the model's own.
        files_in_memory: the contents of external data files, by location.
        cache: where to keep a copy of large weights, which later loads map.
    """
    proto, raw_data = parse(source, cache)
    graph = proto.graph
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    files = ExternalFiles(path.parent if path else folder, files_in_memory)
    given = _replacements(graph, initializers or {})
    weights = WeightReader(ExternalData(files, external_tensors(proto, set(given)), cache))
    for position, raw in raw_data.items():
        tensor = graph.initializer[position]
        if tensor.name not in given:
            given[tensor.name] = weights.dense(tensor, raw)

    functions = LocalFunctions(proto.functions)
    functions.check_expansion(graph)
    constant = {tensor.name for tensor in graph.initializer}
    constant.update(sparse.values.name for sparse in graph.sparse_initializer)
    names = {*constant, *(value.name for value in graph.input)}
    names.update(name for node in graph.node for name in node.output)
    scope = Scope(ChainMap(), _opsets(proto), reserved={name: name for name in names})
    fed = [_port(value) for value in graph.input]
    for port in fed:
        if not port.type or not port.name:
            raise InvalidGraph(f"Graph input {port.name!r} lacks a name or a type.")
    read = GraphReader(weights, functions, Names(names)).graph(graph, scope, given)
    load_payloads(read, graph, files, initializers or ())
    return Model(
        tuple(port for port in fed if port.name not in constant),
        tuple(map(_port, graph.output)),
        tuple(p for p in fed if p.name in constant and proto.ir_version >= _OVERRIDABLE_SINCE),
        Metadata(
            proto.producer_name,
            graph.name,
            graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in proto.metadata_props},
        ),
        graph=read,
        path=path,
        data_files=files.stamps(),
    )


def _port(value: onnx.ValueInfoProto) -> Port:
    denotations = tuple(str(dim.denotation) for dim in value.type.tensor_type.shape.dim)
    is_optional = value.type.HasField("optional_type")
    shape = dims_from_proto(value.type.optional_type.elem_type if is_optional else value.type)
    kind = type_name(type_from_proto(value.type))
    return Port(value.name, kind, shape, denotations if any(denotations) else ())


def _opsets(proto: onnx.ModelProto) -> dict[str, int]:
    opsets = opset_imports(proto.opset_import)
    if not opsets and 0 < proto.ir_version < _OPSETS_SINCE:
        opsets = {"": 1}
    if not opsets:
        raise InvalidGraph("The model imports no opset.")
    for function in proto.functions:
        opsets = opset_imports(function.opset_import) | opsets
    used = {"", *(node.domain for node in proto.graph.node)}
    for domain, newest in newest_opsets().items():
        if opsets.get(domain, 0) > newest:
            if domain in used:
                warn(
                    f"The model uses opset {opsets[domain]} of {domain or 'ai.onnx'}, and the "
                    f"installed onnx defines up to {newest}: running it on those definitions."
                )
            opsets[domain] = newest
    # ONNX Runtime lets a model use a standard domain that it forgot to import.
    return {**newest_opsets(), **opsets} if used - opsets.keys() else opsets


def _replacements(graph: onnx.GraphProto, arrays: Mapping[str, Array]) -> dict[str, Array]:
    for tensor in graph.initializer if arrays else ():
        array = arrays.get(tensor.name)
        expected = tuple(tensor.dims), numpy_dtype(tensor.data_type)
        if array is not None and (array.shape, array.dtype) != expected:
            raise InvalidArgument(
                f"The array given for initializer {tensor.name!r} has shape and type "
                f"{array.shape, array.dtype}; the model's has {expected}."
            )
    return dict(arrays)
