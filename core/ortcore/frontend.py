"""What the packages in `frontends/` need beyond the `ortcore` namespace. It is not public API."""

from typing import TYPE_CHECKING

from ortcore.contract.cache import CACHE_VARIABLE, default_cache
from ortcore.contract.errors import fallbacks_ignored
from ortcore.contract.executable import RunContext, Span
from ortcore.contract.hooks import hookimpl
from ortcore.contract.lazy import import_onnx_ir, lazy_names
from ortcore.contract.memory import HOST, Device, Transfers
from ortcore.contract.operators import as_operator
from ortcore.contract.plan import DeclinedEntry, PartitionEntry, Port
from ortcore.contract.provider import Context, Provider
from ortcore.contract.text import multiline
from ortcore.contract.types import Array, Value, dtype_of
from ortcore.graph.blocks import in_blocks, packed
from ortcore.graph.collector import collector_paused
from ortcore.graph.cut import extract, live_nodes, remove_dead_nodes
from ortcore.graph.flat import FlatGraph, digest, flatten, unflatten, weights_of
from ortcore.graph.folding import RANDOM
from ortcore.graph.names import Names, value_names
from ortcore.graph.nodes import (
    attributes,
    bodies,
    constant,
    constant_bytes,
    describe,
    dims,
    input_at,
    is_control_flow,
    reads,
    static_shape,
    walk,
)
from ortcore.graph.schemas import find_schema
from ortcore.graph.serialize import to_proto
from ortcore.graph.tensors import constant_value
from ortcore.graph.types import parse_type
from ortcore.graph.wire import wire_fields
from ortcore.planning.deferral import has_huge_tensor
from ortcore.planning.discovery import PLUGINS_VARIABLE, catalog, why_unavailable
from ortcore.planning.inventory import local_inventory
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
from ortcore.runtime.report import Explanation, format_bytes, operator_counts
from ortcore.runtime.stage import Stage

if TYPE_CHECKING:
    from ortcore.api.environment import PROCESS
    from ortcore.api.errors import Misuse, Unsupported
    from ortcore.api.opening import read_arguments
    from ortcore.graph.inference import StandardInference
    from ortcore.graph.model import Model, load, port_of
    from ortcore.graph.old_opsets import is_outdated
    from ortcore.graph.saved_model import write_model
    from ortcore.graph.source import Source, parse
    from ortcore.planning.claims import Group, IndexedGraph, Refused, Step
    from ortcore.planning.opening import ModelEngine
    from ortcore.planning.partitioner import Edges, partition, tangled
    from ortcore.planning.placement import gather_claims, moves_data, unplaceable
    from ortcore.planning.preparation import make_context, prepare
    from ortcore.planning.saved_model import export_partitions
    from ortcore.planning.settings import EMBED_MODE, ENABLE, STRICT_ENTRY, Settings
    from ortcore.runtime.compiled import PlannedStage
    from ortcore.runtime.feeds import FeedChecker, InputChecker
    from ortcore.runtime.observers.buffers import Buffer, Buffers, owner, tensors, total_bytes
    from ortcore.runtime.observers.dump import FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY, save_arrays
    from ortcore.runtime.observers.trace import Event, Profiler, write_trace
    from ortcore.runtime.ownership import owned
    from ortcore.runtime.state import State
else:
    # These load at first use: `ortcore providers` needs none, and only the cluster needs the last.
    __getattr__ = lazy_names(
        globals(),
        "graph.model", "graph.saved_model", "graph.source", "planning.claims", "planning.opening",
        "planning.partitioner", "planning.placement", "planning.preparation", "planning.settings",
        "planning.saved_model", "runtime.compiled", "runtime.feeds", "runtime.observers.buffers",
        "runtime.observers.dump", "runtime.observers.trace", "runtime.ownership", "runtime.state",
        "api.opening", "graph.old_opsets", "graph.inference", "api.errors",
    )  # fmt: skip


__all__ = [
    "CACHE_VARIABLE", "CPU", "EMBED_MODE", "ENABLE", "FOLDER_ENTRY", "HOST", "NODES_ENTRY",
    "OPS_ENTRY", "PLUGINS_VARIABLE", "PROCESS", "PROVIDERS_VARIABLE", "RANDOM", "STRICT_ENTRY",
    "Array", "Buffer", "Buffers", "Context", "DeclinedEntry", "Device", "Edges", "Event",
    "Explanation", "FeedChecker", "FlatGraph", "Group", "IndexedGraph", "InputChecker", "Misuse",
    "Model", "ModelEngine", "Names", "PartitionEntry", "PlannedStage", "Port", "Profiler",
    "Provider", "ProviderRequest", "Refused", "RunContext", "Selection", "Settings", "Source",
    "Span", "Stage", "StandardInference", "StartedProvider", "State", "Step", "Transfers",
    "Unsupported", "Value", "as_operator", "attributes", "bodies", "catalog", "collector_paused",
    "constant", "constant_bytes", "constant_value", "default_cache", "describe", "digest", "dims",
    "dtype_of", "export_partitions", "extract", "fallbacks_ignored", "find_schema", "flatten",
    "format_bytes", "gather_claims", "has_huge_tensor", "hookimpl", "import_onnx_ir", "in_blocks",
    "input_at", "is_control_flow", "is_outdated", "live_nodes", "load", "local_inventory",
    "make_context", "moves_data", "multiline", "operator_counts", "owned", "owner", "packed",
    "parse", "parse_providers", "parse_type", "partition", "port_of", "prepare", "read_arguments",
    "reads", "remove_dead_nodes", "requests_from", "save_arrays", "start", "static_shape",
    "tangled", "tensors", "to_proto", "total_bytes", "unflatten", "unplaceable", "value_names",
    "walk", "weights_of", "why_unavailable", "wire_fields", "write_model", "write_trace",
]  # fmt: skip
