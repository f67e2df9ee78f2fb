"""The driver's calls to a job's workers: preparing them, asking for steps, and noticing losses."""

import pickle
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ray

from ortcore.errors import EPFail, Fail, OrtcoreError, warn
from ortcore_cluster.calls import Lost, Ref, fetch, sending
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.jobs.inputs.scan import Unseen
from ortcore_cluster.jobs.tasks import Setup, Step, Task
from ortcore_cluster.jobs.worker import Report
from ortcore_cluster.pipeline import Worker

_MAX_FAILED_STARTS = 3
# How long a new worker, or one that is late, may go unnoticed.
_POLL_SECONDS = 1


class _Call(NamedTuple):
    worker: Worker
    deadline: float


class Crew:
    """Each worker has one call at a time. Every host of a replica takes tasks of its own."""

    def __init__(self, fleet: Fleet, setup: Setup) -> None:
        self._fleet = fleet
        with sending():
            self._setup = ray.put(setup), ray.put(fleet.spec.constant_outputs)
        # Whether each worker that has been asked to prepare has done so.
        self._is_prepared: dict[Worker, bool] = {}
        self._calls: dict[Ref, _Call] = {}
        self._failed_starts = 0
        self._warned: set[str] = set()

    def workers(self) -> list[Worker]:
        """Those that can take tasks. Raises if there are none, and there can be no others."""
        with self._fleet.in_use():
            if not self._fleet.pipelines:
                self._fleet.least_busy()
            self._fleet.grow_if_due()
            found = [worker for pipeline in self._fleet.pipelines for worker in pipeline.workers]
            for worker in found:
                if worker not in self._is_prepared:
                    self._prepare(worker)
        return [worker for worker in found if self._is_prepared[worker]]

    def _prepare(self, worker: Worker) -> None:
        pipeline = worker.pipeline
        actors = [mate.actor for mate in pipeline.workers]
        ref = worker.actor.prepare.remote(*self._setup, pipeline.wiring, actors, worker.position)
        self._is_prepared[worker] = False
        self._calls[ref] = _Call(worker, time.monotonic() + self._fleet.options.start_timeout)

    def send(self, worker: Worker, tasks: Sequence[Task] | None, seconds: float) -> None:
        with sending():  # Ray's own pickler takes several times as long.
            ref = worker.actor.step.remote(pickle.dumps(tasks), seconds)
        limit = seconds + self._fleet.options.run_timeout
        self._calls[ref] = _Call(worker, time.monotonic() + limit)

    def answers(self) -> Iterator[tuple[Worker, Step | Lost | Unseen]]:
        """Waits a moment for some. Each is fetched when it is asked for, as it may hold a shard."""
        ready, others = ray.wait(list(self._calls), timeout=_POLL_SECONDS, fetch_local=False)
        if ready and others:
            ready += ray.wait(others, num_returns=len(others), timeout=0, fetch_local=False)[0]
        now = time.monotonic()
        for ref in ready:
            worker = self._calls.pop(ref).worker
            yield from self._answer(worker, fetch(ref, self._fleet.options.start_timeout))
        for ref, (worker, deadline) in list(self._calls.items()):
            if worker.pipeline.fault or now > deadline:
                del self._calls[ref]
                limit = self._fleet.options.run_timeout
                late = f"it gave no answer within the run_timeout of {limit:g} s"
                yield from self._answer(worker, Lost(worker.pipeline.fault or late))

    def _answer(
        self, worker: Worker, answer: object
    ) -> Iterator[tuple[Worker, Step | Lost | Unseen]]:
        was_prepared = self._is_prepared[worker]
        if isinstance(answer, Report):
            self._record(worker, answer)
            self._is_prepared[worker], self._failed_starts = True, 0
            yield from [(worker, answer.step)] if was_prepared else []
        elif isinstance(answer, Lost | EPFail):  # A new process may cure a device's failure.
            self._fleet.retire(worker.pipeline, str(answer))
            self._failed_starts += not was_prepared
            if self._failed_starts >= _MAX_FAILED_STARTS and not self._fleet.pipelines:
                raise Fail(f"Workers die while they load the job and its functions. {answer}")
            yield from [(worker, Lost(f"On {worker.host.name}: {answer}"))] if was_prepared else []
        elif isinstance(answer, Unseen):
            yield worker, answer
        elif isinstance(answer, OrtcoreError):
            raise type(answer)(f"On {worker.host.name}: {answer}")
        else:
            raise Fail(f"The worker on {worker.host.name} failed: {answer!r}")

    def _record(self, worker: Worker, report: Report) -> None:
        """Every window on every node may have the same warning."""
        for position, reply in report.replies:
            worker.pipeline.record(worker.pipeline.workers[position], reply._replace(warnings=()))
            for warning in reply.warnings:
                if str(warning) not in self._warned:
                    self._warned.add(str(warning))
                    warn(f"On {worker.host.name}: {warning}", type(warning))
