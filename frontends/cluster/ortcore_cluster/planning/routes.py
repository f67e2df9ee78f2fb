"""Choosing the hosts that a line passes through: the best providers, in few legs, within budget."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ortcore.frontend import moves_data
from ortcore_cluster.planning.costs import hop_seconds
from ortcore_cluster.planning.line import Leg, Line
from ortcore_cluster.planning.offers import NEVER, TIER, Host

Route: TypeAlias = list[Leg]

# A leg with less than this share of the weights is no reason to return to a host that is full.
_SCRAP = 0.05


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


def find_route(line: Line, hosts: Sequence[Host], *, strict: bool) -> Route | None:
    """None if the weights do not fit. The later attempts save large budgets for large weights."""
    route = (
        _walk(line, hosts, lambda leg: leg.stop)
        or _walk(line, hosts, lambda leg: -leg.host.budget)
        or _pack(line, hosts)
    )
    return route and _absorb_small_legs(line, route, strict)


def route_seconds(line: Line, route: Route) -> float:
    """What a route is judged by: its busiest host's time for a batch, plus all of its hops."""
    busy = dict.fromkeys((leg.host for leg in route), 0.0)
    for host, start, stop in route:
        busy[host] += line.seconds_on(host)[start:stop].sum()
    return max(busy.values()) + sum(hop_seconds(line.crossing[leg.start]) for leg in route[1:])


def _walk(line: Line, hosts: Sequence[Host], prefer: Callable[[Leg], int]) -> Route | None:
    """Stay on a host until it is full, or another with room has a better provider."""
    loads = _Loads(hosts)
    route: Route = []
    # Hosts that had to pass a weight on. Their last few bytes are not worth coming back for.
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
        legs = [
            Leg(host, start, _reach(line, host, start, loads, to_beat))
            for host in able
            if line.ranks(host)[start] == best
        ]
        used = {leg.host for leg in route}
        leg = max(legs, key=lambda leg: (prefer(leg), leg.host in used, leg.host.cpus))
        loads.add(leg.host, line.held([leg]))
        route.append(leg)
        start = leg.stop
        is_stopped = start < len(line.units) and not loads.fits(leg.host, line.weights[start])
        if is_stopped and loads.room[leg.host] < leg.host.budget / 2:
            full.add(leg.host)
    return _merged(route)


def _reach(line: Line, host: Host, start: int, loads: _Loads, to_beat: np.ndarray) -> int:
    beaten = np.flatnonzero(line.ranks(host)[start + 1 :] > to_beat[start + 1 :])
    stop = start + 1 + int(beaten[0]) if beaten.size else len(line.units)
    held, room = set(loads.held[host]), loads.room[host]
    for unit in range(start, stop):
        for name, size in line.weights[unit].items():
            room -= 0 if name in held else size
            held.add(name)
        if room < 0:
            return unit
    return stop


def _pack(line: Line, hosts: Sequence[Host]) -> Route | None:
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
    return _merged([Leg(placed[unit], unit, unit + 1) for unit in range(len(line.units))])


def _merged(legs: Sequence[Leg]) -> Route:
    runs = [list(run) for _, run in itertools.groupby(legs, key=lambda leg: leg.host)]
    return [run[0]._replace(stop=run[-1].stop) for run in runs]


def _absorb_small_legs(line: Line, route: Route, strict: bool) -> Route:
    """Give a neighbour each leg that is not worth its hops, the smallest first."""
    for leg in sorted(route, key=lambda leg: line.seconds[leg.start : leg.stop].sum()):
        if leg not in route:  # It has absorbed another.
            continue
        at = route.index(leg)
        for neighbour in (*route[at - 1 : at], *route[at + 1 : at + 2]):
            moved = leg._replace(host=neighbour.host)
            changed = _merged([*route[:at], moved, *route[at + 1 :]])
            if _may_absorb(line, leg, neighbour, strict, hops_saved=len(route) - len(changed)):
                held = line.held(other for other in changed if other.host is moved.host)
                if sum(held.values()) <= moved.host.budget:
                    route = changed
                    break
    return route


def _may_absorb(line: Line, leg: Leg, neighbour: Leg, strict: bool, hops_saved: int) -> bool:
    span = slice(leg.start, leg.stop)
    now, then = line.ranks(leg.host)[span], line.ranks(neighbour.host)[span]
    if then.max() == NEVER:
        return False
    if not strict and all(moves_data(node) for nodes in line.nodes[span] for node in nodes):
        return True
    adjacent = leg.stop if neighbour.start == leg.stop else leg.start - 1
    is_scrap = line.weight_bytes[span].sum() < _SCRAP * line.weight_bytes.sum()
    if is_scrap and line.is_demoted(neighbour.host, adjacent):
        return True
    # The user's order is not for sale. The order within the CPU chain is only about speed.
    if (then // TIER > now // TIER).any():
        return False
    lost = (line.seconds_on(neighbour.host) - line.seconds_on(leg.host))[span].sum()
    return bool(lost < hops_saved * hop_seconds(line.crossing[leg.start or leg.stop]))
