"""Sending batches to a fleet's pipelines, and again to others when one is lost."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping

import ray

from ortcore.errors import EPFail
from ortcore.frontend import Value
from ortcore_cluster.calls import POLL_SECONDS, Lost, NoRoom, Ref, fetch, stop_if_closed
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.pipeline import Pipeline
from ortcore_cluster.planning.offers import Host
from ortcore_cluster.worker import Reply

# Each actor has one batch to work on and the next one waiting.
_BATCHES_PER_ACTOR = 2
# A batch is blamed once this many replicas have died while running it.
ATTEMPTS = 3


class Ticket:
    """One batch. It belongs to one thread, and is `done` once it has `outputs` or an `error`."""

    def __init__(self, inputs: Mapping[str, Value], attempts: int = ATTEMPTS) -> None:
        self.inputs = inputs
        self.attempts = attempts
        self.done = False
        # May be read-only, and may lie in the object store.
        self.outputs: dict[str, Value] = {}
        self.error: Exception | None = None
        # The time spent on it, by host.
        self.seconds = defaultdict[Host, float](float)
        self.pipeline: Pipeline | None = None
        self.created = time.perf_counter_ns()
        self.sent = 0.0
        self.awaited: list[Ref] = []

    def choose(self, fleet: Fleet) -> Pipeline:
        return fleet.least_busy()

    def send(self, pipeline: Pipeline) -> list[Ref]:
        return pipeline.send(self.inputs)

    def loss(self, pipeline: Pipeline) -> Exception:
        """The error when its last attempt is lost with this pipeline."""
        return Lost(
            f"Each replica that was given this batch was lost, the last on "
            f"{pipeline.host_names()}: {pipeline.fault}"
        )


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def capacity(self) -> int:
        """How many batches keep every actor busy."""
        actors = sum(len(pipeline.workers) for pipeline in self._fleet.pipelines)
        return _BATCHES_PER_ACTOR * max(actors, 1)

    def submit(self, ticket: Ticket) -> Ticket:
        with self._fleet.in_use():
            self._send(ticket)
        return ticket

    def complete(self, ticket: Ticket) -> Ticket:
        self.submit(ticket)
        while not ticket.done:
            self.advance([ticket])
        return ticket

    def advance(self, tickets: Collection[Ticket]) -> None:
        """Return when one more of the tickets is done, or when there is room for more."""
        unfinished = [ticket for ticket in tickets if not ticket.done]
        capacity = self.capacity()
        with self._fleet.in_use():
            while (
                unfinished and self.capacity() <= capacity and not any(t.done for t in unfinished)
            ):
                stop_if_closed(self._fleet.closed)
                self._fleet.grow_if_due()
                self._step(unfinished)

    def _send(self, ticket: Ticket) -> None:
        ticket.pipeline = pipeline = ticket.choose(self._fleet)
        ticket.attempts -= 1
        ticket.sent, ticket.error = time.monotonic(), None
        # A model's output may be one of its inputs or weights.
        ticket.outputs = {**ticket.inputs, **self._fleet.spec.constant_outputs}
        pipeline.in_flight.add(ticket)
        ticket.awaited = ticket.send(pipeline)
        if not ticket.awaited:
            self._finish(ticket)

    def _step(self, tickets: Collection[Ticket]) -> None:
        # Last stage first: when that has answered, the others usually have.
        by_ref = {ticket.awaited[-1]: ticket for ticket in tickets}
        for ref in ray.wait(list(by_ref), timeout=POLL_SECONDS)[0]:
            self._receive(by_ref[ref])
        for ticket in tickets:
            if not ticket.done:
                self._check(ticket)

    def _receive(self, ticket: Ticket) -> None:
        pipeline = ticket.pipeline
        assert pipeline is not None
        reply = fetch(ticket.awaited[-1], self._fleet.options.start_timeout)
        if isinstance(reply, NoRoom):
            ticket.error = reply
            self._finish(ticket)
            return
        if not isinstance(reply, Reply):
            self._fleet.retire(pipeline, str(reply))
            return
        ticket.awaited.pop()
        worker = pipeline.workers[pipeline.replica.stages[len(ticket.awaited)].owner]
        pipeline.record(worker, reply)
        ticket.outputs.update(reply.results)
        ticket.seconds[worker.host] += reply.seconds
        ticket.error = reply.error or ticket.error
        if isinstance(reply.error, EPFail):  # The device failed, and a new process may cure that.
            ticket.awaited.append(None)
            self._fleet.retire(pipeline, str(reply.error))
        elif not ticket.awaited:
            self._finish(ticket)

    def _check(self, ticket: Ticket) -> None:
        pipeline, limit = ticket.pipeline, self._fleet.options.run_timeout
        assert pipeline is not None
        is_late = time.monotonic() - max(ticket.sent, pipeline.last_answer) > limit
        if is_late and not pipeline.fault and not _is_ready(ticket.awaited[-1]):
            self._fleet.retire(pipeline, f"it gave no answer within the run_timeout of {limit:g} s")
        if not pipeline.fault:
            return
        if ticket.attempts:
            self._send(ticket)
        else:
            ticket.error = ticket.loss(pipeline)
            self._finish(ticket)

    def _finish(self, ticket: Ticket) -> None:
        assert ticket.pipeline is not None
        ticket.done, ticket.awaited = True, []
        ticket.pipeline.in_flight.discard(ticket)
        if profiler := self._fleet.spec.profiler:
            now = time.perf_counter_ns()
            profiler.add([profiler.event("Session", "model_run", ticket.created, now, {})])


def _is_ready(ref: Ref) -> bool:
    return bool(ray.wait([ref], timeout=0, fetch_local=False)[0])
