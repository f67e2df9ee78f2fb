"""A worker's side of a job: the tasks that it takes, and the steps in which it does them."""

import contextlib
import secrets
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.jobs.compute.results import Results
from ortcore_cluster.jobs.compute.stages import RunModel
from ortcore_cluster.jobs.compute.window import Call, Window
from ortcore_cluster.jobs.inputs.reader import Piece, Reader
from ortcore_cluster.jobs.inputs.source import Request, Rows
from ortcore_cluster.jobs.shards import Shard
from ortcore_cluster.jobs.storage import Location


class Setup(NamedTuple):
    """What is the same for all of a job's tasks."""

    plan: Plan
    request: Request
    # Of the columns that pass through.
    schema: pa.Schema
    # Where shards wait for the driver to give them their names.
    staging: Location


class Task(NamedTuple):
    """One window."""

    first: int
    # Its rows, or where to read them.
    source: Rows | Sequence[Piece]
    # The rows to write, by position in the window.
    wanted: Sequence[range]
    fatal: Collection[Call] = ()


@dataclass
class Step:
    """What a worker did between two calls from the driver."""

    shards: list[Shard] = field(default_factory=list)
    # Rows that are done, and in no shard yet.
    settled: int = 0
    batches: int = 0
    seconds: float = 0
    # The call that the next step begins with, if it begins with one.
    next_call: Call | None = None


class TaskRunner:
    """The driver asks for each step, so a worker stops soon after it is given up or left alone."""

    def __init__(self, setup: Setup, run: RunModel) -> None:
        self._setup, self._run = setup, run
        self._reader = Reader(setup.request, setup.schema)
        self._events: Generator[Call | Shard, None, None] = self._work(())
        self._step = Step()
        self._can_write = True
        for hook in filter(None, (setup.plan.recipe.before, setup.plan.recipe.after)):
            hook.load()

    def step(self, tasks: Sequence[Task] | None, seconds: float) -> Step:
        """Begin these tasks, or go on with the last. Stops at the first call after `seconds`."""
        if tasks is not None:
            self._events.close()
            self._events = self._work(tasks)
        self._step = step = Step(settled=self._step.settled)
        start = time.perf_counter()
        for event in self._events:
            if isinstance(event, Shard):
                step.shards.append(event)
                if event.data is not None:
                    break
            elif time.perf_counter() - start >= seconds:
                step.next_call = event
                break
        step.seconds = time.perf_counter() - start
        return step

    def _work(self, tasks: Sequence[Task]) -> Generator[Call | Shard, None, None]:
        plan = self._setup.plan
        for task in tasks:
            rows = task.source if isinstance(task.source, Rows) else self._reader.read(task.source)
            results = Results(rows, self._setup.schema, plan.outputs.types, task.wanted)
            with contextlib.closing(results):
                yield from self._window(
                    task, Window(plan, self._run, rows, results, task.fatal), results
                )

    def _window(self, task: Task, window: Window, results: Results) -> Iterator[Call | Shard]:
        for call in window.calls():
            self._step.batches, window.batches = self._step.batches + window.batches, 0
            self._step.settled = results.settled
            if call:
                yield call
                continue
            for shard in results.shards(task.first):
                self._step.settled = results.settled
                yield self._staged(shard)

    def _staged(self, shard: Shard) -> Shard:
        """If this node cannot write it, the driver gets it, and meets any fault of the disk's."""
        if self._can_write:
            name = secrets.token_hex(8)
            try:
                (self._setup.staging / name).write(shard.data)
                return replace(shard, data=None, staged=name)
            except OSError:
                self._can_write = False
        return shard
