"""Moving a route's cuts to where the stages are even and few bytes cross."""

import itertools
from collections.abc import Iterator

import numpy as np

from ortcore.frontend import Array
from ortcore_cluster.planning.costs import LINK_BYTES_PER_SECOND
from ortcore_cluster.planning.line import Leg, Line
from ortcore_cluster.planning.offers import NEVER
from ortcore_cluster.planning.routes import Route

# The tables below have this many rows and columns.
_MAX_POINTS = 600
# How far above the least possible the slowest stage may be, for the sake of narrower cuts.
_SLACKS = (1.0, 1.02, 1.05, 1.1, 1.2, 1.35, 1.6, 2, 4, 1000)
# The share of its units that a full host may give up to a later provider, for a narrower cut.
_GIVE = 0.2


def balance(line: Line, route: Route) -> Route:
    route = list(route)
    for first, last in _windows(route):
        route[first:last] = _best_cuts(line, route, first, last)
    return route


def _windows(route: Route) -> Iterator[tuple[int, int]]:
    """Runs of legs in which no host repeats, so that no two share a budget."""
    first = 0
    for at in range(1, len(route) + 1):
        if at == len(route) or any(leg.host is route[at].host for leg in route[first:at]):
            yield first, at
            first = at - 1


def _best_cuts(line: Line, route: Route, first: int, last: int) -> Route:
    """For each limit on a stage's time, find the narrowest cuts; keep the cheapest outcome."""
    legs, others = route[first:last], route[:first] + route[last:]
    if len(legs) < 2:
        return legs
    points = _points(line, legs)
    ranks = line.ranks_along(route)
    tables = [
        _seconds(line, leg, points, _allowed(line, legs, at, ranks), others)
        for at, leg in enumerate(legs)
    ]
    slowest = np.where(points == legs[0].start, 0, np.inf)
    for table in tables:
        slowest = np.maximum(slowest[:, None], table).min(axis=0)
    sending = line.crossing[points] / LINK_BYTES_PER_SECOND

    def cost(cuts: list[int]) -> float:
        busiest = max(table[a, b] for table, a, b in zip(tables, cuts, cuts[1:]))
        return float(busiest + sending[cuts].sum())

    cuts = min((_narrowest(tables, sending, slowest[-1] * slack) for slack in _SLACKS), key=cost)
    return [Leg(leg.host, *points[[a, b]].tolist()) for leg, a, b in zip(legs, cuts, cuts[1:])]


def _points(line: Line, legs: Route) -> Array:
    """Where cuts may fall: where they do now, and the narrowest place in each short stretch."""
    inner = np.arange(legs[0].start, legs[-1].stop)
    stretches = np.array_split(inner, min(inner.size, _MAX_POINTS))
    narrowest = [stretch[line.crossing[stretch].argmin()] for stretch in stretches]
    return np.unique([*narrowest, legs[0].start, *(leg.stop for leg in legs)])


def _allowed(line: Line, legs: Route, at: int, ranks_now: Array) -> Array:
    """The units that the leg's host may take: those that lose no rank by it."""
    host, start, _ = legs[at]
    allowed: Array = line.ranks(host) <= ranks_now
    if at and line.is_demoted(host, start):
        given = slice(start - int(_GIVE * (start - legs[at - 1].start)), start)
        allowed[given] = line.ranks(host)[given] < NEVER
    return allowed


def _seconds(line: Line, leg: Leg, points: Array, allowed: Array, others: Route) -> Array:
    """The host's time for the stretch between any two points; infinite if it may not have it."""

    def between(values: Array) -> Array:
        total = np.concatenate([[0], np.cumsum(values)])[points]
        return total[None, :] - total[:, None]

    held = line.held(other for other in others if other.host is leg.host)
    fits = _weight_bytes(line, points, held) <= leg.host.budget - sum(held.values())
    possible = np.triu(fits & (between(~allowed) == 0), 1)
    return np.where(possible, between(line.seconds_on(leg.host)), np.inf)


def _weight_bytes(line: Line, points: Array, held: dict[str, int]) -> Array:
    """The further weights needed between any two points, counting each at its first use there."""
    change = np.zeros((points.size + 1, points.size), np.int64)
    last_used: dict[str, int] = {}
    for stretch, (start, stop) in enumerate(itertools.pairwise(points)):
        for weights in line.weights[start:stop]:
            for name in weights.keys() - held.keys():
                change[last_used.get(name, -1) + 1, stretch + 1] += weights[name]
                change[stretch + 1, stretch + 1] -= weights[name]
                last_used[name] = stretch
    return change.cumsum(axis=0).cumsum(axis=1)[:-1]


def _narrowest(tables: list[Array], sending: Array, limit: float) -> list[int]:
    """The cuts that send least, among those that keep every stage within `limit`."""
    total = np.where(np.arange(sending.size) == 0, 0, np.inf)
    choices = []
    for table in tables:
        options = np.where(table <= limit, total[:, None], np.inf)
        choices.append(options.argmin(axis=0))
        total = options.min(axis=0) + sending
    cuts = [sending.size - 1]
    for choice in reversed(choices):
        cuts.append(int(choice[cuts[-1]]))
    return cuts[::-1]
