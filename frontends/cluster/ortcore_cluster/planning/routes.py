"""Cutting a linear graph into few segments, on the hosts with the best providers and room."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ortcore.frontend import moves_data
from ortcore_cluster.planning.costs import hop_seconds
from ortcore_cluster.planning.linear import LinearGraph, Segment
from ortcore_cluster.planning.offers import NEVER, TIER, Host

Route: TypeAlias = list[Segment]

# A segment with less than this share of the weights is no reason to return to a host that is full.
_SMALL_SHARE = 0.05


class _Loads:
    """The weights that each host has been given so far."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.held: dict[Host, set[str]] = {host: set() for host in hosts}
        self.room = {host: host.budget for host in hosts}

    def extra(self, host: Host, weights: Mapping[str, int]) -> int:
        return sum(size for name, size in weights.items() if name not in self.held[host])

    def fits(self, host: Host, weights: Mapping[str, int]) -> bool:
        return self.extra(host, weights) <= self.room[host]

    def add(self, host: Host, weights: Mapping[str, int]) -> None:
        self.room[host] -= self.extra(host, weights)
        self.held[host].update(weights)


def find_route(line: LinearGraph, hosts: Sequence[Host], *, strict: bool) -> Route | None:
    """None if the weights do not fit. Later strategies keep large budgets for large weights."""
    route = (
        _walk(line, hosts, lambda segment: segment.stop)
        or _walk(line, hosts, lambda segment: -segment.host.budget)
        or _pack(line, hosts)
    )
    return route and _absorb_small_segments(line, route, strict)


def route_seconds(line: LinearGraph, route: Route) -> float:
    """A route's cost: its busiest host's time for a batch, plus all of its hops."""
    busy = dict.fromkeys((segment.host for segment in route), 0.0)
    for host, start, stop in route:
        busy[host] += line.seconds_on(host)[start:stop].sum()
    hops = sum(hop_seconds(line.crossing[segment.start]) for segment in route[1:])
    return max(busy.values()) + hops


def _walk(
    line: LinearGraph, hosts: Sequence[Host], prefer: Callable[[Segment], int]
) -> Route | None:
    """Stay on a host until it is full, or another with room has a better provider."""
    loads = _Loads(hosts)
    route: Route = []
    # Hosts that ran out of budget. What little room they have left is not worth another hop.
    full: set[Host] = set()
    start = 0
    while start < len(line.units):
        able = [host for host in hosts if loads.fits(host, line.weights[start])]
        able = [host for host in able if line.ranks(host)[start] < NEVER]
        able = [host for host in able if host not in full] or able
        if not able:
            return None
        best = min(line.ranks(host)[start] for host in able)
        to_beat = np.full(len(line.units), NEVER - 1)
        for rival in set(hosts) - full:
            has_room = line.weight_bytes <= loads.room[rival]
            np.minimum(to_beat, line.ranks(rival), out=to_beat, where=has_room)
        segments = [
            Segment(host, start, _reach(line, host, start, loads, to_beat))
            for host in able
            if line.ranks(host)[start] == best
        ]
        used = {segment.host for segment in route}
        segment = max(segments, key=lambda s: (prefer(s), s.host in used, s.host.cpus))
        loads.add(segment.host, line.held([segment]))
        route.append(segment)
        start = segment.stop
        is_stopped = start < len(line.units) and not loads.fits(segment.host, line.weights[start])
        if is_stopped and loads.room[segment.host] < segment.host.budget / 2:
            full.add(segment.host)
    return _merged(route)


def _reach(line: LinearGraph, host: Host, start: int, loads: _Loads, to_beat: np.ndarray) -> int:
    """Where a segment from `start` must stop: at a rival's better provider, or the budget."""
    beaten = np.flatnonzero(line.ranks(host)[start + 1 :] > to_beat[start + 1 :])
    stop = start + 1 + int(beaten[0]) if beaten.size else len(line.units)
    held, room = set(loads.held[host]), loads.room[host]
    for unit in range(start, stop):
        room -= sum(size for name, size in line.weights[unit].items() if name not in held)
        held.update(line.weights[unit])
        if room < 0:
            return unit
    return stop


def _pack(line: LinearGraph, hosts: Sequence[Host]) -> Route | None:
    """Place first the units that few hosts can run, then the largest, whatever hops it takes."""
    loads = _Loads(hosts)
    choices = np.sum([line.ranks(host) < NEVER for host in hosts], axis=0)
    placed: dict[int, Host] = {}
    for unit in np.lexsort((-line.weight_bytes, choices)).tolist():
        weights, before = line.weights[unit], placed.get(unit - 1)
        able = [h for h in hosts if line.ranks(h)[unit] < NEVER and loads.fits(h, weights)]
        if not able:
            return None
        placed[unit] = min(
            able, key=lambda h: (line.ranks(h)[unit], bool(weights) and loads.room[h], h != before)
        )
        loads.add(placed[unit], weights)
    return _merged([Segment(placed[unit], unit, unit + 1) for unit in range(len(line.units))])


def _merged(segments: Sequence[Segment]) -> Route:
    runs = [list(run) for _, run in itertools.groupby(segments, key=lambda segment: segment.host)]
    return [run[0]._replace(stop=run[-1].stop) for run in runs]


def _absorb_small_segments(line: LinearGraph, route: Route, strict: bool) -> Route:
    """Give a neighbour each segment that is not worth its hops, the smallest first."""
    for segment in sorted(route, key=lambda segment: line.seconds[segment.span].sum()):
        if segment not in route:  # It has absorbed another.
            continue
        at = route.index(segment)
        for neighbour in (*route[at - 1 : at], *route[at + 1 : at + 2]):
            moved = segment._replace(host=neighbour.host)
            changed = _merged([*route[:at], moved, *route[at + 1 :]])
            if _may_absorb(line, segment, neighbour, strict, hops_saved=len(route) - len(changed)):
                held = line.held(other for other in changed if other.host is moved.host)
                if sum(held.values()) <= moved.host.budget:
                    route = changed
                    break
    return route


def _may_absorb(
    line: LinearGraph, segment: Segment, neighbour: Segment, strict: bool, hops_saved: int
) -> bool:
    span = segment.span
    now, then = line.ranks(segment.host)[span], line.ranks(neighbour.host)[span]
    if then.max() == NEVER:
        return False
    if not strict and all(moves_data(node) for nodes in line.nodes[span] for node in nodes):
        return True
    adjacent = segment.stop if neighbour.start == segment.stop else segment.start - 1
    is_small = line.weight_bytes[span].sum() < _SMALL_SHARE * line.weight_bytes.sum()
    if is_small and line.is_demoted(neighbour.host, adjacent):
        return True
    # The user's order of providers always holds. The CPU chain's order may yield to save hops.
    if (then // TIER > now // TIER).any():
        return False
    lost = (line.seconds_on(neighbour.host) - line.seconds_on(segment.host))[span].sum()
    return bool(lost < hops_saved * hop_seconds(line.crossing[segment.start or segment.stop]))
