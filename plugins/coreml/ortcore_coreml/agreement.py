"""Operands whose sizes disagree, which neither Core ML nor ONNX's inference would notice."""

import math
from collections.abc import Callable

import onnx_ir as ir

from ortcore.plugin import attributes, inconsistency, static_shape

Shape = tuple[int, ...]


def disagreement(node: ir.Node) -> str | None:
    """Why the node cannot run at its inputs' shapes, as far as they are known."""
    if reason := inconsistency(node):
        return reason
    if node.domain or node.op_type not in _RULES:
        return None
    shapes = [static_shape(value) for value in node.inputs[:2]]
    return None if None in shapes else _RULES[node.op_type](node, *shapes)


def _reshape(node: ir.Node, before: Shape, *_: Shape) -> str | None:
    after = static_shape(node.outputs[0])
    if after is None or math.prod(before) == math.prod(after):
        return None
    return f"{list(before)} cannot become {list(after)}"


def _gemm(node: ir.Node, a: Shape, b: Shape) -> str | None:
    given = attributes(node)
    a, b = a[:: -1 if given["transA"] else 1], b[:: -1 if given["transB"] else 1]
    return None if a[-1:] == b[:1] else "the inner sizes of its matrices differ"


def _gather_elements(node: ir.Node, data: Shape, indices: Shape) -> str | None:
    axis = attributes(node)["axis"]
    others = (i for i, (size, count) in enumerate(zip(data, indices)) if count > size)
    is_longer = any(axis not in (i, i - len(data)) for i in others)
    return "its indices are longer than its data" if is_longer else None


def _gather_nd(node: ir.Node, data: Shape, indices: Shape) -> str | None:
    count = attributes(node).get("batch_dims", 0)
    return None if data[:count] == indices[:count] else "its batches differ"


def _window(node: ir.Node, x: Shape, weights: Shape = ()) -> str | None:
    given, count = attributes(node), len(x) - 2
    if given["auto_pad"].startswith("SAME") or given.get("ceil_mode"):
        return None
    pads = (given["auto_pad"] != "VALID" and given.get("pads")) or (0,) * 2 * count
    kernel, gaps = weights[2:] or given.get("kernel_shape", ()), given.get("dilations")
    axes = zip(x[2:], pads, pads[count:], kernel, gaps or (1,) * count)
    if any(
        (size - 1) * gap >= length + before + after for length, before, after, size, gap in axes
    ):
        return "its window is larger than its padded input"
    return None


_RULES: dict[str, Callable[..., str | None]] = {
    "Reshape": _reshape,
    "Gemm": _gemm,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool", "LpPool"), _window),
}
