"""Starting pipelines: actors first, then each one's own weights, then compilation."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import ray

from ortcore.errors import Fail
from ortcore.frontend import Array
from ortcore_cluster.calls import Lost, Ref, fetch, gather
from ortcore_cluster.options import ClusterOptions
from ortcore_cluster.pipeline import Pipeline, Worker
from ortcore_cluster.resources import Amount, Lease
from ortcore_cluster.survey import Survey
from ortcore_cluster.worker import OrtcoreWorker

# Weights pass through the object stores in parcels of this size, so those may be small.
PARCEL_BYTES = 8 * 2**20
_CLOCK_READINGS = 5

# Stretches of flattened weights: a name, a start and a stop.
Parcel: TypeAlias = tuple[tuple[str, int, int], ...]


class _Post(NamedTuple):
    pipeline: Pipeline
    host: int

    @property
    def worker(self) -> Worker:
        return self.pipeline.workers[self.host]

    @property
    def actor(self) -> Any:
        return self.worker.lease.actor


def parcels(weights: Mapping[str, Array], names: Iterable[str]) -> Iterator[Parcel]:
    pieces: list[tuple[str, int, int]] = []
    room = PARCEL_BYTES
    for name in names:
        array, start = weights[name], 0
        while start < array.size:
            stop = min(array.size, start + max(room // array.itemsize, 1))
            pieces.append((name, start, stop))
            room, start = room - (stop - start) * array.itemsize, stop
            if room <= 0:
                yield tuple(pieces)
                pieces, room = [], PARCEL_BYTES
    if pieces:
        yield tuple(pieces)


class Deployment:
    """All pipelines take each step together. One that loses a worker gets a `fault`."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        survey: Survey,
        options: ClusterOptions,
        closed: threading.Event,
    ) -> None:
        self._pipelines = pipelines
        self._survey = survey
        self._options = options
        self._closed = closed

    def run(self) -> None:
        for pipeline in self._pipelines:
            for host in pipeline.replica.hosts:
                node, wanted = self._survey.nodes[host.node], Amount(host.cpus, host.gpus)
                pipeline.workers.append(Worker(Lease(OrtcoreWorker, node, wanted)))
        quick, slow = self._options.start_timeout, self._options.run_timeout
        self._each(lambda post: post.actor.clock.remote(), quick, "start")
        names = self._send_orders()
        self._send_weights(names)
        receipts = self._each(lambda post: post.actor.compile.remote(), slow, "compile")
        for post, receipt in receipts.items():
            post.pipeline.note(post.host, receipt)
            if receipt.error:
                raise type(receipt.error)(f"On {post.worker.lease.node.name}: {receipt.error}")
        reports = self._each(lambda post: post.actor.explain.remote(), quick, "report")
        for post, report in reports.items():
            post.pipeline.reports.update(report)

    def _posts(self) -> list[_Post]:
        sound = (pipeline for pipeline in self._pipelines if not pipeline.fault)
        return [_Post(p, host) for p in sound for host in range(len(p.workers))]

    def _each(self, call: Callable[[_Post], Ref], timeout: float, task: str) -> dict[_Post, Any]:
        """Call each worker for which `call` gives a reference."""
        calls = {post: ref for post in self._posts() if (ref := call(post)) is not None}
        answers = gather(calls, timeout, self._closed)
        for post, answer in answers.items():
            lease = post.worker.lease
            if isinstance(answer, Lost):
                post.pipeline.fault = (
                    f"the actor on {lease.node.name}, which needs {lease.reserved.cpus} CPUs and "
                    f"{lease.reserved.gpus} GPUs there, did not {task} ({answer})"
                )
            elif isinstance(answer, BaseException):
                raise Fail(f"The actor on {lease.node.name} failed to {task}: {answer!r}")
        return {post: answer for post, answer in answers.items() if not post.pipeline.fault}

    def _send_orders(self) -> dict[_Post, list[str]]:
        names = {}

        def send(post: _Post) -> Ref:
            findings = self._survey.findings(post.worker.lease.node.id)
            assert findings is not None
            order = post.pipeline.order(post.host, findings, self._begin_profile(post))
            graphs = (stage.graph for stage in order.stages.values())
            names[post] = sorted({weight.name for graph in graphs for weight in graph.weights})
            return post.actor.expect.remote(order)

        self._each(send, self._options.start_timeout, "take its stages")
        return names

    def _send_weights(self, names: Mapping[_Post, Sequence[str]]) -> None:
        weights = self._pipelines[0].blueprint.weights
        for batch in itertools.zip_longest(*(parcels(weights, own) for own in names.values())):
            # Replicas get the same parcel, which Ray can then spread from node to node.
            stored = {
                parcel: ray.put([(n, a, weights[n].reshape(-1)[a:b]) for n, a, b in parcel])
                for parcel in set(filter(None, batch))
            }
            calls = {p: p.actor.receive.remote(stored[due]) for p, due in zip(names, batch) if due}
            self._each(calls.get, self._options.start_timeout, "receive its weights")

    def _begin_profile(self, post: _Post) -> int | None:
        """Name the worker in the profile, and give the profile's origin on the worker's clock."""
        profiler, node = post.pipeline.blueprint.profiler, post.worker.lease.node
        if not (profiler and profiler.active):
            return None
        label = {"name": f"{node.name} ({node.id})"}
        title = {"cat": "Host", "name": "process_name", "ph": "M", "ts": 0, "dur": 0, "tid": 0}
        profiler.add([{**title, "pid": post.worker.trace_id, "args": label}])
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.time_ns()
            there = fetch(post.actor.clock.remote(), self._options.start_timeout)
            after = time.time_ns()
            if not isinstance(there, int):
                break
            readings.append((after - before, there - (before + after) // 2))
        # The quickest round trip leaves the least doubt about when the clock was read.
        return profiler.origin + min(readings, default=(0, 0))[1]
