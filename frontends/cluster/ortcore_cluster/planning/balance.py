"""Moving a route's cuts to where the stages are even and few bytes cross."""

import itertools
from collections.abc import Iterator

import numpy as np

from ortcore.frontend import Array
from ortcore_cluster.planning.costs import LINK_BYTES_PER_SECOND
from ortcore_cluster.planning.linear import LinearGraph, Segment
from ortcore_cluster.planning.offers import NEVER
from ortcore_cluster.planning.routes import Route

# The most candidate cuts. The search is quadratic in them.
_MAX_POINTS = 600
# How far above the least possible the slowest stage may be, for the sake of narrower cuts.
_SLACKS = (1.0, 1.02, 1.05, 1.1, 1.2, 1.35, 1.6, 2, 4, 1000)
# The share of its units that a full host may give up to a later provider, for a narrower cut.
_MOST_GIVEN_UP = 0.2


def balance(line: LinearGraph, route: Route) -> Route:
    route = list(route)
    for first, last in _windows(route):
        route[first:last] = _best_cuts(line, route, first, last)
    return route


def _windows(route: Route) -> Iterator[tuple[int, int]]:
    """Runs of segments in which no host repeats, so that no two share a budget."""
    first = 0
    for at in range(1, len(route) + 1):
        if at == len(route) or any(segment.host is route[at].host for segment in route[first:at]):
            yield first, at
            first = at - 1


def _best_cuts(line: LinearGraph, route: Route, first: int, last: int) -> Route:
    """For each limit on a stage's time, find the narrowest cuts; keep the cheapest outcome."""
    segments, others = route[first:last], route[:first] + route[last:]
    if len(segments) < 2:
        return segments
    points = _points(line, segments)
    ranks = line.ranks_along(route)
    tables = [
        _seconds(line, segment, points, _allowed(line, segments, at, ranks), others)
        for at, segment in enumerate(segments)
    ]
    slowest = np.where(points == segments[0].start, 0, np.inf)
    for table in tables:
        slowest = np.maximum(slowest[:, None], table).min(axis=0)
    sending = line.crossing[points] / LINK_BYTES_PER_SECOND

    def cost(cuts: list[int]) -> float:
        busiest = max(table[a, b] for table, a, b in zip(tables, cuts, cuts[1:]))
        return float(busiest + sending[cuts].sum())

    cuts = min((_narrowest(tables, sending, slowest[-1] * slack) for slack in _SLACKS), key=cost)
    return [Segment(s.host, *points[[a, b]].tolist()) for s, a, b in zip(segments, cuts, cuts[1:])]


def _points(line: LinearGraph, segments: Route) -> Array:
    """Where cuts may fall: where they do now, and the narrowest place in each short stretch."""
    inner = np.arange(segments[0].start, segments[-1].stop)
    stretches = np.array_split(inner, min(inner.size, _MAX_POINTS))
    narrowest = [stretch[line.crossing[stretch].argmin()] for stretch in stretches]
    return np.unique([*narrowest, segments[0].start, *(segment.stop for segment in segments)])


def _allowed(line: LinearGraph, segments: Route, at: int, ranks_now: Array) -> Array:
    """The units that the segment's host may take: those that lose no rank by it."""
    host, start, _ = segments[at]
    allowed: Array = line.ranks(host) <= ranks_now
    if at and line.is_demoted(host, start):
        given = slice(start - int(_MOST_GIVEN_UP * (start - segments[at - 1].start)), start)
        allowed[given] = line.ranks(host)[given] < NEVER
    return allowed


def _seconds(
    line: LinearGraph, segment: Segment, points: Array, allowed: Array, others: Route
) -> Array:
    """The host's time for the stretch between any two points; infinite if it may not have it."""

    def between(values: Array) -> Array:
        total = np.concatenate([[0], np.cumsum(values)])[points]
        return total[None, :] - total[:, None]

    held = line.held(other for other in others if other.host is segment.host)
    fits = _weight_bytes(line, points, held) <= segment.host.budget - sum(held.values())
    possible = np.triu(fits & (between(~allowed) == 0), 1)
    return np.where(possible, between(line.seconds_on(segment.host)), np.inf)


def _weight_bytes(line: LinearGraph, points: Array, held: dict[str, int]) -> Array:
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
