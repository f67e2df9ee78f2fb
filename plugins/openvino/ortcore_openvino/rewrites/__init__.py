"""Rewrites of a partition's graph that reach OpenVINO's fastest kernels.

A rule looks at one node, and says whether it changed the graph.
"""

from collections.abc import Callable, Collection

import onnx_ir as ir

from ortcore.plugin import inconsistency, narrow_to_row, remove_dead_nodes
from ortcore_openvino.building.choices import is_statically_quantized, sums_bytes_exactly
from ortcore_openvino.device import Target
from ortcore_openvino.options import INT8_OPS
from ortcore_openvino.rewrites.attention import fuse_attention
from ortcore_openvino.rewrites.dynamic_quantization import fuse_dynamic_contrib, fuse_dynamic_matmul
from ortcore_openvino.rewrites.fusions import fuse_gelu, fuse_layer_normalization
from ortcore_openvino.rewrites.quantization import quantize_matmul
from ortcore_openvino.table import MICROSOFT

_DYNAMIC_CONTRIB = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention")
_DYNAMIC_NOTE = (
    "dynamic quantization is computed with finer scales than the model's, or in float, and so "
    "closer to the float original, as fuse_dynamic_quantization asks"
)
_LIKE_STANDARD = {"DynamicMatMul": "MatMul", "Standardize": "LayerNormalization"}


def rewrite(graph: ir.Graph, target: Target, *, nan_safe: bool) -> list[str]:
    """Apply the rules, and return notes for `explain()`."""
    counts = {
        "layer normalization": _apply(graph, fuse_layer_normalization, ("Div", "Mul")),
        "GELU": _apply(graph, fuse_gelu, ("Erf", "Tanh")),
        "attention": 0 if nan_safe else _apply(graph, fuse_attention, ("MatMul",)),
    }
    fused = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    notes = [f"fused: {fused}"] if fused else []
    if target.options.fuse_dynamic_quantization and (
        _apply(graph, fuse_dynamic_matmul, ("Mul",))
        + _apply(graph, fuse_dynamic_contrib, _DYNAMIC_CONTRIB, MICROSOFT)
        + sum(node.op_type == "DynamicQuantizeLSTM" for node in graph)
    ):
        notes.append(_DYNAMIC_NOTE)
    if not nan_safe and target.asks_for_int8:
        notes.append(_quantize(graph, target))
    if _apply(graph, lambda node: narrow_to_row(node, _LIKE_STANDARD), ("Gather",)):
        notes.append("rows that no output depends on are not computed")
    return notes


def _quantize(graph: ir.Graph, target: Target) -> str:
    if not target.is_cpu:
        return "nothing is computed in int8, which only the CPU device is used for"
    if is_statically_quantized(graph) and not sums_bytes_exactly():
        return "nothing is computed in int8, which in a statically quantized model needs VNNI"
    count = _apply(graph, lambda node: target.wants_int8(node) and quantize_matmul(node), INT8_OPS)
    return f"matrix multiplications computed in int8: {count}"


def _apply(
    graph: ir.Graph, rule: Callable[[ir.Node], bool], op_types: Collection[str], domain: str = ""
) -> int:
    nodes = [node for node in graph if node.op_type in op_types and node.domain == domain]
    count = sum(rule(node) for node in nodes if not inconsistency(node))
    if count:
        remove_dead_nodes(graph)
    return count
