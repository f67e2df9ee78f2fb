"""A model's queue. Requests are joined only while the model is busy, so a lone one never waits."""

import asyncio
import functools
import math
import time
import traceback
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias

from ortcore import RunOptions
from ortcore.errors import InvalidArgument
from ortcore.frontend import Array
from ortcore_serve.errors import Internal, RequestError, Unavailable
from ortcore_serve.models.runner import Runner
from ortcore_serve.options import MIB, ServerOptions
from ortcore_serve.statistics import Statistics

# An error is a result, not the future's exception, whose traceback would keep the tensors alive.
Outcome: TypeAlias = dict[str, Array] | RequestError

# Inputs and outputs together. A larger batch would be no quicker.
_MAX_BATCH_BYTES = 32 * MIB
# A call that costs less runs on the event loop, since a hand-off would be much of its time.
_QUICK_NS = 1_000_000
# After a call there that was not quick, so many times its cost pass before its size is tried again.
_WARY_TIMES = 100
# Threads start only when they are needed.
_MAX_THREADS = 1024
_MAX_MESSAGE = 1000
_CANNOT_RUN = "The cluster cannot run the model now. Try again later."


@dataclass(eq=False, slots=True)
class _Job:
    feed: Mapping[str, Array]
    size: int
    future: asyncio.Future[Outcome]
    arrived: int
    deadline: float
    rows: int = 1
    # Jobs with equal keys can be joined. One with None runs alone.
    key: Hashable = None


@dataclass(eq=False)
class _Batch:
    jobs: list[_Job]
    size: int
    began: int = field(default_factory=time.perf_counter_ns)
    run_options: RunOptions | None = None
    results: list[dict[str, Array]] | RequestError = field(default_factory=list)
    elapsed: int = 0
    # The thread's CPU time, which leaves out its waits for the GIL.
    cost: int = 0


class Scheduler:
    """Only `_execute` runs off the event loop's thread."""

    def __init__(self, runner: Runner, statistics: Statistics, options: ServerOptions) -> None:
        self._runner, self._statistics, self._options = runner, statistics, options
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "ortcore-model")
        self._concurrency = 1
        # In order of arrival, by their futures.
        self._queue: dict[asyncio.Future[Outcome], _Job] = {}
        self._running: set[_Batch] = set()
        self._is_due = False
        self._idle = asyncio.Event()
        # The bytes of the largest input that is known to be quick.
        self._quick_size = self._wary_until = -1
        self._calling_thread_only = RunOptions()
        self._calling_thread_only.add_run_config_entry("native.calling_thread_only", "1")
        # The last call's inputs and outputs, in bytes for each byte of input.
        self._growth = 1.0

    @property
    def queued(self) -> int:
        return len(self._queue)

    def set_concurrency(self, calls: int) -> None:
        """With 0, the model cannot run, and requests are refused."""
        self._concurrency = calls and (self._options.concurrency or calls)
        self._dispatch()

    def check_room(self) -> None:
        if not self._concurrency:
            raise Unavailable(_CANNOT_RUN)
        if len(self._queue) >= self._options.max_queue:
            self._dispatch()
        if len(self._queue) >= self._options.max_queue:
            raise Unavailable("The model's queue is full. Try again later.")

    async def submit(self, feed: Mapping[str, Array], size: int, timeout_us: int) -> Outcome:
        """Cancelling the caller drops its work."""
        now = time.perf_counter_ns()
        deadline = now + 1000 * timeout_us if timeout_us else math.inf
        job = _Job(feed, size, self._loop.create_future(), now, deadline)
        job.rows, job.key = self._runner.rows_and_key(feed)
        self._queue[job.future] = job
        if not self._is_due:  # Requests that have already arrived get to join this one.
            self._is_due = True
            self._loop.call_soon(self._dispatch)
        try:
            return await job.future
        except asyncio.CancelledError:
            self._drop(job)
            raise

    async def drain(self) -> None:
        """Return once all that was submitted has been answered. Submit nothing after it."""
        while self._queue or self._running:
            self._idle.clear()
            await self._idle.wait()
        self._threads.shutdown(wait=False)

    def _drop(self, job: _Job) -> None:
        self._queue.pop(job.future, None)
        for batch in self._running:
            if batch.run_options and all(each.future.done() for each in batch.jobs):
                batch.run_options.terminate = True

    def _dispatch(self) -> None:
        self._is_due = False
        while self._queue and not self._concurrency:
            if not (future := self._queue.popitem()[0]).done():
                future.set_result(Unavailable(_CANNOT_RUN))
        while self._queue and len(self._running) < self._concurrency:
            if (batch := self._take()) is None:
                continue
            if batch.size <= self._quick_size:
                self._run_here(batch)
            else:
                batch.run_options = RunOptions()
                self._running.add(batch)
                call = self._loop.run_in_executor(self._threads, self._execute, batch)
                call.add_done_callback(functools.partial(self._on_return, batch))
        if not self._queue and not self._running:
            self._idle.set()

    def _run_here(self, batch: _Batch) -> None:
        batch.run_options = self._calling_thread_only
        self._execute(batch)
        if batch.cost > _QUICK_NS:
            self._quick_size = batch.size // 2
            self._wary_until = time.perf_counter_ns() + _WARY_TIMES * batch.cost
        self._settle(batch)

    def _take(self) -> _Batch | None:
        """The oldest job, and those that can join it. None if nobody wants their answers."""
        first = next(iter(self._queue.values()))
        jobs = [first] if first.key is None else self._joinable(first)
        now = time.perf_counter_ns()
        for job in jobs:
            del self._queue[job.future]
            if now > job.deadline and not job.future.done():
                job.future.set_result(Unavailable("The request's timeout expired in the queue."))
        jobs = [job for job in jobs if not job.future.done()]
        return _Batch(jobs, sum(job.size for job in jobs)) if jobs else None

    def _joinable(self, first: _Job) -> list[_Job]:
        # The work is spread over the replicas that are free.
        share = math.ceil(len(self._queue) / (self._concurrency - len(self._running)))
        rows_left, bytes_left = self._options.max_batch_size, _MAX_BATCH_BYTES / self._growth
        jobs: list[_Job] = []
        for job in self._queue.values():
            if job.key == first.key:
                rows_left -= job.rows
                bytes_left -= job.size
                if jobs and (rows_left < 0 or bytes_left < 0 or len(jobs) == share):
                    break
                jobs.append(job)
        return jobs

    def _execute(self, batch: _Batch) -> None:
        began = time.thread_time_ns()
        try:
            batch.results = self._runner.run([job.feed for job in batch.jobs], batch.run_options)
        except Exception as error:
            batch.results = _for_client(error, self._runner)
        batch.cost = time.thread_time_ns() - began
        batch.elapsed = time.perf_counter_ns() - batch.began

    def _on_return(self, batch: _Batch, _: object) -> None:
        self._running.remove(batch)
        self._settle(batch)
        self._dispatch()

    def _settle(self, batch: _Batch) -> None:
        waiting = [job for job in batch.jobs if not job.future.done()]
        if not isinstance(batch.results, RequestError):
            self._learn(batch, batch.results)
            for job, outputs in zip(batch.jobs, batch.results):
                if not job.future.done():
                    job.future.set_result(outputs)
        elif len(batch.jobs) > 1:  # Each half runs again, until the bad requests are alone.
            halves = object(), object()
            for position, job in enumerate(waiting):
                job.key = halves[2 * position // len(waiting)]
            self._queue = {job.future: job for job in waiting} | self._queue
        elif waiting:
            waiting[0].future.set_result(batch.results)

    def _learn(self, batch: _Batch, results: list[dict[str, Array]]) -> None:
        statistics, first = self._statistics, batch.jobs[0]
        statistics.count_execution(sum(job.rows for job in batch.jobs), batch.elapsed)
        for job in batch.jobs:
            statistics.queue.add(batch.began - job.arrived)
            statistics.compute.add(batch.elapsed)
        if first.key is None:
            return
        self._growth = 1 + sum(array.nbytes for array in results[0].values()) / first.size
        if (
            self._runner.is_predictable
            and batch.cost <= _QUICK_NS
            and batch.began > self._wary_until
        ):
            self._quick_size = max(self._quick_size, batch.size)


def _for_client(error: Exception, runner: Runner) -> RequestError:
    """Only InvalidArgument speaks of the request alone. Other errors may name files or hosts."""
    if isinstance(error, RequestError):
        return type(error)(str(error))
    if isinstance(error, InvalidArgument):
        return RequestError(str(error)[:_MAX_MESSAGE])
    detail = "".join(traceback.format_exception(error))
    if not runner.health()[0]:
        return Unavailable(_CANNOT_RUN, detail)
    return Internal(f"The model failed ({type(error).__name__}).", detail)
