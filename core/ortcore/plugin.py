"""The names that plugins import. docs/plugins.md and docs/kit.md describe each."""

from typing import TYPE_CHECKING

from ortcore.contract.cache import CACHE_ENTRY, BlobCache, cache_key, code_digest, release_pages
from ortcore.contract.errors import (
    CompileError,
    Declined,
    EPFail,
    Fail,
    FallbackWarning,
    InvalidArgument,
    InvalidGraph,
    NeedsShapes,
    OrtcoreError,
    OrtcoreWarning,
    warn,
)
from ortcore.contract.executable import (
    Compiled,
    Executable,
    Observer,
    OwnedOutputs,
    RunContext,
    Span,
)
from ortcore.contract.hooks import hookimpl
from ortcore.contract.lazy import lazy_names
from ortcore.contract.memory import HOST, Device, Memory
from ortcore.contract.operators import Operator, TensorInfo
from ortcore.contract.options import MixedPrecision, ProviderOptions
from ortcore.contract.provider import (
    CONTRACT_VERSION,
    Claim,
    Context,
    Needs,
    Partition,
    Provider,
    Refusal,
    Saved,
)
from ortcore.contract.threads import side_by_side
from ortcore.contract.types import Array, Value
from ortcore.runtime.schedule import Instruction, Schedule

if TYPE_CHECKING:
    from ortcore.graph.custom_operators import custom_op
    from ortcore.graph.cut import extract, remove_dead_nodes
    from ortcore.graph.flat import digest
    from ortcore.graph.nodes import (
        attributes,
        bodies,
        captures,
        constant,
        describe,
        dims,
        inconsistency,
        input_at,
        is_read,
        numpy_dtype,
        rank,
        reads,
        shape_operands,
        static_shape,
        tensor_dtype,
        walk,
        weight_bytes,
    )
    from ortcore.graph.serialize import to_proto
    from ortcore.graph.tensors import add_constant
    from ortcore.kit.algebra import TensorAlgebra
    from ortcore.kit.arena import lay_out_arena
    from ortcore.kit.chains import Chain, elementwise_chains
    from ortcore.kit.deferred_faults import DeferredFaults
    from ortcore.kit.kernel_provider import KernelProvider, node_error, node_instruction
    from ortcore.kit.lowering import Unsupported, definition_of, element_type, has_definition
    from ortcore.kit.patterns.gelu import GeluPattern, match_gelu
    from ortcore.kit.patterns.matching import (
        Pattern,
        either_order,
        feeds_only,
        is_closed,
        made_by,
        only_reader,
        other_operand,
        read_only_by,
        scalar,
    )
    from ortcore.kit.patterns.normalization import NormalizationPattern, match_normalization
    from ortcore.kit.patterns.softmax import before_nan_guard, before_scaling, match_nan_guard
    from ortcore.kit.registry import Kernel, KernelRegistry
    from ortcore.kit.resize import ResizedAxis
    from ortcore.kit.rows import narrow_to_row
    from ortcore.kit.saved_parts import load_or_build
    from ortcore.kit.shapes import (
        axis_slices,
        broadcasts_to,
        checked_axes,
        checked_axis,
        pad_widths,
        reduced_axes,
    )
    from ortcore.kit.views import Buffer, NeedsCopy, View, merged_axes
    from ortcore.kit.windows import Window
    from ortcore.planning.deferral import shape_deciding_inputs
else:
    # These need ONNX's libraries, which a session from the cache does without.
    __getattr__ = lazy_names(
        globals(),
        "kit.kernel_provider",  # First, since it alone can be imported without them.
        "graph.custom_operators", "graph.cut", "graph.flat", "graph.nodes",
        "graph.serialize", "graph.tensors", "kit.algebra", "kit.arena", "kit.chains",
        "kit.deferred_faults", "kit.lowering", "kit.patterns.gelu",
        "kit.patterns.matching", "kit.patterns.normalization", "kit.patterns.softmax",
        "kit.registry", "kit.resize", "kit.rows", "kit.saved_parts", "kit.shapes", "kit.views",
        "kit.windows", "planning.deferral",
    )  # fmt: skip

__all__ = [
    "CACHE_ENTRY", "CONTRACT_VERSION", "HOST", "Array", "BlobCache", "Buffer", "Chain", "Claim",
    "CompileError", "Compiled", "Context", "Declined", "DeferredFaults", "Device", "EPFail",
    "Executable", "Fail", "FallbackWarning", "GeluPattern", "Instruction", "InvalidArgument",
    "InvalidGraph", "Kernel", "KernelProvider", "KernelRegistry", "Memory", "MixedPrecision",
    "Needs", "NeedsCopy", "NeedsShapes", "NormalizationPattern", "Observer", "Operator",
    "OrtcoreError", "OrtcoreWarning", "OwnedOutputs", "Partition", "Pattern", "Provider",
    "ProviderOptions", "Refusal", "ResizedAxis", "RunContext", "Saved", "Schedule", "Span",
    "TensorAlgebra", "TensorInfo", "Unsupported", "Value", "View", "Window", "add_constant",
    "attributes", "axis_slices", "before_nan_guard", "before_scaling", "bodies", "broadcasts_to",
    "cache_key", "captures", "checked_axes", "checked_axis", "code_digest", "constant", "custom_op",
    "definition_of", "describe", "digest", "dims", "either_order", "element_type",
    "elementwise_chains", "extract", "feeds_only", "has_definition", "hookimpl", "inconsistency",
    "input_at", "is_closed", "is_read", "lay_out_arena", "load_or_build", "made_by", "match_gelu",
    "match_nan_guard", "match_normalization", "merged_axes", "narrow_to_row", "node_error",
    "node_instruction", "numpy_dtype", "only_reader", "other_operand", "pad_widths", "rank",
    "read_only_by", "reads", "reduced_axes", "release_pages", "remove_dead_nodes", "scalar",
    "shape_deciding_inputs", "shape_operands", "side_by_side", "static_shape", "tensor_dtype",
    "to_proto", "walk", "warn", "weight_bytes",
]  # fmt: skip
