"""Ray's nodes, and the CPUs and GPUs that this process's actors hold on them."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node

from ortcore_cluster.calls import on_node

# An actor lends weights, and works through a job's rows, beside its calls to the model.
THREADS = LENDING, JOB = "lending", "job"

_RELEASE_SECONDS = 5


class Resources(NamedTuple):
    """Fractions too: a pod may have half a CPU, and other work may hold part of one."""

    cpus: float = 0
    gpus: float = 0

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Resources":
        amounts = (resources.get(kind, 0.0) for kind in ("CPU", "GPU"))
        return cls(*(int(amount) if amount % 1 == 0 else amount for amount in amounts))


def reservable(amount: float) -> float:
    """Ray grants whole numbers, and fractions of one."""
    return math.floor(amount) if amount >= 1 else max(round(amount, 4), 0)


@dataclass(frozen=True)
class RayNode:
    id: str
    name: str
    address: str
    total: Resources
    memory: float


def live_nodes() -> list[RayNode]:
    nodes = [_node(entry) for entry in ray.nodes() if entry["Alive"]]
    return sorted(nodes, key=lambda node: (node.name, node.id))


def _node(entry: dict[str, Any]) -> RayNode:
    node, address, resources = entry["NodeID"], entry["NodeManagerAddress"], entry["Resources"]
    name = entry.get("NodeName") or address
    # Unless told otherwise Ray names a node by its address, which several may share.
    name = f"{address}/{node[:8]}" if name == address else name
    return RayNode(
        node, name, address, Resources.of(resources), resources.get("memory", float("inf"))
    )


class ReservedActor:
    """An actor pinned to a node, with its CPUs and GPUs reserved.

    Sessions of one process share a node as local sessions share a machine: the later one
    reserves what is left, and runs on the earlier one's reservation too.

    Besides its own work, the actor has a thread for each of `THREADS`.
    """

    def __init__(self, actor_class: type, node: RayNode, wanted: Resources) -> None:
        self.node = node
        # The variables that confine the actor to its GPU, once that is known.
        self.gpu: Mapping[str, str] = {}
        with _lock:
            shared = any(_held_here(node))
            free = _free(node, available_resources_per_node()) if shared else wanted
            self.reserved = Resources(*map(reservable, map(min, wanted, free)))
            # Out of order, so that a call whose inputs are not there yet holds up no other.
            self.actor = ray.remote(
                num_cpus=self.reserved.cpus,
                num_gpus=self.reserved.gpus,
                scheduling_strategy=on_node(node.id),
                max_restarts=0,
                allow_out_of_order_execution=True,
                concurrency_groups=dict.fromkeys(THREADS, 1),
            )(actor_class).remote()
            _reserved[node.id].append(self)
        self._free_afterwards = Resources()

    def borrow_gpu(self) -> None:
        """Choose the least used of the GPUs that this process holds on the node."""
        with _lock:
            held = [other.gpu for other in _reserved[self.node.id] if other.gpu]
            self.gpu = min(held, key=held.count, default={})

    def end(self) -> None:
        with _lock:
            if self not in _reserved[self.node.id]:
                return
            _reserved[self.node.id].remove(self)
        if ray.is_initialized():
            free = Resources.of(available_resources_per_node().get(self.node.id, {}))
            self._free_afterwards = Resources(*map(sum, zip(free, self.reserved)))
            with contextlib.suppress(ValueError):  # It belonged to an earlier connection.
                ray.kill(self.actor)

    def is_released(self, reports: dict[str, dict[str, float]]) -> bool:
        most = (total - held for total, held in zip(self.node.total, _held_here(self.node)))
        expected = map(reservable, map(min, self._free_afterwards, most))
        return self.node.id not in reports or all(
            free >= amount for free, amount in zip(Resources.of(reports[self.node.id]), expected)
        )


_lock = threading.RLock()
# By node id.
_reserved: defaultdict[str, list[ReservedActor]] = defaultdict(list)


def _held_here(node: RayNode) -> Resources:
    with _lock:
        amounts = [actor.reserved for actor in _reserved[node.id]]
    return Resources(*map(sum, zip(*amounts)))


def _free(node: RayNode, reports: dict[str, dict[str, float]]) -> Resources:
    """Ray's reports lag behind reservations that were just made."""
    reported = Resources.of(reports.get(node.id, {}))
    return Resources(
        *(min(r, total - h) for r, total, h in zip(reported, node.total, _held_here(node)))
    )


def usable(nodes: Sequence[RayNode]) -> dict[RayNode, Resources]:
    """Each node's CPUs and GPUs that are free, or held by this process."""
    reports = available_resources_per_node() if nodes else {}
    return {
        node: Resources(*map(sum, zip(_free(node, reports), _held_here(node)))) for node in nodes
    }


def await_release(actors: Sequence[ReservedActor]) -> None:
    """Wait until Ray reports ended actors as free, or the next plan would pass their nodes over."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while actors and ray.is_initialized() and time.monotonic() < deadline:
        reports = available_resources_per_node()
        if all(actor.is_released(reports) for actor in actors):
            return
        time.sleep(0.05)
