"""What the parts of a program have in common."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ortcore.contract.executable import Executable, RunContext
from ortcore.contract.plan import DeclinedEntry, NodeEntry, PartitionEntry
from ortcore.contract.types import Value

Entry: TypeAlias = PartitionEntry | DeclinedEntry | NodeEntry
Call: TypeAlias = Callable[[Sequence[Value], RunContext], Sequence[Value]]


class Stage(Executable):
    """A step of a plan, ready to run. It takes inputs on any device, unless it names theirs."""

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """What `explain()` says of this stage now."""

    def children(self) -> "list[Stage]":
        return []

    def weight_bytes(self) -> Counter[str]:
        """By the device that holds them."""
        return sum((child.weight_bytes() for child in self.children()), Counter())

    def settle(self) -> None:
        for child in self.children():
            child.settle()

    def close(self) -> None:
        for child in self.children():
            child.close()
