"""Starting pipelines: actors first, then each one's own weights, then compilation."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import ray

from ortcore.errors import Fail
from ortcore.frontend import Array
from ortcore_cluster.calls import Lost, Ref, fetch, gather
from ortcore_cluster.pipeline import Pipeline, Worker
from ortcore_cluster.survey import Survey

# Weights pass through the object stores in parcels of this size, so those may be small.
PARCEL_BYTES = 8 * 2**20
_CLOCK_READINGS = 5

# Slices of flattened weights: a name, a start and a stop.
Parcel: TypeAlias = tuple[tuple[str, int, int], ...]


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

    def __init__(self, pipelines: Sequence[Pipeline], survey: Survey) -> None:
        self._pipelines = pipelines
        self._survey = survey
        self._options = survey.options

    def run(self) -> None:
        for pipeline in self._pipelines:
            for position, host in enumerate(pipeline.replica.hosts):
                pipeline.workers.append(Worker(pipeline, position, self._survey.nodes[host.node]))
        quick, slow = self._options.start_timeout, self._options.run_timeout
        self._each(lambda worker: worker.actor.clock.remote(), quick, "start")
        self._send_weights(self._send_assignments())
        replies = self._each(lambda worker: worker.actor.compile.remote(), slow, "compile")
        for worker, reply in replies.items():
            worker.pipeline.record(worker, reply)
            if reply.error:
                raise type(reply.error)(f"On {worker.node.name}: {reply.error}")
        reports = self._each(lambda worker: worker.actor.explain.remote(), quick, "report")
        for worker, report in reports.items():
            worker.pipeline.reports.update(report)

    def _each(self, call: Callable[[Worker], Ref], timeout: float, task: str) -> dict[Worker, Any]:
        """Call each worker for which `call` gives a reference."""
        sound = (w for pipeline in self._pipelines if not pipeline.fault for w in pipeline.workers)
        calls = {worker: ref for worker in sound if (ref := call(worker)) is not None}
        answers = gather(calls, timeout, self._survey.closed)
        for worker, answer in answers.items():
            if isinstance(answer, Lost):
                worker.pipeline.fault = (
                    f"the actor on {worker.node.name}, which needs {worker.reserved.cpus} CPUs and "
                    f"{worker.reserved.gpus} GPUs there, did not {task} ({answer})"
                )
            elif isinstance(answer, BaseException):
                raise Fail(f"The actor on {worker.node.name} failed to {task}: {answer!r}")
        return {worker: answer for worker, answer in answers.items() if not worker.pipeline.fault}

    def _send_assignments(self) -> dict[Worker, list[str]]:
        """Send each worker its stages, and return the names of the weights that it needs."""
        names = {}

        def send(worker: Worker) -> Ref:
            capabilities = self._survey.capabilities(worker.node.id)
            assert capabilities is not None
            started, origin = set(capabilities.started), self._begin_profile(worker)
            assignment = worker.pipeline.assignment(worker, started, origin)
            graphs = (stage.graph for stage in assignment.stages.values())
            names[worker] = sorted({weight.name for graph in graphs for weight in graph.weights})
            return worker.actor.assign.remote(assignment)

        self._each(send, self._options.start_timeout, "take its stages")
        return names

    def _send_weights(self, names: Mapping[Worker, Sequence[str]]) -> None:
        weights = self._pipelines[0].spec.weights
        for batch in itertools.zip_longest(*(parcels(weights, own) for own in names.values())):
            # Replicas get the same parcel, which Ray can then spread from node to node.
            stored = {
                parcel: ray.put([(n, a, weights[n].reshape(-1)[a:b]) for n, a, b in parcel])
                for parcel in set(filter(None, batch))
            }
            calls = {w: w.actor.receive.remote(stored[due]) for w, due in zip(names, batch) if due}
            self._each(calls.get, self._options.start_timeout, "receive its weights")

    def _begin_profile(self, worker: Worker) -> int | None:
        """Name the worker in the profile, and give the profile's origin on the worker's clock."""
        profiler, node = worker.pipeline.spec.profiler, worker.node
        if not (profiler and profiler.active):
            return None
        label = {"name": f"{node.name} ({node.id})"}
        title = {"cat": "Host", "name": "process_name", "ph": "M", "ts": 0, "dur": 0, "tid": 0}
        profiler.add([{**title, "pid": worker.trace_id, "args": label}])
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.time_ns()
            there = fetch(worker.actor.clock.remote(), self._options.start_timeout)
            after = time.time_ns()
            if not isinstance(there, int):
                break
            readings.append((after - before, there - (before + after) // 2))
        # The shortest round trip gives the tightest bound on the clocks' offset.
        return profiler.origin + min(readings, default=(0, 0))[1]
