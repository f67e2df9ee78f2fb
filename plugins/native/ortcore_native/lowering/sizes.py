"""Integers that are known only at run time, such as the sizes of a call's inputs.

A size is a polynomial over atoms, kept in a normal form. So `==` says whether two sizes are
provably equal, and `equal(a, b)` is a size that is 1 or 0 at run time. Constants stay `int`.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from ortcore_native.runtime.layout import Op

Dim: TypeAlias = "int | Size"
Monomial: TypeAlias = "tuple[Atom, ...]"

# A longer sum is multiplied as one atom, so that products of sums stay small.
_MAX_TERMS = 8

_serials = itertools.count()


class Atom:
    """A variable, or an operation that polynomials cannot express."""

    def __init__(self, op: Op | None, operands: tuple[Dim, ...], is_natural: bool, time: int):
        self.op, self.operands, self.is_natural = op, operands, is_natural
        # The step of the program after which it can be computed.
        self.time = time
        self.serial = next(_serials)
        # For the result of broadcasting: the sizes that were broadcast.
        self.members: frozenset[Size] = frozenset()

    def __lt__(self, other: "Atom") -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        return f"{self.op.name.lower()}{self.operands}" if self.op else f"n{self.serial}"


class Size:
    __slots__ = ("_hash", "terms", "time")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self.time: int = max(atom.time for monomial in terms for atom in monomial)
        self._hash = hash(frozenset(terms.items()))

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than one."""
        (monomial, factor), *more = self.terms.items()
        return monomial[0] if not more and factor == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a size is not known yet: compare it with `==`, or use `select`")

    def __repr__(self) -> str:
        return " + ".join("*".join(map(str, [n, *atoms])) for atoms, n in self.terms.items())

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _of(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Size):
            return self if other == 1 else _of({m: n * int(other) for m, n in self.terms.items()})
        if len(self.terms) * len(other.terms) > _MAX_TERMS:
            return sealed(self) * sealed(other)
        terms: dict[Monomial, int] = {}
        for (a, m), (b, n) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(a + b))
            terms[monomial] = terms.get(monomial, 0) + m * n
        return _of(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divided(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divided(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


def _terms(x: Dim) -> Mapping[Monomial, int]:
    return x.terms if isinstance(x, Size) else {(): int(x)}


def _of(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Size(kept) if any(kept) else kept.get((), 0)


def time_of(sizes: Iterable[Dim]) -> int:
    return max((size.time for size in sizes if isinstance(size, Size)), default=0)


def variable(time: int, *, is_natural: bool = True) -> Size:
    """A number that the step at `time` puts in a register. If `is_natural`, it is not negative."""
    return Size({(Atom(None, (), is_natural, time),): 1})


_atoms: "weakref.WeakValueDictionary[Hashable, Atom]" = weakref.WeakValueDictionary()


def operation(op: Op, *operands: Dim, is_natural: bool) -> Size:
    fresh = Atom(op, operands, is_natural, time_of(operands))
    return Size({(_atoms.setdefault((op, operands, is_natural), fresh),): 1})


def sealed(x: Dim, *, is_natural: bool = False) -> Dim:
    """The same number as one atom, which the caller may know not to be negative."""
    if not isinstance(x, Size) or (x.atom and x.atom.is_natural >= is_natural):
        return x
    return operation(Op.MOVE, x, is_natural=is_natural or at_most(0, x))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is provable."""
    terms = _terms(b - a).items()
    if all(n >= 0 and all(atom.is_natural for atom in monomial) for monomial, n in terms):
        return True
    atom = a.atom if isinstance(a, Size) else None
    return bool(atom and atom.op is Op.MINIMUM and any(at_most(x, b) for x in atom.operands))


def less(a: Dim, b: Dim) -> Dim:
    if at_most(a + 1, b) or at_most(b, a):
        return int(at_most(a + 1, b))
    return operation(Op.LESS, a, b, is_natural=True)


def equal(a: Dim, b: Dim) -> Dim:
    if a == b or at_most(a + 1, b) or at_most(b + 1, a):
        return int(a == b)
    return operation(Op.EQUAL, a, b, is_natural=True)


def either(a: Dim, b: Dim) -> Dim:
    """Of two conditions, each 1 or 0. `a * b` is both, and `1 - a` the opposite."""
    return 1 if 1 in (a, b) else b if a == 0 else a if b == 0 else less(0, a + b)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return operation(Op.MINIMUM, a, b, is_natural=at_most(0, a) and at_most(0, b))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return operation(Op.MAXIMUM, a, b, is_natural=at_most(0, a) or at_most(0, b))


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if not isinstance(condition, Size) or if_true == if_false:
        return if_false if condition == 0 else if_true
    chosen = sealed(condition) * sealed(if_true) + sealed(1 - condition) * sealed(if_false)
    return sealed(chosen, is_natural=at_most(0, if_true) and at_most(0, if_false))


def broadcast(a: Size, b: Size) -> Dim:
    """The size of an axis along which these two are broadcast, if they can be."""
    first, second = (x.atom.members if x.atom and x.atom.members else {x} for x in (a, b))
    if first >= second or second >= first:
        return a if first >= second else b
    result = operation(Op.MOVE, select(equal(a, 1), b, a), is_natural=True)
    assert result.atom
    result.atom.members = frozenset({*first, *second})
    return result


def oldest(a: Dim, b: Dim) -> Dim:
    """Of two equal sizes, the one that others are likelier to be written in."""
    return min(a, b, key=lambda x: max((atom.serial for m in _terms(x) for atom in m), default=-1))


def quotient(a: Dim, b: Dim) -> "Dim | None":
    """The size that gives `a` when multiplied by `b`, if the polynomials show one."""
    if b == 0:
        return None
    result: Dim = 0
    divisor, scale = max(_terms(b).items(), key=_order)
    while a != 0:
        monomial, factor = max(_terms(a).items(), key=_order)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % scale or len(_terms(result)) > _MAX_TERMS:
            return None
        term = _of({tuple(rest): factor // scale})
        result += term
        a -= sum(term * _of({m: n}) for m, n in _terms(b).items())
    return result


def _order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in reversed(term[0])]


def _divided(a: Dim, b: Dim) -> Dim:
    """Rounding down. Dividing by zero gives zero."""
    if not isinstance(b, Size) and (exact := quotient(a, b)) is not None:
        return exact
    return operation(Op.DIVIDE, a, b, is_natural=at_most(0, a) and at_most(0, b))


def ceil_div(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    if isinstance(b, int) and (exact := quotient(a, b)) is not None:
        return exact
    result = (a + b - 1) // b
    return sealed(result, is_natural=at_most(0, a))
