"""Choosing which nodes get a lower precision, where giving it to all would be too inexact.

Independent rounding errors add in squares, so groups of nodes are probed one at a time.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir

from ortcore.frontend import constant, constant_bytes, walk

# Each group costs one compilation to probe.
_STRETCHES, _GROUPS = 8, 9
_COSTLY = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "MatMulNBits", "Conv", "ConvTranspose"),
    *("Attention", "MultiHeadAttention", "LSTM", "GRU", "RNN"),
}
# The rest of the tolerance is left for inputs other than the samples.
_AIM = 0.85
# With room for less of the whole error than this, too few nodes would fit to save time.
_LEAST_SHARE = 0.1


def sensitive_nodes(
    graph: ir.Graph, error_with: Callable[[Sequence[str]], float], tolerance: float
) -> Iterator[list[str]]:
    """Ever larger sets of nodes to keep exact that meet the tolerance, most helpful first."""
    nodes = list(walk(graph))
    if error_with([node.name or "" for node in nodes]) > tolerance:
        return  # The error has another cause than precision.
    groups = _stretches(nodes)
    ranked = sorted(((error_with(group), group) for group in groups), key=lambda pair: pair[0])
    kept: dict[str, None] = {}
    for count, (error, group) in enumerate(ranked[:-1]):
        kept.update(dict.fromkeys(group))
        if (error_with(list(kept)) if count else error) <= tolerance:
            yield list(kept)


def _stretches(nodes: Sequence[ir.Node]) -> list[list[str]]:
    """The nodes that are cheap to keep exact, then stretches with equally many costly ones."""
    heavy = sum(node.op_type in _COSTLY for node in nodes)
    stretches: list[list[str]] = [[] for _ in range(max(min(_STRETCHES, heavy), 1))]
    light, passed = [], 0
    for node in nodes:
        if node.op_type in _COSTLY:
            passed += 1
        else:
            light.append(node.name or "")
        stretches[max(passed - 1, 0) * len(stretches) // max(heavy, 1)].append(node.name or "")
    return [group for group in (light, *stretches) if group]


def nodes_with_weights(graph: ir.Graph, op_types: Collection[str]) -> list[ir.Node]:
    return [
        node
        for node in walk(graph)
        if node.op_type in op_types and not node.domain and constant(node.inputs[1]) is not None
    ]


def tolerant_nodes(
    candidates: Sequence[ir.Node],
    error_with: Callable[[Sequence[str]], float],
    errors: tuple[float, float],
    tolerance: float,
) -> Iterator[list[str]]:
    """Ever smaller sets of nodes to quantize that are expected to stay within the tolerance.

    `errors` are those with none of the candidates quantized, and with all. Groups are taken by
    least error for the size of their weights.
    """
    base, whole = (error**2 for error in errors)
    room = (_AIM * tolerance) ** 2 - base
    if not room >= _LEAST_SHARE * (whole - base):
        return
    probes = []
    for group in _groups(candidates):
        names = [node.name or "" for node in group]
        added = max(error_with(names) ** 2 - base, 0)
        if added <= room:
            size = sum(constant_bytes(weights) for n in group if (weights := n.inputs[1]))
            probes.append((added / max(size, 1), added, names))
    taken = []
    for _, added, names in sorted(probes):
        if added <= room:
            room -= added
            taken.append(names)
    for count in range(len(taken), 0, -1):
        yield [name for names in taken[:count] for name in names]


def _groups(candidates: Sequence[ir.Node]) -> list[Sequence[ir.Node]]:
    """Nodes whose weights have one shape have one role in a model, and tolerate similar error."""
    roles: dict[str, list[ir.Node]] = collections.defaultdict(list)
    for node in candidates:
        roles[str(node.inputs[1] and node.inputs[1].shape)].append(node)
    kinds = list(roles.values()) if len(roles) <= _GROUPS else [list(candidates)]
    repeated = sum(len(nodes) > 1 for nodes in kinds)
    stretches = max((_GROUPS - len(kinds) + repeated) // max(repeated, 1), 1)
    return [
        nodes[start : start + length]
        for nodes in kinds
        for length in [math.ceil(len(nodes) / stretches)]
        for start in range(0, len(nodes), length)
    ]
