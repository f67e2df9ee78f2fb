"""Choosing the products to compute in 8-bit integers, where all of them would be too coarse."""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir

from ortcore.frontend import constant, constant_bytes, walk

# Each group costs one compilation to probe.
_GROUPS = 9
# The rest of the tolerance is left for inputs other than the samples.
_AIM = 0.85
# With room for less of the whole error than this, too few products would fit to save time.
_LEAST_SHARE = 0.1


def weighted_products(graph: ir.Graph, op_types: Collection[str]) -> list[ir.Node]:
    return [
        node
        for node in walk(graph)
        if node.op_type in op_types and not node.domain and constant(node.inputs[1]) is not None
    ]


def tolerant_products(
    products: Sequence[ir.Node],
    error_with: Callable[[Sequence[str]], float],
    errors: tuple[float, float],
    tolerance: float,
) -> Iterator[list[str]]:
    """Ever smaller sets of node names that are expected to stay within the tolerance.

    `errors` are those with none of the products in integers, and with all. Independent rounding
    errors add in squares, so groups are probed alone, and taken by least error for their size.
    """
    base, whole = (error**2 for error in errors)
    room = (_AIM * tolerance) ** 2 - base
    if not room >= _LEAST_SHARE * (whole - base):
        return
    probes = []
    for group in _groups(products):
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


def _groups(products: Sequence[ir.Node]) -> list[Sequence[ir.Node]]:
    """Products with weights of one shape play one part in a model, and tolerate about as much."""
    roles: dict[str, list[ir.Node]] = collections.defaultdict(list)
    for node in products:
        roles[str(node.inputs[1] and node.inputs[1].shape)].append(node)
    kinds = list(roles.values()) if len(roles) <= _GROUPS else [list(products)]
    repeated = sum(len(nodes) > 1 for nodes in kinds)
    stretches = max((_GROUPS - len(kinds) + repeated) // max(repeated, 1), 1)
    return [
        nodes[start : start + length]
        for nodes in kinds
        for length in [math.ceil(len(nodes) / stretches)]
        for start in range(0, len(nodes), length)
    ]
