"""What the parts of a built graph have in common."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from ortcore.contract.memory import HOST, Device
from ortcore.contract.provider import Executable, Provider
from ortcore.graph.nodes import weight_bytes
from ortcore.runtime.report import DeclinedEntry, NodeEntry, PartitionEntry

Entry: TypeAlias = PartitionEntry | DeclinedEntry | NodeEntry


class Stage(Executable):
    """Takes its inputs wherever they are, unless it sets `input_devices`."""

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


def device_of(provider: Provider) -> Device:
    return provider.memory.device if provider.memory else HOST


def partition_entry(provider: Provider, graph: ir.Graph) -> PartitionEntry:
    return PartitionEntry(
        provider.name,
        provider.device,
        [NodeEntry.of(node) for node in graph],
        weight_bytes(graph),
        [str(value.name) for value in graph.inputs],
        [str(value.name) for value in graph.outputs],
    )
