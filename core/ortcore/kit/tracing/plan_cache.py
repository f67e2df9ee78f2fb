"""A segment's plans: those for one set of sizes, and those for many lengths."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from ortcore.kit.sizes import Lengths
from ortcore.kit.views import Ints

Plan = TypeVar("Plan")

_MAX_PLANS, _MAX_GENERAL_PLANS = 128, 32
# Tracing for many lengths costs time for each, so a plan serves at most so many.
_LENGTHS = 1024
# After so many traces in a row have each served one length alone, no more are tried.
_MAX_FAILURES = 4


class Signature(NamedTuple):
    """What selects a plan. Only `numbers` may depend on the length."""

    form: Hashable
    numbers: Ints


class Growth(NamedTuple):
    """The numbers at `positions` move in step. The first of them is the length."""

    positions: Ints
    lengths: Lengths
    signature: Signature

    def numbers(self, length: Any) -> list[Any]:
        numbers = list(self.signature.numbers)
        change = length - numbers[self.positions[0]]
        for position in self.positions:
            numbers[position] += change
        return numbers

    def select(self, signature: Signature) -> bool:
        """Whether its plan serves that call, whose length then is the present one."""
        if len(signature.numbers) != len(self.signature.numbers):
            return False
        length = signature.numbers[self.positions[0]]
        return (
            self.lengths.select(length)
            and signature.form == self.signature.form
            and list(signature.numbers) == self.numbers(length)
        )


class PlanCache(Generic[Plan]):
    """Keeps the last plans, and watches the calls for sizes that grow."""

    def __init__(self) -> None:
        self._exact: OrderedDict[Signature, Plan] = OrderedDict()
        self._general: list[tuple[Growth, Plan]] = []
        self._previous: Ints = ()
        self._moved: Ints = ()
        self._seen: OrderedDict[Ints, None] = OrderedDict()
        self._failures: Counter[Ints] = Counter()

    def find(self, signature: Signature) -> Plan | None:
        """Older plans come first, so that a call keeps the plan that has answered it."""
        previous, self._previous = self._previous, signature.numbers
        if signature in self._exact:
            self._exact.move_to_end(signature)
            return self._exact[signature]
        for growth, plan in self._general:
            if growth.select(signature):
                return plan
        self._moved = _moved_in_step(previous, signature.numbers)
        return None

    def growth(self, signature: Signature) -> Growth | None:
        """After `find` has failed: how the sizes change, if they have changed so before."""
        positions, numbers = self._moved, signature.numbers
        if not positions or self._failures[positions] >= _MAX_FAILURES:
            return None
        if positions not in self._seen:
            self._seen[positions] = None
            if len(self._seen) > _MAX_PLANS:
                self._failures.pop(self._seen.popitem(last=False)[0], None)
            return None
        length = numbers[positions[0]]
        first = length // _LENGTHS * _LENGTHS
        self._failures[positions] += 1
        return Growth(positions, Lengths(range(first, first + _LENGTHS), length), signature)

    def add(self, signature: Signature, plan: Plan, growth: Growth | None) -> None:
        """A `growth` that is not added with a plan counts as a failure."""
        if growth:
            del self._failures[growth.positions]
            self._general = [*self._general[1 - _MAX_GENERAL_PLANS :], (growth, plan)]
            return
        self._exact[signature] = plan
        if len(self._exact) > _MAX_PLANS:
            self._exact.popitem(last=False)

    def forget(self, plan: Plan) -> None:
        self._exact = OrderedDict(item for item in self._exact.items() if item[1] is not plan)
        self._general = [item for item in self._general if item[1] is not plan]


def _moved_in_step(previous: Ints, numbers: Ints) -> Ints:
    """The positions at which the numbers differ, if all do by the same amount."""
    if len(previous) != len(numbers):
        return ()
    changes = {at: new - old for at, (old, new) in enumerate(zip(previous, numbers)) if new != old}
    return tuple(changes) if len(set(changes.values())) == 1 else ()
