"""Probing a cluster's nodes, and dividing the usable ones into hosts for actors."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import ray

from ortcore.errors import InvalidArgument, OrtcoreError
from ortcore_cluster import probe
from ortcore_cluster.calls import gather, on_node
from ortcore_cluster.connection import connected
from ortcore_cluster.options import ClusterOptions
from ortcore_cluster.planning.offers import Host, Outline, add_types
from ortcore_cluster.probe import Capabilities
from ortcore_cluster.resources import RayNode, Resources, live_nodes, reservable, usable
from ortcore_cluster.spec import SessionSpec

# The memory to allow for each actor when dividing a node unasked: its process and batch, and its
# weights as they are received, compiled and run.
_ACTOR_BYTES, _ACTOR_BYTES_PER_WEIGHT_BYTE = 2**30, 4


def inventory(address: str | None = None, options: ClusterOptions | None = None) -> dict[str, Any]:
    """JSON-ready: for each of the cluster's `nodes`, its resources, versions and providers."""
    timeout = (options or ClusterOptions()).start_timeout
    with connected(address):
        answers = _ask(live_nodes(), probe.probe_machine, (), timeout, threading.Event())
    return {
        "nodes": [
            {"id": node.id, "name": node.name, "address": node.address, **node.total._asdict()}
            | ({"error": _error_text(answer)} if isinstance(answer, BaseException) else answer)
            for node, answer in answers.items()
        ]
    }


def _ask(
    nodes: Sequence[RayNode],
    function: Callable[..., Any],
    arguments: Sequence[Any],
    timeout: float,
    closed: threading.Event,
) -> dict[RayNode, Any]:
    # Ray gives an idle worker to the next actor, which saves it the imports. But a worker that
    # has touched the GPUs can no longer be confined to one of them, so that one exits.
    tasks = [ray.remote(num_cpus=0, max_retries=0, max_calls=n)(function) for n in (0, 1)]
    calls = {
        node: tasks[bool(node.total.gpus)]
        .options(scheduling_strategy=on_node(node.id))
        .remote(node.memory, *arguments)
        for node in nodes
    }
    return gather(calls, timeout, closed)


def _error_text(error: BaseException) -> str:
    if isinstance(error, OrtcoreError):
        return str(error)
    if "No module named 'ortcore" in str(error):
        return "ortcore is not installed on it"
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"


class Survey:
    """What is known of each node, for one model. One thread at a time may change it."""

    def __init__(
        self, spec: SessionSpec, options: ClusterOptions, closed: threading.Event, most_actors: int
    ) -> None:
        """`most_actors` is how many the work would keep busy, on all the nodes together."""
        self.spec = spec
        self.options = options
        self.closed = closed
        self._answers: dict[str, Capabilities | BaseException] = {}
        self._hosts: dict[str, list[Host]] = {}
        # One actor's many threads are what a user means by these settings.
        is_set = options.max_replicas or spec.settings.threads
        self._most_actors = 1 if is_set else most_actors
        # The nodes that were divided unasked, and those that must not be again.
        self._divided: set[str] = set()
        self._kept_whole: set[str] = set()
        self.nodes: dict[str, RayNode] = {}
        # Why each node that offers no host does not.
        self.obstacles: dict[str, str] = {}
        # Whether some obstacle may clear: another program holds that node's CPUs or GPUs.
        self.is_busy = False

    def capabilities(self, node: str) -> Capabilities | None:
        answer = self._answers.get(node)
        return answer if isinstance(answer, Capabilities) else None

    def forget(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self._answers.pop(node, None)

    def forget_failures(self) -> None:
        self.forget([node for node in self._answers if not self.capabilities(node)])

    def keep_whole(self, node: str) -> bool:
        """Do not divide this node unasked again. Returns whether it has been. Thread-safe."""
        was_divided = node in self._divided and node not in self._kept_whole
        self._kept_whole.add(node)
        return was_divided

    def free_hosts(self, in_use: Collection[Host]) -> list[Host]:
        """Ask the nodes that have not been asked yet, and see what is free on all."""
        nodes = live_nodes()
        self._probe([node for node in nodes if node.total.cpus and node.id not in self._answers])
        occupied = {host.node for host in in_use}
        amounts = usable([node for node in nodes if node.id not in occupied])
        actors_each = self._most_actors // max(sum(bool(node.total.cpus) for node in nodes), 1)
        obstacles, hosts, self.is_busy = {}, [], False
        for node in nodes:
            if node.id in occupied:
                hosts += [host for host in self._hosts[node.id] if host not in in_use]
            elif obstacle := self._obstacle(node, amounts[node]):
                obstacles[node.id] = obstacle
            else:
                self._hosts[node.id] = self._divide(node, amounts[node], actors_each)
                hosts += self._hosts[node.id]
        self.nodes, self.obstacles = {node.id: node for node in nodes}, obstacles
        return hosts

    def _probe(self, nodes: Sequence[RayNode]) -> None:
        graph = self.spec.model.graph
        while nodes:
            arguments = probe.version(), self.spec.pickled_choices, ray.put(Outline.of(graph))
            timeout = self.options.start_timeout
            answers = _ask(nodes, probe.probe_model, arguments, timeout, self.closed)
            self._answers.update((node.id, answer) for node, answer in answers.items())
            found = {node: a for node, a in answers.items() if isinstance(a, Capabilities)}
            # Claims depend on types, so where a node has supplied some, all are asked again.
            has_new_types = add_types(graph, (value for a in found.values() for value in a.types))
            nodes = list(found) if has_new_types else []

    def raise_for_bad_settings(self) -> None:
        """A wrong option or budget is the user's mistake, which another node should not hide."""
        for node, answer in self._answers.items():
            if isinstance(answer, InvalidArgument) and node in self.nodes:
                raise InvalidArgument(f"On node {self.nodes[node].name}: {answer}")

    def _obstacle(self, node: RayNode, amount: Resources) -> str | None:
        if not node.total.cpus:
            return "it offers no CPUs"
        answer = self._answers[node.id]
        if not isinstance(answer, Capabilities):
            return _error_text(answer)
        cpus, gpus = map(reservable, amount)
        if cpus and (gpus or not (answer.offer.uses_gpu and node.total.gpus)):
            return None
        self.is_busy = True
        kind, count = ("GPU", node.total.gpus) if cpus else ("CPU", node.total.cpus)
        return f"no {kind} is free: other Ray work holds all {count}"

    def _divide(self, node: RayNode, amount: Resources, most: int) -> list[Host]:
        """One host for each GPU if the model is to run on them; otherwise by CPUs."""
        capabilities = self.capabilities(node.id)
        assert capabilities is not None
        cpus = reservable(min(amount.cpus, self.options.cpus_per_node or amount.cpus))
        gpus = reservable(min(amount.gpus, max(cpus, 1))) if capabilities.offer.uses_gpu else 0
        if gpus or self.options.cpus_per_actor:
            shares = max(int(gpus or cpus // (self.options.cpus_per_actor or cpus)), 1)
        else:
            shares = self._default_shares(node.id, capabilities, int(cpus), most)
        budget, each = capabilities.budget // shares, reservable(cpus / shares)
        return [
            Host(node.id, node.name, capabilities.offer, budget, each, min(gpus, 1))
            for _ in range(shares)
        ]

    def _default_shares(self, node: str, capabilities: Capabilities, cpus: int, most: int) -> int:
        """Actors scale better than threads do, and also share out the work around the model."""
        if node in self._kept_whole or {*capabilities.offer.devices.values()} != {"CPU"}:
            return 1
        need = _ACTOR_BYTES + _ACTOR_BYTES_PER_WEIGHT_BYTE * self.spec.planner.weight_bytes
        most = min(most, cpus, capabilities.budget // need)
        shares = max((count for count in range(1, most + 1) if cpus % count == 0), default=1)
        if shares > 1:
            self._divided.add(node)
        return shares
