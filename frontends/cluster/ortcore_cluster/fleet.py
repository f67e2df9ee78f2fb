"""A model's pipelines on a cluster: planned, replaced when they die, and added to as nodes join."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import ray

from ortcore.errors import Fail, FallbackWarning, OrtcoreError, warn
from ortcore.frontend import CPU, multiline
from ortcore_cluster.calls import Lost, fetch, stop_if_closed
from ortcore_cluster.connection import connected
from ortcore_cluster.deployment import Deployment
from ortcore_cluster.options import ClusterOptions
from ortcore_cluster.pipeline import Pipeline
from ortcore_cluster.planning.offers import Host
from ortcore_cluster.planning.planner import Replica
from ortcore_cluster.resources import LENDING, await_release
from ortcore_cluster.spec import SessionSpec
from ortcore_cluster.survey import Survey
from ortcore_cluster.worker import OrtcoreWorker

# Which of the replicas on offer, best first, to add to those that are running.
Choice: TypeAlias = Callable[[Iterator[Replica], Sequence[Replica]], Iterator[Replica]]

# The pause between looks for new nodes, which grows for as long as no replica is lost.
_MIN_LOOK_SECONDS, _MAX_LOOK_SECONDS = 2, 10
# How long a node that failed to answer, or to start an actor, is left alone.
_RETRY_AFTER_SECONDS = 60
_DEPLOYMENT_ATTEMPTS = 3


def as_good_as_the_best(
    offered: Iterator[Replica], running: Sequence[Replica], depth: int = 2
) -> Iterator[Replica]:
    """Replicas whose providers rank as well as any: in the user's list, then in the CPU chain."""
    ranks = [replica.rank_sums[:depth] for replica in running]
    for replica in offered:
        ranks.append(replica.rank_sums[:depth])
        if ranks[-1] > min(ranks):
            return
        yield replica


def as_good_as_listed(offered: Iterator[Replica], running: Sequence[Replica]) -> Iterator[Replica]:
    """Also those that lack a provider of the CPU chain, and so are slower."""
    return as_good_as_the_best(offered, running, depth=1)


class Fleet:
    """Thread-safe. Callers do all their work with Ray within `in_use`."""

    def __init__(
        self,
        spec: SessionSpec,
        address: str | None,
        options: ClusterOptions,
        actor_class: type[OrtcoreWorker] = OrtcoreWorker,
        choose: Choice = as_good_as_the_best,
        most_actors: int = 1,
    ) -> None:
        self.spec = spec
        self.options = options
        self.closed = threading.Event()
        self.survey = Survey(spec, options, self.closed, most_actors)
        # Replaced, never changed, so it can be read without a lock. The best comes first.
        self.pipelines: Sequence[Pipeline] = ()
        self._actor_class, self._choose = actor_class, choose
        self._log = spec.settings.log
        self._lock = threading.Condition()
        self._users = 0
        self._planning = threading.Lock()
        # Pipelines whose actors were killed since the last plan.
        self._lost: list[Pipeline] = []
        self._steady_since = time.monotonic()
        self._next_look = self._steady_since + _MIN_LOOK_SECONDS
        self._next_retry = self._steady_since + _RETRY_AFTER_SECONDS
        self._hosts_tried: list[tuple[str, float]] = []
        self._last_loss: list[str] = []
        self._connection = contextlib.ExitStack()
        try:
            self._connection.enter_context(connected(address))
            self._establish()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps `close` from disconnecting under a thread that is still inside Ray."""
        with self._lock:
            stop_if_closed(self.closed)
            if not ray.is_initialized():  # Ray would start a cluster of its own at the next call.
                raise Fail("Ray was shut down while the session was open.")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                self._lock.notify_all()

    def least_busy(self, load: Callable[[Pipeline], int] = lambda p: len(p.in_flight)) -> Pipeline:
        """Plans again first if no pipeline is left, and raises if the survivors cannot serve."""
        while not (pipelines := self.pipelines):
            with self._planning:
                if not self.pipelines:
                    self._establish()
        return min(pipelines, key=lambda p: load(p) / max(len(p.workers), 1))

    def retire(self, pipeline: Pipeline, fault: str) -> None:
        with self._lock:
            if pipeline.fault:
                return
            pipeline.fault = fault
            self.pipelines = [other for other in self.pipelines if other is not pipeline]
            pipeline.stop()
            self._lost.append(pipeline)
            self._next_look, self._steady_since = 0, time.monotonic()
            self._last_loss = [f"the replica on {pipeline.host_names()} was lost ({fault})"]
        self._log.warning(
            "The replica on %s is lost (%s). Planning again.", pipeline.host_names(), fault
        )
        # Its neighbours may have taken the memory that it lacked, so one actor replaces them all.
        nodes = {host.node for host in pipeline.replica.hosts if self.survey.keep_whole(host.node)}
        for other in self.pipelines:
            if any(host.node in nodes for host in other.replica.hosts):
                self.retire(other, "another worker on its node was lost")

    def retire_dead(self) -> None:
        """Find the replicas that died while no batch was there to notice."""
        pings = {
            worker.actor.clock.options(concurrency_group=LENDING).remote(): pipeline
            for pipeline in self.pipelines
            for worker in pipeline.workers
        }
        answered = ray.wait([*pings], num_returns=len(pings), timeout=1)[0] if pings else ()
        for ref in answered:
            if isinstance(answer := fetch(ref, None), Lost):
                self.retire(pings[ref], str(answer))

    def grow_if_due(self) -> None:
        """Every few seconds, add replicas on idle nodes, in the background."""
        if time.monotonic() >= self._next_look and self._planning.acquire(blocking=False):
            threading.Thread(target=self._grow, name="ortcore-planner", daemon=True).start()

    def _grow(self) -> None:
        try:
            now = time.monotonic()
            pause = (now - self._steady_since) / 8
            self._next_look = now + min(max(pause, _MIN_LOOK_SECONDS), _MAX_LOOK_SECONDS)
            if now >= self._next_retry:
                self._next_retry, self._hosts_tried = now + _RETRY_AFTER_SECONDS, []
                self.survey.forget_failures()
            with self.in_use():
                hosts = self._free_hosts()
                signature = [(host.node, host.cpus) for host in hosts]
                if self.pipelines and signature != self._hosts_tried:
                    self._hosts_tried = signature
                    for fault in self._deploy(self._plan(hosts)):
                        self._log.warning("No replica was added: %s.", fault)
        except OrtcoreError as error:
            self._log.info("No replica was added: %s", error)
        finally:
            self._planning.release()

    def _establish(self) -> None:
        """Start at least one pipeline, or raise."""
        self.survey.forget_failures()
        faults = list(self._last_loss)
        for _ in range(_DEPLOYMENT_ATTEMPTS):
            faults += self._deploy(self._first_plan(faults))
            if self.pipelines:
                self._warn_of_missing_providers()
                return
        raise Fail(f"The model could not be started on the cluster: {faults[-1]}.")

    def _first_plan(self, faults: Sequence[str]) -> list[Replica]:
        deadline = time.monotonic() + self.options.resource_timeout
        while True:
            hosts = self._free_hosts()
            self.survey.raise_for_bad_settings()
            try:
                return self._plan(hosts)
            except OrtcoreError as error:
                if not self.survey.is_busy or time.monotonic() > deadline:
                    raise self._explained(error, faults) from None
            self.closed.wait(0.5)

    def _explained(self, error: OrtcoreError, faults: Sequence[str]) -> Exception:
        nodes = self.survey.nodes
        lines = [f"The surviving nodes cannot run the model: {faults[-1]}."] if faults else []
        lines += [str(error)]
        lines += [
            f"  {nodes[n].name} is not used: {why}" for n, why in self.survey.obstacles.items()
        ]
        lines += [f"  {problem}" for problem in self._problems()]
        return (Fail if faults or self.survey.is_busy else type(error))(multiline(*lines))

    def _problems(self, provider: str = "") -> list[str]:
        return [
            f"On {node.name}: {problem}"
            for node in self.survey.nodes.values()
            if (capabilities := self.survey.capabilities(node.id))
            for problem in capabilities.problems
            if problem.startswith(provider)
        ]

    def _warn_of_missing_providers(self) -> None:
        started = self.started_providers()
        for request in self.spec.requests:
            if request.name not in (*started, CPU):
                reasons = (f"  {problem}" for problem in self._problems(request.name)[:3])
                message = f"{request.name} is on no free node of the cluster."
                warn(multiline(message, *reasons), FallbackWarning)

    def started_providers(self) -> list[str]:
        """The listed providers that some usable node has, in their order, as ONNX Runtime's are."""
        nodes = self.survey.nodes.keys() - self.survey.obstacles.keys()
        found = {name for f in map(self.survey.capabilities, nodes) if f for name in f.started}
        listed = dict.fromkeys([*(request.name for request in self.spec.requests), CPU])
        return [name for name in listed if name in found]

    def _free_hosts(self) -> list[Host]:
        stop_if_closed(self.closed)
        with self._lock:
            lost, self._lost = self._lost, []
        if lost:
            self._discard(lost)
            self._hosts_tried = []
        return self.survey.free_hosts({h for p in self.pipelines for h in p.replica.hosts})

    def _plan(self, hosts: Sequence[Host]) -> list[Replica]:
        running = [pipeline.replica for pipeline in self.pipelines]
        replicas = self._choose(self.spec.planner.replicas(hosts), running)
        limit = 1 if not self.spec.planner.indexed.nodes else self.options.max_replicas
        return list(itertools.islice(replicas, limit and max(limit - len(running), 0)))

    def _deploy(self, replicas: Sequence[Replica]) -> list[str]:
        """Put the replicas into service, and return the fault of each that did not start."""
        pipelines = [Pipeline(self.spec, replica, self._actor_class) for replica in replicas]
        if not pipelines:
            return []
        try:
            Deployment(pipelines, self.survey).run(self.pipelines)
        except BaseException:
            _release(pipelines)
            raise
        failed = [pipeline for pipeline in pipelines if pipeline.fault]
        with self._lock:
            sound = [*self.pipelines, *(p for p in pipelines if not p.fault)]
            self.pipelines = sorted(sound, key=lambda pipeline: pipeline.replica.rank_sums)
        self._discard(failed)
        return [str(pipeline.fault) for pipeline in failed]

    def _discard(self, pipelines: Sequence[Pipeline]) -> None:
        _release(pipelines)
        # Ray is slow to declare a node dead, so these nodes are probed again before any reuse.
        self.survey.forget([host.node for p in pipelines for host in p.replica.hosts])

    def close(self) -> None:
        self.closed.set()
        with self._connection:
            with self._lock:
                self._lock.wait_for(lambda: not self._users, self.options.start_timeout)
                pipelines, self.pipelines = self.pipelines, ()
            _release(pipelines)


def _release(pipelines: Sequence[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.stop()
    await_release([worker for pipeline in pipelines for worker in pipeline.workers])
