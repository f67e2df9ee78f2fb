"""Which nodes one machine's providers claim, and the hosts that planning chooses among."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.frontend import (
    CPU,
    Array,
    Context,
    FlatGraph,
    Group,
    IndexedGraph,
    Port,
    ProviderRequest,
    Refused,
    Selection,
    StartedProvider,
    bodies,
    flatten,
    gather_claims,
    is_control_flow,
    parse_type,
    port_of,
    unflatten,
    walk,
    weights_of,
)

# A rank is TIER times a place in the user's list, plus a place in the CPU chain. Lower is better.
TIER = 1000
NEVER = 2**30

# Providers read shapes, axes and scales to decide on a claim, but not whole matrices.
_SHOWN_BYTES, _SHOWN_VECTOR_BYTES = 2**10, 2**16


class Outline(NamedTuple):
    """A prepared graph with only its small weights, which is cheap to send to every node."""

    flat: FlatGraph
    weights: Mapping[str, Array]

    @classmethod
    def of(cls, graph: ir.Graph) -> "Outline":
        small = {
            name: array
            for name, array in weights_of(graph).items()
            if array.nbytes <= (_SHOWN_VECTOR_BYTES if array.ndim < 2 else _SHOWN_BYTES)
            or array.dtype.hasobject
        }
        return cls(flatten(graph), small)

    def graph(self) -> ir.Graph:
        """The other weights are views of one block of zeros, whose pages are never written."""
        missing = {n: v for n, v in self.flat.weight_layouts().items() if n not in self.weights}
        lengths = (math.prod(shape) * dtype.itemsize for shape, dtype in missing.values())
        zeros = np.zeros(max(lengths, default=0), np.uint8)
        stand_ins = {name: np.ndarray(*layout, zeros) for name, layout in missing.items()}
        return unflatten(self.flat, {**stand_ins, **self.weights})


def _untyped(graph: ir.Graph) -> dict[str, ir.Value]:
    values = (value for node in walk(graph) for value in node.outputs)
    return {value.name: value for value in values if value.name and value.type is None}


def infer_missing_types(graph: ir.Graph, context: Context) -> list[Port]:
    """The types that this machine's plugins know, of operators that the driver's do not."""
    if not (untyped := _untyped(graph)):
        return []
    values = (value for node in walk(context.simplify(graph)) for value in node.outputs)
    return [port_of(value) for value in values if value.name in untyped and value.type is not None]


def add_types(graph: ir.Graph, found: Iterable[Port]) -> bool:
    """Type the untyped values that are in `found`, and say whether there were any."""
    untyped = _untyped(graph)
    new = [value for value in found if value.name in untyped]
    for port in new:
        untyped[port.name].type = parse_type(port.type)
        untyped[port.name].shape = None if port.shape is None else ir.Shape(port.shape, frozen=True)
    return bool(new)


@dataclass(frozen=True)
class Offer:
    """How well one machine can run each node of a model."""

    # For each node, the rank of the provider that would run it on this machine.
    ranks: tuple[int, ...]
    # Nodes that one provider claimed together, so that no cut may separate them.
    groups: tuple[Group, ...] = ()
    uses_gpu: bool = False
    providers: Mapping[int, str] = field(default_factory=dict, compare=False)
    refusals: tuple[Refused, ...] = field(default=(), compare=False)
    # The device of the provider of each rank.
    devices: Mapping[int, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, eq=False)
class Host:
    """The resources for one actor: a Ray node, or a share of one."""

    node: str
    name: str
    offer: Offer
    budget: int
    cpus: float = 1
    gpus: float = 0

    @property
    def threads(self) -> int:
        return max(int(self.cpus), 1)


def make_offer(
    graph: ir.Graph, selection: Selection, requests: Sequence[ProviderRequest], context: Context
) -> Offer:
    started = selection.started
    provider_ranks = [_rank(entry, [request.name for request in requests]) for entry in started]
    used: set[int] = set()

    def ranks_of(graph: ir.Graph) -> tuple[list[int], list[Group], list[Refused]]:
        indexed = IndexedGraph(graph)
        owners, refusals, free = gather_claims(indexed, started, context)
        used.update(owners.values())
        found = {node: provider_ranks[at] for group, at in owners.items() for node in group}
        for node in free:
            if is_control_flow(indexed.nodes[node]):
                # The core runs it, so it belongs where its bodies are served best.
                inner = [r for b in bodies(indexed.nodes[node]).values() for r in ranks_of(b)[0]]
                found[node] = NEVER if NEVER in inner else min(inner, default=0)
        return [found.get(node, NEVER) for node in range(len(indexed.nodes))], [*owners], refusals

    ranks, groups, refusals = ranks_of(graph)
    return Offer(
        tuple(ranks),
        tuple(group for group in groups if len(group) > 1),
        any(_is_on_gpu(started[at]) for at in used),
        {rank: entry.provider.name for rank, entry in zip(provider_ranks, started)},
        tuple(refusals),
        {rank: entry.provider.device for rank, entry in zip(provider_ranks, started)},
    )


def _rank(entry: StartedProvider, listed: Sequence[str]) -> int:
    if entry.listed:
        return TIER * listed.index(entry.provider.name)
    place = entry.provider.cpu_chain_rank
    within = TIER - 1 if place is None else min(max(place, 0) + 1, TIER - 2)
    return TIER * [*listed, CPU].index(CPU) + within


def _is_on_gpu(entry: StartedProvider) -> bool:
    return entry.provider.memory is not None or "GPU" in entry.provider.device.upper()
