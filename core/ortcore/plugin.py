"""The names that plugins import. docs/plugins.md and docs/kit.md describe each."""

from typing import TYPE_CHECKING, Any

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
    from ortcore.kit.operands import (
        Integers,
        along,
        as_scalar,
        check_broadcasts,
        check_choice,
        check_in_range,
        check_indices,
        check_positive,
        check_shape,
        extremes,
        integers,
        optional_integers,
    )
    from ortcore.kit.operator_rules import (
        centring_widths,
        check_heads,
        check_pair,
        conv_kernel,
        fused_matmul_order,
        parameter_axis,
        quantized_type,
        range_terms,
        spatial_shape,
        transposed_window,
    )
    from ortcore.kit.patterns.gelu import GeluPattern, match_gelu
    from ortcore.kit.patterns.matching import (
        Pattern,
        after_idle_casts,
        before_idle_casts,
        either_order,
        feeds_only,
        is_closed,
        made_by,
        only_reader,
        other_operand,
        read_only_by,
        scalar,
    )
    from ortcore.kit.patterns.normalization import (
        NormalizationPattern,
        match_normalization,
        match_rms_normalization,
    )
    from ortcore.kit.patterns.softmax import before_nan_guard, before_scaling, match_nan_guard
    from ortcore.kit.recurrent import RECURRENT_ACTIVATIONS, RecurrentLayer
    from ortcore.kit.registry import Kernel, KernelRegistry
    from ortcore.kit.resampling import Resampling, resampling_kernels
    from ortcore.kit.resize import ResizedAxis, cubic_filter, linear_filter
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
    from ortcore.kit.sizes import at_each_length, common_factor, greatest, present, varies
    from ortcore.kit.tracing.arguments import (
        Angles,
        BlockWeights,
        NewTokens,
        RowNormalization,
        Scoring,
    )
    from ortcore.kit.tracing.caches import Room
    from ortcore.kit.tracing.composed import composed_kernels
    from ortcore.kit.tracing.composed.table import ComposingTrace
    from ortcore.kit.tracing.expressions import (
        Expression,
        Tensor,
        chain_of,
        is_float,
        stored_or_self,
        wide,
    )
    from ortcore.kit.tracing.launches import Launch, buffer_users, needed_launches
    from ortcore.kit.tracing.lowering import node_steps, type_refusal
    from ortcore.kit.tracing.operators import traced_kernels
    from ortcore.kit.tracing.placement import host_values
    from ortcore.kit.tracing.scheduling import TracedExecutable
    from ortcore.kit.tracing.segments import Output, Segment, Stretch, output_views
    from ortcore.kit.tracing.shape_arithmetic import SizeArray
    from ortcore.kit.tracing.steps import Step
    from ortcore.kit.tracing.trace import Trace
    from ortcore.kit.view_kernels import split_by_sizes, view_kernels
    from ortcore.kit.views import Buffer, NeedsCopy, View, merged_axes
    from ortcore.kit.windows import Window
    from ortcore.planning.deferral import shape_deciding_inputs
else:
    # These need ONNX's libraries, which a session from the cache does without.
    __getattr__ = lazy_names(
        globals(),
        "kit.kernel_provider",  # First, since it alone can be imported without them.
        "graph.custom_operators", "graph.cut", "graph.flat", "graph.nodes", "graph.serialize",
        "graph.tensors", "kit.algebra", "kit.arena", "kit.chains", "kit.deferred_faults",
        "kit.lowering", "kit.patterns.gelu", "kit.patterns.matching", "kit.patterns.normalization",
        "kit.patterns.softmax", "kit.registry", "kit.resize", "kit.rows", "kit.saved_parts",
        "kit.shapes", "kit.views", "kit.windows", "planning.deferral", "kit.operands",
        "kit.operator_rules", "kit.view_kernels", "kit.resampling", "kit.tracing.expressions",
        "kit.tracing.launches", "kit.tracing.trace", "kit.tracing.steps", "kit.tracing.placement",
        "kit.tracing.segments", "kit.sizes", "kit.recurrent", "kit.tracing.arguments",
        "kit.tracing.caches", "kit.tracing.shape_arithmetic", "kit.tracing.operators",
        "kit.tracing.lowering", "kit.tracing.scheduling", "kit.tracing.composed",
        "kit.tracing.composed.table",
    )  # fmt: skip


def expand_gradients(graph: Any, simplify: Any) -> Any:
    """The `Operator.expand` of Gradient. Only a model that has such a node loads the pass."""
    from ortcore_training.gradients.operator import without_gradient_nodes

    return without_gradient_nodes(graph, simplify)


__all__ = [
    "CACHE_ENTRY", "CONTRACT_VERSION", "HOST", "RECURRENT_ACTIVATIONS", "Angles", "Array",
    "BlobCache", "BlockWeights", "Buffer", "Chain", "Claim", "CompileError", "Compiled",
    "ComposingTrace", "Context", "Declined", "DeferredFaults", "Device", "EPFail", "Executable",
    "Expression", "Fail", "FallbackWarning", "GeluPattern", "Instruction", "Integers",
    "InvalidArgument", "InvalidGraph", "Kernel", "KernelProvider", "KernelRegistry", "Launch",
    "Memory", "MixedPrecision", "Needs", "NeedsCopy", "NeedsShapes", "NewTokens",
    "NormalizationPattern", "Observer", "Operator", "OrtcoreError", "OrtcoreWarning", "Output",
    "OwnedOutputs", "Partition", "Pattern", "Provider", "ProviderOptions", "RecurrentLayer",
    "Refusal", "Resampling", "ResizedAxis", "Room", "RowNormalization", "RunContext", "Saved",
    "Schedule", "Scoring", "Segment", "SizeArray", "Span", "Step", "Stretch", "Tensor",
    "TensorAlgebra", "TensorInfo", "Trace", "TracedExecutable", "Unsupported", "Value", "View",
    "Window", "add_constant", "after_idle_casts", "along", "as_scalar", "at_each_length",
    "attributes", "axis_slices", "before_idle_casts", "before_nan_guard", "before_scaling",
    "bodies", "broadcasts_to", "buffer_users", "cache_key", "captures", "centring_widths",
    "chain_of", "check_broadcasts", "check_choice", "check_heads", "check_in_range",
    "check_indices", "check_pair", "check_positive", "check_shape", "checked_axes", "checked_axis",
    "code_digest", "common_factor", "composed_kernels", "constant", "conv_kernel", "cubic_filter",
    "custom_op", "definition_of", "describe", "digest", "dims", "either_order", "element_type",
    "elementwise_chains", "expand_gradients", "extract", "extremes", "feeds_only",
    "fused_matmul_order", "greatest", "has_definition", "hookimpl", "host_values", "inconsistency",
    "input_at", "integers", "is_closed", "is_float", "is_read", "lay_out_arena", "linear_filter",
    "load_or_build", "made_by", "match_gelu", "match_nan_guard", "match_normalization",
    "match_rms_normalization", "merged_axes", "narrow_to_row", "needed_launches", "node_error",
    "node_instruction", "node_steps", "numpy_dtype", "only_reader", "optional_integers",
    "other_operand", "output_views", "pad_widths", "parameter_axis", "present", "quantized_type",
    "range_terms", "rank", "read_only_by", "reads", "reduced_axes", "release_pages",
    "remove_dead_nodes", "resampling_kernels", "scalar", "shape_deciding_inputs", "shape_operands",
    "side_by_side", "spatial_shape", "split_by_sizes", "static_shape", "stored_or_self",
    "tensor_dtype", "to_proto", "traced_kernels", "transposed_window", "type_refusal", "varies",
    "view_kernels", "walk", "warn", "weight_bytes", "wide",
]  # fmt: skip
