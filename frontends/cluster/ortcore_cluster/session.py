"""The cluster's InferenceSession."""

import contextlib
import copy
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from ortcore import ModelMetadata, NodeArg, SessionOptions
from ortcore.errors import InvalidArgument, OrtcoreError
from ortcore.frontend import Source, State, owned
from ortcore_cluster import report
from ortcore_cluster.calls import gather
from ortcore_cluster.dispatch import Dispatcher, Ticket
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.options import ClusterOptions
from ortcore_cluster.spec import SessionSpec
from ortcore_cluster.state import ClusterState
from ortcore_cluster.sums import Weigh, summed_outputs

# A busy worker is not waited for longer than this; what it said earlier is shown instead.
_REPORT_SECONDS = 5


class InferenceSession:
    """A model whose partitions run on the nodes of a Ray cluster. Thread-safe.

    Args:
        providers: as for a local session. Each need only be installed on some node.
        address: HOST:PORT or "auto". None uses the Ray already initialised or the one in
            RAY_ADDRESS, or else starts a private one, which ends with its last session.
    """

    def __init__(
        self,
        model: Source,
        providers: Sequence[Any] | None = None,
        address: str | None = None,
        *,
        sess_options: SessionOptions | None = None,
        cluster_options: ClusterOptions | None = None,
    ) -> None:
        if isinstance(providers, SessionOptions):
            raise TypeError("A cluster session takes its SessionOptions as `sess_options=`.")
        self._spec = SessionSpec(model, providers, sess_options)
        self._fleet = Fleet(self._spec, address, cluster_options or ClusterOptions())
        self._dispatcher = Dispatcher(self._fleet)
        self._finalizer = weakref.finalize(self, _close_dropped, self._fleet, os.getpid())
        # Ray ends a program's actors with it, and a private cluster sees to itself.
        self._finalizer.atexit = False
        self._profile = ""
        self._last_pipelines = self._fleet.pipelines

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them. They are the caller's to keep and to change."""
        names = self._spec.output_names(output_names)
        ticket = self._dispatcher.complete(Ticket(self._spec.checked(input_feed)))
        return _outputs(ticket, names)

    def stateful(self, carry: Mapping[str, str]) -> State:
        """Calls in which these outputs come back as those inputs, staying on their stages."""
        return ClusterState(self, self._fleet, carry)

    def map(
        self,
        feeds: Iterable[Mapping[str, Any]],
        output_names: Sequence[str] | None = None,
        *,
        max_in_flight: int | None = None,
    ) -> Iterator[list[Any]]:
        """Each feed's outputs, in order. A feed's error is raised in its turn, and ends the stream.

        Args:
            max_in_flight: how far to read ahead. By default, two batches for each actor.
        """
        if isinstance(feeds, Mapping):
            raise InvalidArgument("map takes an iterable of feeds; use run for a single feed.")
        if max_in_flight is not None and max_in_flight < 1:
            raise InvalidArgument(f"max_in_flight is {max_in_flight}, but must be at least 1.")
        return self._stream(iter(feeds), self._spec.output_names(output_names), max_in_flight)

    def _stream(
        self, feeds: Iterator[Mapping[str, Any]], names: Sequence[str], limit: int | None
    ) -> Iterator[list[Any]]:
        pending: deque[Ticket] = deque()
        ending: Exception | None = None
        while True:
            while ending is None and len(pending) < (limit or self._dispatcher.capacity()):
                try:
                    # A copy, as it may have to be sent again after the caller has reused it.
                    inputs = copy.deepcopy(self._spec.checked(next(feeds)))
                except Exception as error:
                    ending = error
                else:
                    pending.append(self._dispatcher.submit(Ticket(inputs)))
            if not pending:
                break
            if pending[0].done:
                yield _outputs(pending.popleft(), names)
            else:
                self._dispatcher.advance(pending)
        if ending and not isinstance(ending, StopIteration):
            raise ending

    def sum(
        self,
        feeds: Sequence[Mapping[str, Any]],
        output_names: Sequence[str],
        *,
        shared: Mapping[str, Any] | None = None,
        weigh: Weigh = lambda outputs: [1] * len(outputs),
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The named outputs summed over the feeds, and each feed's other outputs, by name.

        The nodes add among themselves. The sums may be read-only.

        Args:
            shared: inputs that all the feeds have in common, which are sent once.
            weigh: given the other outputs, a factor for each feed. One of 0 leaves the feed out.
        """
        if isinstance(feeds, Mapping) or not feeds:
            raise InvalidArgument("sum takes a list of one feed or more.")
        summed, spec = self._spec.output_names(output_names), self._spec
        common = spec.checked(
            shared or {}, [p.name for p in spec.model.inputs if p.name in feeds[0]]
        )
        own = [spec.checked(feed, common.keys()) for feed in feeds]
        sums, outputs = summed_outputs(self._fleet, own, common, summed, weigh)
        rest = [port.name for port in spec.model.outputs if port.name not in summed]
        inputs = [*common.values(), *(value for feed in own for value in feed.values())]
        return sums, [dict(zip(rest, owned([o[name] for name in rest], inputs))) for o in outputs]

    def replicas(self) -> int:
        """How many copies of the model are in service."""
        return len(self._fleet.pipelines)

    def capacity(self) -> int:
        """How many concurrent calls keep every actor busy. It is a health check too: it replaces
        replicas that have died, and raises if the nodes that are left cannot run the model."""
        with self._fleet.in_use():
            self._fleet.retire_dead()
            self._fleet.grow_if_due()
            self._fleet.least_busy()
        return self._dispatcher.capacity()

    def explain(self) -> report.ClusterExplanation:
        """Which node runs what and why, and the bytes that cross between them."""
        fleet = self._fleet
        if fleet.closed.is_set():
            return report.explain(self._last_pipelines, fleet.survey)
        with fleet.in_use():
            fleet.least_busy()
            pipelines = fleet.pipelines
            calls = {(p, w): w.actor.explain.remote() for p in pipelines for w in p.workers}
            for (pipeline, _), answer in gather(calls, _REPORT_SECONDS, fleet.closed).items():
                if isinstance(answer, dict):
                    pipeline.reports.update(answer)
        return report.explain(pipelines, fleet.survey)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(port) for port in self._spec.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(port) for port in self._spec.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return self._spec.model.metadata

    def get_providers(self) -> list[str]:
        """The listed providers that start on some node, then CPUExecutionProvider."""
        return self._fleet.started_providers()

    def end_profiling(self) -> str:
        """Write the trace of every host, and name its file. Empty if profiling is not enabled."""
        profiler = self._spec.profiler
        if profiler and profiler.active:
            self._profile = profiler.finish(self._spec.options.profile_file_prefix)
            with contextlib.suppress(OrtcoreError), self._fleet.in_use():
                for pipeline in self._fleet.pipelines:
                    for worker in pipeline.workers:
                        worker.actor.stop_profiling.remote()
        return self._profile

    def get_profiling_start_time_ns(self) -> int:
        return self._spec.profiler.origin if self._spec.profiler else 0

    def close(self) -> None:
        """End the actors, and any profile. Calls in other threads raise."""
        if self._finalizer.detach():
            self._last_pipelines = self._fleet.pipelines
            self._fleet.close()
            self.end_profiling()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _outputs(ticket: Ticket, names: Sequence[str]) -> list[Any]:
    if ticket.error:
        raise ticket.error
    return owned([ticket.outputs[name] for name in names], list(ticket.inputs.values()))


def _close_dropped(fleet: Fleet, owner: int) -> None:
    """The collector may call this on a thread that holds Ray's locks or ours, so another works."""
    if os.getpid() == owner:
        threading.Thread(target=fleet.close, name="ortcore-close").start()
