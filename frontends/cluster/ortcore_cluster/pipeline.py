"""A running replica: its actors, and the calls that take a batch through its stages."""

import itertools
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortcore.errors import warn
from ortcore.frontend import Explanation, Value, extract, flatten
from ortcore_cluster.calls import Ref
from ortcore_cluster.planning.planner import Replica
from ortcore_cluster.resources import RayNode, ReservedActor, Resources
from ortcore_cluster.spec import SessionSpec
from ortcore_cluster.stage_state import Turn
from ortcore_cluster.wiring import Wiring
from ortcore_cluster.worker import Assignment, OrtcoreWorker, Reply, StageSpec

# A trace shows each actor as a process. Real process ids may repeat across machines, so actors
# are numbered from above any real one.
_trace_ids = itertools.count(10_000_001)


class Worker(ReservedActor):
    """The actor for the host at `position` in a pipeline's replica."""

    def __init__(self, pipeline: "Pipeline", position: int, node: RayNode) -> None:
        self.pipeline, self.position = pipeline, position
        self.host = pipeline.replica.hosts[position]
        self.trace_id = next(_trace_ids)
        # The names of the weights that its stages read.
        self.weights: tuple[str, ...] = ()
        super().__init__(pipeline.actor_class, node, Resources(self.host.cpus, self.host.gpus))


class Pipeline:
    def __init__(
        self, spec: SessionSpec, replica: Replica, actor_class: type[OrtcoreWorker]
    ) -> None:
        self.actor_class = actor_class
        self.spec = spec
        self.replica = replica
        # One for each of the replica's hosts, once it is deployed.
        self.workers: list[Worker] = []
        # Why it is out of service.
        self.fault: str | None = None
        self.in_flight: weakref.WeakSet[Any] = weakref.WeakSet()
        # The `stateful` sequences whose state is on its stages.
        self.sequences: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_answer = time.monotonic()
        # The latest report of each stage, and the latest size of each value that crosses hosts.
        self.reports: dict[int, Explanation] = {}
        self.sent: dict[str, int] = {}
        self.wiring = Wiring(replica.stages)

    def assignment(self, worker: Worker, started: set[str], origin: int | None) -> Assignment:
        model, indexed = self.spec.model, self.spec.planner.indexed
        results = {port.name for port in model.outputs}
        stages = {}
        for number, stage in enumerate(self.replica.stages):
            if stage.owner == worker.position:
                graph = extract(
                    [indexed.nodes[node] for node in stage.nodes],
                    [indexed.values[name] for name in stage.outputs],
                    [indexed.values[name] for name in stage.inputs],
                )
                bundles = list(self.wiring.bundles[number].values())
                stages[number] = StageSpec(flatten(graph), bundles, [*results & {*stage.outputs}])
        rest = replace(model, graph=None, inputs=(), outputs=(), overridable=())  # type: ignore[arg-type]
        choices = self.spec.pickled_choices
        return Assignment(stages, rest, choices, started, worker.host.threads, worker.gpu, origin)

    def send(self, inputs: Mapping[str, Value]) -> list[Ref]:
        return self.wiring.send([worker.actor for worker in self.workers], inputs)

    def send_turns(self, feeds: Sequence[Mapping[str, Value]], turns: Sequence[Turn]) -> list[Ref]:
        """One call of a sequence, as a feed and a turn for each stage."""
        return self.wiring.send_each([worker.actor for worker in self.workers], feeds, turns)

    def record(self, worker: Worker, reply: Reply) -> None:
        """Take what a reply has besides results: sizes, warnings and profile events."""
        self.last_answer = time.monotonic()
        self.sent.update(reply.sent)
        for warning in reply.warnings:
            warn(f"On {worker.host.name}: {warning}", type(warning))
        if profiler := self.spec.profiler:
            for event in reply.events:
                event["pid"] = worker.trace_id
                if event["name"] == "model_run":
                    event.update(name="stage_run", cat="Stage")
            profiler.add(reply.events)

    def host_names(self) -> str:
        return ", ".join(host.name for host in self.replica.hosts)

    def stop(self) -> None:
        for worker in self.workers:
            worker.end()
