"""Symbolic sizes, with enough algebra to prove that two are equal."""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

# Equations wait for a later one to solve them. An exporter's next few nodes do, or none does.
_MAX_PENDING = 32


@dataclass(frozen=True)
class Size:
    """A positive `factor` times one or more unknowns, which are numbered in order of creation."""

    factor: int
    unknowns: tuple[int, ...]


Dim: TypeAlias = int | Size


def product(dims: Iterable[Dim]) -> Dim:
    parts = list(map(_parts, dims))
    factor = 1
    for part, _ in parts:
        factor *= part
    return _dim(factor, sum((unknowns for _, unknowns in parts), Counter[int]()))


def quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if it is provably whole."""
    (top, above), (bottom, below) = _parts(a), _parts(b)
    if not bottom or top % bottom or below - above:
        return None
    return _dim(top // bottom, above - below)


def _parts(dim: Dim) -> tuple[int, Counter[int]]:
    return (dim, Counter()) if isinstance(dim, int) else (dim.factor, Counter(dim.unknowns))


def _dim(factor: int, unknowns: Counter[int]) -> Dim:
    return Size(factor, tuple(sorted(unknowns.elements()))) if factor and unknowns else factor


class Unknowns:
    """The unknown sizes of one graph, and what has been learnt of them."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._by_formula: dict[Hashable, Size] = {}
        self._broadcast_from: dict[Dim, frozenset[Dim]] = {}
        self._solved: dict[int, Dim] = {}
        self._pending: deque[tuple[Dim, Dim]] = deque(maxlen=_MAX_PENDING)

    def fresh(self) -> Size:
        return Size(1, (next(self._numbers),))

    def of(self, *formula: Hashable) -> Dim:
        """The same unknown for each use of the same formula."""
        if formula not in self._by_formula:
            self._by_formula[formula] = self.fresh()
        return self.resolved(self._by_formula[formula])

    def resolved(self, dim: Dim) -> Dim:
        if isinstance(dim, int) or self._solved.keys().isdisjoint(dim.unknowns):
            return dim
        found = (self._solved.get(number, Size(1, (number,))) for number in dim.unknowns)
        return product([dim.factor, *map(self.resolved, found)])

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        for dim in (a, b):
            if isinstance(dim, int):
                return dim
        for dim in (a, b):
            if _parts(dim)[0] > 1:  # It cannot be 1, so it is the result.
                return dim
        first, second = (self._broadcast_from.get(dim, frozenset([dim])) for dim in (a, b))
        if first >= second or second >= first:
            return a if first >= second else b
        result = self.of(first | second)
        self._broadcast_from.setdefault(result, first | second)
        return result

    def equate(self, a: Dim, b: Dim) -> None:
        """Note that the graph cannot run unless these are equal."""
        if not self._solve(a, b):
            return
        while any(self._solve(*self._pending.popleft()) for _ in range(len(self._pending))):
            pass

    def _solve(self, a: Dim, b: Dim) -> bool:
        """Write the equation's newest unknown in terms of the others, or else keep it."""
        (left, ours), (right, theirs) = _parts(self.resolved(a)), _parts(self.resolved(b))
        ours, theirs = ours - theirs, theirs - ours
        if not left or not right or not ours + theirs:
            return False
        newest = max(ours + theirs)
        if newest in theirs:
            left, ours, right, theirs = right, theirs, left, ours
        if ours.total() > 1 or right % left:
            self._pending.append((a, b))
            return False
        self._solved[newest] = _dim(right // left, theirs)
        return True
