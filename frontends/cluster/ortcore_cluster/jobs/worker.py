"""The actor of a job: a worker that also takes tasks, and runs their batches on its replica."""

import os
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray

from ortcore.frontend import Value
from ortcore_cluster.calls import Ref, fetch
from ortcore_cluster.jobs.tasks import Setup, Step, TaskRunner
from ortcore_cluster.resources import JOB
from ortcore_cluster.wiring import Wiring
from ortcore_cluster.worker import OrtcoreWorker, Reply


class Report(NamedTuple):
    step: Step
    # For their warnings and profile events: replies, by the position of the host that gave them.
    replies: Sequence[tuple[int, Reply]]


class JobWorker(OrtcoreWorker):
    def prepare(
        self,
        setup: Setup,
        constants: Mapping[str, Value],
        wiring: Wiring,
        actors: Sequence[Ref],
        position: int,
    ) -> Report:
        """`actors` are those of this replica, and `constants` the outputs that are weights."""
        # The tokenizer's threads would otherwise number the machine's cores.
        os.environ.setdefault("RAYON_NUM_THREADS", str(self._assignment.threads))
        self._constants, self._wiring = constants, wiring
        self._actors, self._position = actors, position
        self._replies: list[tuple[int, Reply]] = []
        self._tasks = TaskRunner(setup, self._run_model)
        return self._report(Step())

    @ray.method(concurrency_group=JOB)  # type: ignore[untyped-decorator]
    def step(self, pickled_tasks: bytes, seconds: float) -> Report:
        """On a thread of its own, since it may wait for this very actor to run a stage."""
        return self._report(self._tasks.step(pickle.loads(pickled_tasks), seconds))

    def _report(self, step: Step) -> Report:
        replies, self._replies = self._replies, []
        return Report(step, [*replies, (self._position, self._reply(time.perf_counter()))])

    def _run_model(self, feed: Mapping[str, Value]) -> Mapping[str, Value]:
        # A model's output may be one of its inputs or weights.
        outputs = {**feed, **self._constants}
        if len(self._actors) == 1 and len(self._stages) == 1:
            return outputs | self._run_stage(0, feed)
        for owner, ref in zip(self._wiring.owners, self._wiring.send(self._actors, feed)):
            if isinstance(reply := fetch(ref, None), BaseException):
                raise reply
            if reply.warnings or reply.events:
                self._replies.append((owner, reply._replace(results={}, error=None)))
            if reply.error:
                raise reply.error
            outputs |= reply.results
        return outputs
