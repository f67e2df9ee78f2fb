"""One replica at work: its actors, and the calls that take a batch through its stages."""

import itertools
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ortcore.errors import warn
from ortcore.frontend import Explanation, Value, extract, flatten
from ortcore_cluster.blueprint import Blueprint
from ortcore_cluster.calls import Ref
from ortcore_cluster.machine import Findings
from ortcore_cluster.planning.planner import Replica
from ortcore_cluster.resources import Lease
from ortcore_cluster.worker import Order, Receipt, StageOrder

# A trace shows each actor as a process. Real ids may repeat across machines, so they get these,
# which no system gives out.
_trace_ids = itertools.count(10_000_001)


@dataclass(eq=False)
class Worker:
    lease: Lease
    trace_id: int = field(default_factory=lambda: next(_trace_ids))


class Pipeline:
    def __init__(self, blueprint: Blueprint, replica: Replica) -> None:
        self.blueprint = blueprint
        self.replica = replica
        # One for each of the replica's hosts, once it is deployed.
        self.workers: list[Worker] = []
        # Why it is out of service.
        self.fault: str | None = None
        self.in_flight: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_answer = time.monotonic()
        # What the workers last said of each stage, and of the sizes of values that cross.
        self.reports: dict[int, Explanation] = {}
        self.sent: dict[str, int] = {}

        stages = replica.stages
        # For each stage, its outputs by the set of stages that read them.
        self._bundles: list[dict[tuple[int, ...], list[str]]] = [{} for _ in stages]
        for bundles, stage in zip(self._bundles, stages):
            for name in stage.outputs:
                if readers := tuple(at for at, other in enumerate(stages) if name in other.inputs):
                    bundles.setdefault(readers, []).append(name)

    def order(self, host: int, findings: Findings, profile_origin: int | None) -> Order:
        model, indexed = self.blueprint.model, self.blueprint.planner.indexed
        results = {port.name for port in model.outputs}
        stages = {}
        for number, stage in enumerate(self.replica.stages):
            if stage.owner == host:
                graph = extract(
                    [indexed.nodes[node] for node in stage.nodes],
                    [indexed.values[name] for name in stage.outputs],
                    [indexed.values[name] for name in stage.inputs],
                )
                bundles = list(self._bundles[number].values())
                stages[number] = StageOrder(flatten(graph), bundles, [*results & {*stage.outputs}])
        rest = replace(model, graph=None, inputs=(), outputs=(), overridable=())  # type: ignore[arg-type]
        cpus = self.replica.hosts[host].cpus
        return Order(
            stages, rest, self.blueprint.choices, {*findings.started}, cpus, profile_origin
        )

    def send(self, inputs: Mapping[str, Value]) -> list[Ref]:
        """Call every stage now, each with references to what it will read. Gives the receipts."""
        inboxes: list[list[Ref]] = [[] for _ in self._bundles]
        receipts = []
        for number, (stage, bundles) in enumerate(zip(self.replica.stages, self._bundles)):
            fed = {name: inputs[name] for name in stage.inputs if name in inputs}
            run = self.workers[stage.owner].lease.actor.run
            if bundles:
                run = run.options(num_returns=1 + len(bundles))
                receipt, *onward = run.remote(number, fed, *inboxes[number])
                for readers, bundle in zip(bundles, onward):
                    for reader in readers:
                        inboxes[reader].append(bundle)
            else:
                receipt = run.remote(number, fed, *inboxes[number])
            receipts.append(receipt)
        return receipts

    def note(self, host: int, receipt: Receipt) -> None:
        """Take in a receipt's side news: sizes, warnings and profile events."""
        self.last_answer = time.monotonic()
        self.sent.update(receipt.sent)
        for warning in receipt.warnings:
            warn(f"On {self.replica.hosts[host].name}: {warning}", type(warning))
        if profiler := self.blueprint.profiler:
            for event in receipt.events:
                event["pid"] = self.workers[host].trace_id
                if event["name"] == "model_run":
                    event.update(name="stage_run", cat="Stage")
            profiler.add(receipt.events)

    def host_names(self) -> str:
        return ", ".join(host.name for host in self.replica.hosts)

    def stop(self) -> list[Lease]:
        for worker in self.workers:
            worker.lease.end()
        return [worker.lease for worker in self.workers]
