"""A model's interface and its plan: plain data, which the runtime runs without the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortcore.contract.types import Array, dtype_of


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a name or None."""

    name: str
    # As ONNX spells it, such as "tensor(float)". Empty if it is unknown.
    type: str
    shape: tuple[int | str | None, ...] | None
    # What each dimension stands for, such as "DATA_BATCH"; empty if the model says of none.
    denotations: tuple[str, ...] = ()

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The element type of a tensor; None for any other value."""
        return dtype_of(self.type)

    @property
    def sizes(self) -> list[int | None] | None:
        """The shape without its names."""
        if self.shape is None:
            return None
        return [d if isinstance(d, int) else None for d in self.shape]


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    """What a model declares to its callers."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # Initializers that a caller may feed instead.
    overridable: tuple[Port, ...]
    metadata: Metadata


@dataclass(frozen=True)
class NodeEntry:
    name: str
    op_type: str


@dataclass
class PartitionEntry:
    """Nodes that one provider runs together. Constants are not among the `inputs`."""

    provider: str
    device: str
    nodes: list[NodeEntry]
    weight_bytes: int
    inputs: list[str]
    outputs: list[str]
    host: str = "local"
    # The body that holds the partition, as "node/attribute"; empty in the outermost graph.
    scope: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DeclinedEntry:
    node: str
    op_type: str
    provider: str
    reason: str
    code: str


@dataclass(frozen=True)
class PartitionStep:
    # Counts the partitions of a plan and of its bodies, in order.
    number: int
    entry: PartitionEntry


@dataclass(frozen=True)
class ControlStep:
    """An If, Loop or Scan that the core runs."""

    node: NodeEntry
    version: int
    attributes: Mapping[str, Any]
    # None for an optional input that is left out.
    inputs: tuple[str | None, ...]
    # The outer values that the bodies read. Each body takes them after its own inputs.
    captured: tuple[str, ...]
    outputs: tuple[Port, ...]
    bodies: Mapping[str, "Plan"]


@dataclass(frozen=True)
class Plan:
    """Each step reads only the inputs, the constants and the outputs of earlier steps."""

    inputs: tuple[Port, ...]
    # Those that the core itself needs, as outputs or for control flow. Providers hold the rest.
    constants: Mapping[str, Array]
    steps: tuple[PartitionStep | ControlStep, ...]
    outputs: tuple[Port, ...]
    declined: tuple[DeclinedEntry, ...] = ()
