"""What is known of a value when several requests are joined along their inputs' first axes."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


class NotProven(Exception):
    """Rows may affect each other. The message says where."""


@dataclass(frozen=True)
class Size:
    """A whole number times powers of symbols. No symbol stands for a negative number."""

    factor: int
    powers: frozenset[tuple[Hashable, int]] = frozenset()

    @classmethod
    def symbol(cls, name: Hashable = None) -> "Size":
        """With no name, a size of its own that does not depend on the number of rows."""
        return cls(1, frozenset({(object() if name is None else name, 1)}))

    @property
    def number(self) -> int | None:
        return None if self.powers else self.factor

    @property
    def degree(self) -> int:
        """The power to which the number of rows enters it."""
        return dict(self.powers).get(_ROWS, 0)

    def __mul__(self, other: "Size") -> "Size":
        powers = Counter(dict(self.powers)) + Counter(dict(other.powers))
        return Size(self.factor * other.factor, frozenset(powers.items()))

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if it is whole whatever the symbols are."""
        own, others = Counter(dict(self.powers)), Counter(dict(other.powers))
        if other.factor <= 0 or self.factor % other.factor or not others <= own:
            return None
        return Size(self.factor // other.factor, frozenset((own - others).items()))


_ROWS = object()
ONE, ROWS = Size(1), Size.symbol(_ROWS)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


@dataclass(frozen=True)
class Numbering:
    """Integers made from `Range(rows)`, with which exporters index an attention mask.

    Each is `stride` times its row's place in the batch, plus an offset from 0 up to `below`.
    """

    # None if nothing is known of the values, so that only the shape may be used.
    stride: Size | None
    below: Size = ONE
    # Along the last axis, the row's place is followed by other indices.
    is_tuple: bool = False


@dataclass(frozen=True)
class Fact:
    """With an `axis`, the value is the requests' own values, concatenated along that axis. With
    none, it is the same in the batch as for each request alone. `entries` that depend on the
    number of rows, and a `numbering`, are the exceptions: few operators may read those."""

    # None if the rank is unknown, which a value with an `axis` never has.
    shape: tuple[Size, ...] | None
    axis: int | None = None
    # A short integer tensor's elements. None is one that does not depend on the number of rows.
    entries: tuple[Size | None, ...] | None = None
    # All elements are from 0 up to this.
    below: Size | None = None
    numbering: Numbering | None = None

    @property
    def sizes(self) -> tuple[Size, ...]:
        if self.shape is None:
            raise NotProven("has an operand of unknown rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def counts_rows(self) -> bool:
        return any(entry and entry.degree for entry in self.entries or ())

    @property
    def only_entry(self) -> Size | None:
        return self.entries[0] if self.entries and len(self.entries) == 1 else None
