"""The names that the packages in `frontends/` use. They are not part of the public API."""

from ortcore.api.inventory import local_inventory
from ortcore.api.metadata import ModelMetadata, NodeArg
from ortcore.api.opening import load_model, requests_for, settings_from
from ortcore.api.options import SessionOptions
from ortcore.api.session import InferenceSession
from ortcore.contract.errors import fallbacks_ignored
from ortcore.contract.executable import RunContext, Span
from ortcore.contract.hooks import hookimpl
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import DeclinedEntry, PartitionEntry, Port
from ortcore.contract.provider import Context, Provider, Simplify
from ortcore.contract.text import multiline, printable
from ortcore.contract.types import Array, Value
from ortcore.graph.custom_operators import as_operator
from ortcore.graph.cut import extract, remove_dead_nodes
from ortcore.graph.flat import FlatGraph, FlatValue, digest, flatten, unflatten, weights_of
from ortcore.graph.folding import RANDOM
from ortcore.graph.model import Model, load, port_of
from ortcore.graph.nodes import (
    bodies,
    constant,
    constant_bytes,
    describe,
    dims,
    is_control_flow,
    node_name,
    numpy_dtype,
    reads,
    static_shape,
    tensor_dtype,
    walk,
)
from ortcore.graph.saved_model import write_context_model
from ortcore.graph.serialize import to_proto
from ortcore.graph.source import Source
from ortcore.graph.types import MapType, Type, parse_type, shape_of, type_name
from ortcore.planning.claims import Group, IndexedGraph, Refused, Step
from ortcore.planning.deferral import has_huge_tensor
from ortcore.planning.discovery import PLUGINS_VARIABLE, catalog, why_unavailable
from ortcore.planning.opening import ModelEngine
from ortcore.planning.partitioner import Edges, partition, tangled
from ortcore.planning.placement import gather_claims, moves_data, unplaceable
from ortcore.planning.preparation import STRICT_ENTRY, Settings, make_context, prepare
from ortcore.planning.saved_model import EMBED_MODE, ENABLE, export_partitions
from ortcore.planning.selection import (
    CPU,
    PROVIDERS_VARIABLE,
    ProviderRequest,
    Selection,
    StartedProvider,
    parse_providers,
    requests_from,
    start,
)
from ortcore.runtime.compiled import PlannedStage
from ortcore.runtime.feeds import InputChecker, MissingInput
from ortcore.runtime.observers.buffers import Buffer, Buffers, owner, tensors, total_bytes
from ortcore.runtime.observers.dump import FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY, save_arrays
from ortcore.runtime.observers.trace import Event, Profiler, write_trace
from ortcore.runtime.ownership import owned
from ortcore.runtime.report import Explanation, format_bytes, operator_counts
from ortcore.runtime.stage import Stage

__all__ = [
    "CPU", "EMBED_MODE", "ENABLE", "FOLDER_ENTRY", "HOST", "NODES_ENTRY", "OPS_ENTRY",
    "PLUGINS_VARIABLE", "PROVIDERS_VARIABLE", "RANDOM", "STRICT_ENTRY", "Array", "Buffer",
    "Buffers", "Context", "DeclinedEntry", "Edges", "Event", "Explanation", "FlatGraph",
    "FlatValue", "Group", "IndexedGraph", "InferenceSession", "InputChecker", "MapType",
    "MissingInput", "Model", "ModelEngine", "ModelMetadata", "NodeArg", "PartitionEntry",
    "PlannedStage", "Port", "Profiler", "Provider", "ProviderRequest", "Refused", "RunContext",
    "Selection", "SessionOptions", "Settings", "Simplify", "Source", "Span", "Stage",
    "StartedProvider", "Step", "Transfers", "Type", "Value", "as_operator", "bodies", "catalog",
    "constant", "constant_bytes", "describe", "digest", "dims", "export_partitions", "extract",
    "fallbacks_ignored", "flatten", "format_bytes", "gather_claims", "has_huge_tensor", "hookimpl",
    "is_control_flow", "load", "load_model", "local_inventory", "make_context", "moves_data",
    "multiline", "node_name", "numpy_dtype", "operator_counts", "owned", "owner", "parse_providers",
    "parse_type", "partition", "port_of", "prepare", "printable", "reads", "remove_dead_nodes",
    "requests_for", "requests_from", "save_arrays", "settings_from", "shape_of", "start",
    "static_shape", "tangled", "tensor_dtype", "tensors", "to_proto", "total_bytes", "type_name",
    "unflatten", "unplaceable", "walk", "weights_of", "why_unavailable", "write_context_model",
    "write_trace",
]  # fmt: skip
