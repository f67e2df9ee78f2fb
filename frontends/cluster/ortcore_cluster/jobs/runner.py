"""Keeping a crew busy with a job's windows, until each row is in a shard."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ortcore.errors import Fail
from ortcore_cluster.calls import Lost
from ortcore_cluster.jobs.compute.window import Call
from ortcore_cluster.jobs.crew import Crew
from ortcore_cluster.jobs.folder import OutputFolder
from ortcore_cluster.jobs.inputs.dataset import Dataset
from ortcore_cluster.jobs.inputs.reader import Reader
from ortcore_cluster.jobs.inputs.scan import Unseen
from ortcore_cluster.jobs.schedule import Schedule, Todo
from ortcore_cluster.jobs.tasks import Step, Task
from ortcore_cluster.pipeline import Worker

# A worker's steps last as long as the job has, within these limits: results show early, and later
# the driver has little to do. Steps are longer still where it would get too many calls.
_MIN_STEP_SECONDS, _MAX_STEP_SECONDS = 2, 10
_MAX_CALLS_PER_SECOND = 40
# A worker gets at most this many times its last number of windows, which may have been easy ones.
_MAX_GROWTH = 16
# Windows that take less than this together are not worth sharing out.
_TAIL_SECONDS = 1
# A node may die at any time. A window that loses this many workers is run call by call.
_LOSSES_BY_CHANCE = 2
# If this many rows kill their workers while no batch succeeds, the rows are not the cause.
_MAX_BLAMED = 3


@dataclass
class NodeSummary:
    """A row counts for every node that ran a stage of it."""

    host: str
    name: str
    rows: int = 0
    batches: int = 0
    busy_seconds: float = 0
    # Whether the driver had to read or write for it.
    relayed: bool = False


@dataclass
class _Assignment:
    """The windows that a worker has in hand."""

    windows: deque[Todo]
    is_careful: bool
    seconds: float = 0
    settled: int = 0
    next_call: Call | None = None
    count: int = field(init=False)

    def __post_init__(self) -> None:
        self.count = len(self.windows)


class Runner:
    def __init__(
        self,
        dataset: Dataset,
        crew: Crew,
        folder: OutputFolder,
        windows: Sequence[Todo],
        advance: Callable[[int], object],
    ) -> None:
        self._dataset, self._crew, self._folder, self._advance = dataset, crew, folder, advance
        self._schedule = Schedule(windows)
        self._suspects: deque[Todo] = deque()
        self._busy: dict[Worker, _Assignment] = {}
        # Each worker's last assignment, which shows its pace.
        self._finished: dict[Worker, _Assignment] = {}
        # The nodes that do not see the input, for which this process reads.
        self._blind: set[str] = set()
        self._reader = Reader(dataset.request, dataset.schema)
        self._blamed = 0
        self._has_shown_error = False
        # When the first window was handed out.
        self.began = 0.0
        self.nodes: dict[str, NodeSummary] = {}

    def run(self) -> None:
        with contextlib.closing(self._reader):
            while self._schedule.left or self._suspects or self._busy:
                self._assign(self._crew.workers())
                for worker, answer in self._crew.answers():
                    if isinstance(answer, Step):
                        self._take_step(worker, answer)
                    else:
                        self._take_back(worker, answer)

    @property
    def _step_seconds(self) -> float:
        age = time.perf_counter() - self.began
        longest = max(_MAX_STEP_SECONDS, len(self._busy) / _MAX_CALLS_PER_SECOND)
        return min(max(age, _MIN_STEP_SECONDS), longest)

    def _windows_in(self, worker: Worker, seconds: float) -> int:
        """How many the worker can be trusted to do in that time."""
        if not (last := self._finished.get(worker)):
            return 1
        fitting = int(0.9 * last.count * seconds / (last.seconds + 1e-3))
        return max(1, min(_MAX_GROWTH * last.count, fitting))

    def _assign(self, workers: Sequence[Worker]) -> None:
        for worker in (worker for worker in workers if worker not in self._busy):
            # A death can be blamed on a call only if its replica was doing nothing else.
            mates = [self._busy[mate] for mate in worker.pipeline.workers if mate in self._busy]
            if self._suspects and not mates:
                self._begin(worker, _Assignment(deque([self._suspects.popleft()]), True))
            elif not self._suspects and not any(mate.is_careful for mate in mates):
                is_blind = worker.host.node in self._blind
                most = 1 if is_blind else self._windows_in(worker, self._step_seconds)
                least = self._windows_in(worker, _TAIL_SECONDS)
                if windows := self._schedule.take(self if is_blind else worker, least, most):
                    self._begin(worker, _Assignment(deque(windows), False))

    def _begin(self, worker: Worker, assignment: _Assignment) -> None:
        self._busy[worker] = assignment
        self.began = self.began or time.perf_counter()
        self._send(worker, [self._task(worker, todo) for todo in assignment.windows])

    def _send(self, worker: Worker, tasks: Sequence[Task] | None) -> None:
        self._crew.send(worker, tasks, 0 if self._busy[worker].is_careful else self._step_seconds)

    def _task(self, worker: Worker, todo: Todo) -> Task:
        first, pieces = todo.rows.start, self._dataset.pieces(todo.rows)
        source = self._reader.read(pieces) if worker.host.node in self._blind else pieces
        wanted = [range(gap.start - first, gap.stop - first) for gap in todo.missing]
        fatal = [call for call, deaths in todo.deaths.items() if call and _is_fatal(call, deaths)]
        return Task(first, source, wanted, fatal)

    def _take_step(self, worker: Worker, step: Step) -> None:
        assignment = self._busy[worker]
        for shard in step.shards:
            assignment.windows[0].done(shard.rows)
            if not assignment.windows[0].missing:
                assignment.windows.popleft()
        rows = sum(len(shard.rows) for shard in step.shards)
        self._advance(rows + step.settled - assignment.settled)
        assignment.settled, assignment.next_call = step.settled, step.next_call
        assignment.seconds += step.seconds
        self._blamed = 0 if step.batches else self._blamed
        if assignment.windows:
            self._send(worker, None)
        else:
            self._finished[worker] = self._busy.pop(worker)
        self._folder.commit(step.shards)
        self._credit(worker, step, rows)
        self._show_first_error(step)

    def _take_back(self, worker: Worker, error: Lost | Unseen) -> None:
        assignment = self._busy.pop(worker)
        self._advance(-assignment.settled)
        self._schedule.release(worker)
        if isinstance(error, Unseen):
            self._blind.add(worker.host.node)
        else:
            for todo in assignment.windows:
                todo.losses += 1
            if assignment.is_careful:
                self._blame(assignment.windows[0], assignment.next_call, error)
        self._suspects += (t for t in assignment.windows if t.losses >= _LOSSES_BY_CHANCE)
        self._schedule.put_back(t for t in assignment.windows if t.losses < _LOSSES_BY_CHANCE)

    def _blame(self, todo: Todo, call: Call | None, error: Lost) -> None:
        todo.deaths[call] += 1
        self._blamed += call is None or (len(call.rows) == 1 and _is_fatal(call, todo.deaths[call]))
        if self._blamed >= _MAX_BLAMED or todo.deaths[None] >= _MAX_BLAMED:
            raise Fail(f"Workers die whichever rows they are given. {error}")

    def _credit(self, worker: Worker, step: Step, rows: int) -> None:
        for host in dict.fromkeys(worker.pipeline.replica.hosts):
            node = self.nodes.setdefault(host.node, NodeSummary(host.node, host.name))
            node.rows += rows
            node.batches += step.batches
        node = self.nodes[worker.host.node]
        node.busy_seconds += step.seconds
        node.relayed |= node.host in self._blind or any(not shard.staged for shard in step.shards)

    def _show_first_error(self, step: Step) -> None:
        """A mistake that fails every row should show before the job has run for hours."""
        for shard in step.shards:
            if shard.errors and not self._has_shown_error:
                self._has_shown_error = True
                logging.getLogger("ortcore").warning(
                    "Some rows have errors. The first: %s", shard.first_error
                )


def _is_fatal(call: Call, deaths: int) -> bool:
    """A batch is halved at once, and a row is blamed only the second time."""
    return deaths >= (2 if len(call.rows) == 1 else 1)
