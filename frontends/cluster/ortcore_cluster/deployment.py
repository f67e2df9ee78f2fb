"""Starting pipelines: actors first, then each one's own weights, then compilation."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortcore.errors import Fail
from ortcore_cluster.calls import Lost, NoRoom, Ref, fetch, gather
from ortcore_cluster.pipeline import Pipeline, Worker
from ortcore_cluster.survey import Survey
from ortcore_cluster.weights import spread_weights

_CLOCK_READINGS = 5


class Deployment:
    """All pipelines take each step together. One that loses a worker gets a `fault`."""

    def __init__(self, pipelines: Sequence[Pipeline], survey: Survey) -> None:
        self._pipelines = pipelines
        self._survey = survey
        self._options = survey.options

    def run(self, running: Sequence[Pipeline]) -> None:
        """The pipelines that are `running` lend their weights."""
        for pipeline in self._pipelines:
            for position, host in enumerate(pipeline.replica.hosts):
                pipeline.workers.append(Worker(pipeline, position, self._survey.nodes[host.node]))
        quick, slow = self._options.start_timeout, self._options.run_timeout
        self._start()
        assigned = list(self._each(self._assign, quick, "take its stages"))
        lenders = [worker for pipeline in running for worker in pipeline.workers]
        failures = spread_weights(assigned, lenders, quick, self._survey.closed)
        self._check(failures, "receive its weights")
        replies = self._each(lambda worker: worker.actor.compile.remote(), slow, "compile")
        for worker, reply in replies.items():
            worker.pipeline.record(worker, reply)
            if reply.error:
                raise type(reply.error)(f"On {worker.node.name}: {reply.error}")
        reports = self._each(lambda worker: worker.actor.explain.remote(), quick, "report")
        for worker, report in reports.items():
            worker.pipeline.reports.update(report)

    def _each(self, call: Callable[[Worker], Ref], timeout: float, task: str) -> dict[Worker, Any]:
        """The answers of the workers whose pipelines are sound."""
        sound = (w for pipeline in self._pipelines if not pipeline.fault for w in pipeline.workers)
        answers = gather({worker: call(worker) for worker in sound}, timeout, self._survey.closed)
        self._check(answers, task)
        return {worker: answer for worker, answer in answers.items() if not worker.pipeline.fault}

    def _check(self, answers: Mapping[Worker, Any], task: str) -> None:
        for worker, answer in answers.items():
            if isinstance(answer, NoRoom):
                raise answer
            if isinstance(answer, Lost):
                worker.pipeline.fault = (
                    f"the actor on {worker.node.name}, which needs {worker.reserved.cpus} CPUs and "
                    f"{worker.reserved.gpus} GPUs there, did not {task} ({answer})"
                )
            elif isinstance(answer, BaseException):
                raise Fail(f"The actor on {worker.node.name} failed to {task}: {answer!r}")

    def _start(self) -> None:
        """Ray gives a GPU only to an actor that reserved one. The others are told which to use."""
        timeout = self._options.start_timeout
        gpus = self._each(lambda worker: worker.actor.gpu.remote(), timeout, "start")
        for worker in sorted(gpus, key=lambda worker: not worker.reserved.gpus):
            if worker.reserved.gpus:
                worker.gpu = gpus[worker]
            elif worker.host.gpus:
                worker.borrow_gpu()

    def _assign(self, worker: Worker) -> Ref:
        capabilities = self._survey.capabilities(worker.node.id)
        assert capabilities is not None
        started, origin = set(capabilities.started), self._begin_profile(worker)
        assignment = worker.pipeline.assignment(worker, started, origin)
        graphs = (stage.graph for stage in assignment.stages.values())
        worker.weights = tuple(sorted({weight.name for g in graphs for weight in g.weights}))
        return worker.actor.assign.remote(assignment)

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
