"""Choosing the nodes to keep in float32, where low precision throughout is too coarse."""

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from ortcore.frontend import walk

# Each group costs one compilation to probe.
_STRETCHES = 8
_COSTLY = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "MatMulNBits", "Conv", "ConvTranspose"),
    *("Attention", "MultiHeadAttention", "LSTM", "GRU", "RNN"),
}


def sensitive_nodes(
    graph: ir.Graph, error_with: Callable[[Sequence[str]], float], tolerance: float
) -> Iterator[list[str]]:
    """Ever larger sets of node names for which `error_with` is within the tolerance.

    Independent rounding errors add in squares, so each group is probed alone, and groups are
    then added in order of the error that they remove.
    """
    nodes = list(walk(graph))
    if error_with([node.name or "" for node in nodes]) > tolerance:
        return  # The error has another cause than precision.
    groups = _groups(nodes)
    ranked = sorted(((error_with(group), group) for group in groups), key=lambda pair: pair[0])
    kept: dict[str, None] = {}
    for count, (error, group) in enumerate(ranked[:-1]):
        kept.update(dict.fromkeys(group))
        if (error_with(list(kept)) if count else error) <= tolerance:
            yield list(kept)


def _groups(nodes: Sequence[ir.Node]) -> list[list[str]]:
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
