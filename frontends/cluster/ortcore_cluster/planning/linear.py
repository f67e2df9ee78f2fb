"""A graph in one topological order, so that a stage is a range and a cut is an index."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.frontend import Array, Group, IndexedGraph, constant_bytes, partition, reads, tangled
from ortcore_cluster.planning.caches import find_caches
from ortcore_cluster.planning.costs import CONTEXT_GROWTH, SLOWDOWN, Costs
from ortcore_cluster.planning.offers import Host, Offer


class Segment(NamedTuple):
    """The units from `start` up to `stop`, on one host."""

    host: Host
    start: int
    stop: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


class LinearGraph:
    """Units are nodes, or groups of them that a provider claimed together."""

    def __init__(
        self, indexed: IndexedGraph, units: Sequence[Group], costs: Costs, offers: Sequence[Offer]
    ) -> None:
        self.units = units
        self.nodes = [[indexed.nodes[node] for node in unit] for unit in units]
        self.seconds = np.array([sum(costs.seconds[node] for node in unit) for unit in units])
        self.weights = [weights_read(nodes) for nodes in self.nodes]
        self.weight_bytes = np.array([sum(weights.values()) for weights in self.weights])
        self._ranks = {offer: _unit_ranks(offer, units) for offer in offers}
        self.providers = {rank: name for o in offers for rank, name in o.providers.items()}
        self._by_host: dict[Host, Array] = {}
        self.best_ranks: Array = np.min(list(self._ranks.values()), axis=0)
        # The bytes that a cut before each unit would send.
        self.crossing = _crossing(indexed, units, costs)

    def ranks(self, host: Host) -> Array:
        if host not in self._by_host:  # An offer is slow to hash.
            self._by_host[host] = self._ranks[host.offer]
        return self._by_host[host]

    def ranks_along(self, segments: Sequence[Segment]) -> Array:
        return np.concatenate([self.ranks(s.host)[s.span] for s in segments])

    def is_demoted(self, host: Host, unit: int) -> bool:
        return bool(self.ranks(host)[unit] > self.best_ranks[unit])

    def seconds_on(self, host: Host) -> Array:
        return self.seconds * np.where(self.ranks(host) > self.best_ranks, SLOWDOWN, 1) / host.cpus

    def held(self, segments: Iterable[Segment]) -> dict[str, int]:
        """The weights that these segments read, each once."""
        units = (unit for segment in segments for unit in self.weights[segment.span])
        return {name: size for weights in units for name, size in weights.items()}


def weights_read(nodes: Iterable[ir.Node]) -> dict[str, int]:
    """The size of each constant that the nodes read."""
    values = (value for node in nodes for value in reads(node))
    return {str(v.name): constant_bytes(v) for v in values if v.const_value is not None}


def linearizations(
    indexed: IndexedGraph, costs: Costs, offers: Sequence[Offer]
) -> Iterator[LinearGraph]:
    """The orders to try. Each keeps together the nodes that the same machines run best."""
    units = _units(indexed, offers)
    sources = indexed.sources(units)
    depth_first = _depth_first(sources, range(len(units) - 1, -1, -1))
    waves = partition(_owners(units, sources, depth_first, offers), sources)
    endings = find_caches(indexed).endings
    orders = []
    for order in (depth_first, _depth_first(sources, range(len(units)))):
        place = {unit: (position, 0) for position, unit in enumerate(order)}
        for position, unit in enumerate(order):
            if units[unit][0] in endings:  # It follows its cache at once, to share its stage.
                place[unit] = max(place[source] for source in sources[unit])[0], position
        orders.append(tuple(u for wave in waves for u in sorted(wave, key=place.__getitem__)))
    for found in dict.fromkeys(orders):
        yield LinearGraph(indexed, [units[unit] for unit in found], costs, offers)


def _unit_ranks(offer: Offer, units: Sequence[Group]) -> Array:
    return np.array([max(offer.ranks[node] for node in unit) for unit in units])


def _units(indexed: IndexedGraph, offers: Sequence[Offer]) -> list[Group]:
    """Where machines group nodes differently, the better provider's groups stand."""
    claimed = sorted({(offer.ranks[group[0]], group) for offer in offers for group in offer.groups})
    unit_of: dict[int, Group] = {}
    for _, group in claimed:
        if unit_of.keys().isdisjoint(group):
            unit_of.update(dict.fromkeys(group, group))
    units = sorted({unit_of.get(node, (node,)) for node in range(len(indexed.nodes))})
    cyclic = tangled(indexed.sources(units))
    parted = [(node,) for unit in cyclic for node in units[unit]]
    return sorted([*(group for unit, group in enumerate(units) if unit not in cyclic), *parted])


def _depth_first(sources: Sequence[Sequence[int]], roots: Iterable[int]) -> list[int]:
    """Post-order from each root. Starting at the last unit keeps every branch together."""
    order: list[int] = []
    seen: set[int] = set()
    stack: list[tuple[int, Iterator[int]]] = [(-1, iter(roots))]
    while stack:
        unit, remaining = stack[-1]
        source = next((source for source in remaining if source not in seen), None)
        if source is None:
            order.append(unit)
            stack.pop()
        else:
            seen.add(source)
            stack.append((source, iter(sorted(sources[source]))))
    return order[:-1]


def _owners(
    units: Sequence[Group],
    sources: Sequence[Sequence[int]],
    order: Sequence[int],
    offers: Sequence[Offer],
) -> list[int]:
    """A number for each set of best machines. A unit that suits many joins one that it reads."""
    ranks = np.array([_unit_ranks(offer, units) for offer in offers])
    best = [frozenset(np.flatnonzero(column == column.min()).tolist()) for column in ranks.T]
    for unit in order:
        narrower = (best[s] for s in sorted(sources[unit], reverse=True) if best[s] < best[unit])
        best[unit] = next(narrower, best[unit])
    numbers = {machines: number for number, machines in enumerate(dict.fromkeys(best))}
    return [numbers[machines] for machines in best]


def _crossing(indexed: IndexedGraph, units: Sequence[Group], costs: Costs) -> Array:
    place = {node: position for position, unit in enumerate(units) for node in unit}
    last_read = {v: at for at, unit in enumerate(units) for n in unit for v in indexed.reads[n]}
    change = np.zeros(len(units) + 1)
    growing = find_caches(indexed).growing
    for value, end in last_read.items():
        if value in indexed.producer:
            size = costs.value_bytes[str(value.name)] * (CONTEXT_GROWTH if value in growing else 1)
            change[place[indexed.producer[value]] + 1] += size
            change[end + 1] -= size
    return np.cumsum(change)
