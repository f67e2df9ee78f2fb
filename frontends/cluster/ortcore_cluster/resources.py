"""Ray's nodes, and the CPUs and GPUs that this process's actors hold on them."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node

from ortcore_cluster.calls import on_node

_RELEASE_SECONDS = 5


class Amount(NamedTuple):
    cpus: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Amount":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class RayNode:
    id: str
    name: str
    address: str
    total: Amount
    memory: float


def live_nodes() -> list[RayNode]:
    nodes = [_node(entry) for entry in ray.nodes() if entry["Alive"]]
    return sorted(nodes, key=lambda node: (node.name, node.id))


def _node(entry: dict[str, Any]) -> RayNode:
    node, address, resources = entry["NodeID"], entry["NodeManagerAddress"], entry["Resources"]
    name = entry.get("NodeName") or address
    # Unless told otherwise Ray names a node by its address, which several may share.
    name = f"{address}/{node[:8]}" if name == address else name
    return RayNode(node, name, address, Amount.of(resources), resources.get("memory", float("inf")))


class Lease:
    """An actor pinned to a node, with its CPUs and GPUs reserved.

    Sessions of one process share a node as local sessions share a machine: the later one
    reserves what is left, and runs on the earlier one's reservation too.
    """

    def __init__(self, actor_class: type, node: RayNode, wanted: Amount) -> None:
        self.node = node
        with _lock:
            shared = any(_held(node))
            free = _free(node, available_resources_per_node()) if shared else wanted
            self.reserved = Amount(*map(min, wanted, free))
            # Out of order, so that a call whose inputs are not there yet holds up no other.
            self.actor = ray.remote(
                num_cpus=self.reserved.cpus,
                num_gpus=self.reserved.gpus,
                scheduling_strategy=on_node(node.id),
                max_restarts=0,
                allow_out_of_order_execution=True,
            )(actor_class).remote()
            _leases.append(self)
        self._free_afterwards = Amount()

    def end(self) -> None:
        with _lock:
            if self not in _leases:
                return
            _leases.remove(self)
        if ray.is_initialized():
            free = Amount.of(available_resources_per_node().get(self.node.id, {}))
            self._free_afterwards = Amount(*map(sum, zip(free, self.reserved)))
            with contextlib.suppress(ValueError):  # It belonged to an earlier connection.
                ray.kill(self.actor)

    def is_released(self, reports: dict[str, dict[str, float]]) -> bool:
        most = (total - held for total, held in zip(self.node.total, _held(self.node)))
        expected = map(min, self._free_afterwards, most)
        return self.node.id not in reports or all(
            free >= amount for free, amount in zip(Amount.of(reports[self.node.id]), expected)
        )


_lock = threading.RLock()
_leases: list[Lease] = []


def _held(node: RayNode) -> Amount:
    with _lock:
        amounts = [lease.reserved for lease in _leases if lease.node.id == node.id]
    return Amount(*map(sum, zip(*amounts)))


def _free(node: RayNode, reports: dict[str, dict[str, float]]) -> Amount:
    """Ray's reports lag behind reservations that were just made."""
    reported = Amount.of(reports.get(node.id, {}))
    return Amount(*(min(r, total - h) for r, total, h in zip(reported, node.total, _held(node))))


def usable(nodes: Sequence[RayNode]) -> dict[RayNode, Amount]:
    """What no other program holds."""
    reports = available_resources_per_node()
    return {node: Amount(*map(sum, zip(_free(node, reports), _held(node)))) for node in nodes}


def await_release(leases: Sequence[Lease]) -> None:
    """Wait until Ray reports ended leases as free, or the next plan would pass their nodes over."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while leases and ray.is_initialized() and time.monotonic() < deadline:
        reports = available_resources_per_node()
        if all(lease.is_released(reports) for lease in leases):
            return
        time.sleep(0.05)
