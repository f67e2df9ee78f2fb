"""What a session says of its model and of its placement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortcore.contract.plan import Metadata, Port

if TYPE_CHECKING:
    from ortcore.api.session_cache import CachedEngine
    from ortcore.planning.opening import ModelEngine

ModelMetadata = Metadata


@dataclass(frozen=True, repr=False)
class NodeArg:
    """An input or output. A dimension is a size, a name or None."""

    _port: Port

    @property
    def name(self) -> str:
        return self._port.name

    @property
    def type(self) -> str:
        return self._port.type

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._port.shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)


def assignments(engine: ModelEngine | CachedEngine) -> list[OrtEpAssignedSubgraph]:
    from ortcore.graph.nodes import walk

    domains = {(node.name, node.op_type): node.domain for node in walk(engine.model.graph)}
    return [
        OrtEpAssignedSubgraph(
            part.provider,
            tuple(
                OrtEpAssignedNode(n.name, domains.get((n.name, n.op_type), ""), n.op_type)
                for n in part.nodes
            ),
        )
        for part in engine.explain().partitions
    ]
