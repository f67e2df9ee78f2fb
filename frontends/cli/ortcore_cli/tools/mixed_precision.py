"""Choosing which nodes get a lower precision, where giving it to all would be too inexact.

Independent rounding errors add in squares, so groups of nodes are probed one at a time.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortcore.frontend import Array, constant, walk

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


def nodes_with_weights(graph: ir.Graph, op_types: Collection[str]) -> dict[str, Array]:
    """Their weights, by the nodes' names."""
    nodes = (node for node in walk(graph) if node.op_type in op_types and not node.domain)
    return {n.name or "": w for n in nodes if (w := constant(n.inputs[1])) is not None}


def can_save_time(base: float, whole: float, tolerance: float) -> bool:
    """Whether enough nodes may fit, given the errors with none of them quantized and with all."""
    return _room(base, tolerance) >= _LEAST_SHARE * (whole**2 - base**2)


def _room(base: float, tolerance: float) -> float:
    return (_AIM * tolerance) ** 2 - base**2


def tolerant_nodes(
    weights: Mapping[str, Array],
    error_with: Callable[[Sequence[str]], float],
    base: float,
    tolerance: float,
    splits: int = 0,
) -> Iterator[list[str]]:
    """Ever smaller sets of the `weights`' names that are expected to stay within the tolerance.

    `base` is the error with none of them quantized. Groups are taken by least error for their
    size. Up to `splits` times, the largest group that was left out is probed again in halves.
    """

    def probed(names: list[str]) -> _Probe:
        size = sum(weights[name].nbytes for name in names)
        added = max(error_with(names) ** 2 - base**2, 0)
        return _Probe(added / max(size, 1), added, size, names)

    probes, room = list(map(probed, _groups(weights))), _room(base, tolerance)
    for _ in range(splits):
        taken = _fitting(probes, room)
        if not (left_out := [p for p in probes if p not in taken and len(p.names) > 1]):
            break
        probes.remove(largest := max(left_out, key=lambda probe: probe.size))
        half = len(largest.names) // 2
        probes += probed(largest.names[:half]), probed(largest.names[half:])
    taken = _fitting(probes, room)
    for count in range(len(taken), 0, -1):
        yield [name for probe in taken[:count] for name in probe.names]


class _Probe(NamedTuple):
    per_byte: float
    # To the squared error.
    added: float
    size: int
    names: list[str]


def _fitting(probes: Sequence[_Probe], room: float) -> list[_Probe]:
    taken = []
    for probe in sorted(probes):
        if probe.added <= room:
            room -= probe.added
            taken.append(probe)
    return taken


def _groups(weights: Mapping[str, Array]) -> list[list[str]]:
    """Nodes whose weights have one shape have one role in a model, and tolerate similar error."""
    roles: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
    for name, array in weights.items():
        roles[array.shape].append(name)
    kinds = list(roles.values()) if len(roles) <= _GROUPS else [list(weights)]
    repeated = sum(len(nodes) > 1 for nodes in kinds)
    stretches = max((_GROUPS - len(kinds) + repeated) // max(repeated, 1), 1)
    return [
        nodes[start : start + length]
        for nodes in kinds
        for length in [math.ceil(len(nodes) / stretches)]
        for start in range(0, len(nodes), length)
    ]
