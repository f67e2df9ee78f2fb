"""Keeping a fleet busy with a job's rows, in bounded memory, until each succeeds or fails."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ortcore.errors import Fail
from ortcore.frontend import Value
from ortcore_cluster.calls import Lost
from ortcore_cluster.dispatch import Dispatcher, Ticket
from ortcore_cluster.jobs.dataset import Dataset
from ortcore_cluster.jobs.folder import OutputFolder
from ortcore_cluster.jobs.shard import Batch, Shard
from ortcore_cluster.jobs.signature import Signature

# A shard's limits. It is held in memory, and it is what an interruption loses.
SHARD_ROWS, SHARD_BYTES, SHARD_SECONDS = 4096, 32 * 2**20, 30
# If this many rows kill their workers before any succeeds, the rows are not the cause.
_MAX_CRASHES = 3


@dataclass
class NodeSummary:
    """A row counts for every node that ran a stage of it."""

    host: str
    name: str
    rows: int = 0
    batches: int = 0
    busy_seconds: float = 0


class Runner:
    def __init__(
        self,
        signature: Signature,
        dispatcher: Dispatcher,
        folder: OutputFolder,
        advance: Callable[[int], object],
    ) -> None:
        self._signature = signature
        self._dispatcher = dispatcher
        self._folder = folder
        self._advance = advance
        self._queue: deque[Batch] = deque()
        # Batches under which a replica died at every attempt. Each is retried alone.
        self._suspects: deque[Batch] = deque()
        self._in_flight: dict[Ticket, Batch] = {}
        self._is_isolating = False
        self._crashes = 0
        self._known_good: Mapping[str, Value] | None = None
        self._writer = ThreadPoolExecutor(1, "ortcore-writer")
        self._writing: Future[None] | None = None
        self._began = time.monotonic()
        self._rows_done = self._rows_failed = self._output_bytes = 0
        self.nodes: dict[str, NodeSummary] = {}

    def run(self, dataset: Dataset, missing: Sequence[range]) -> None:
        shards = self._shards(dataset, missing)
        with self._writer:
            while self._fill(shards):
                self._dispatcher.advance(self._in_flight)
                for ticket in [ticket for ticket in self._in_flight if ticket.done]:
                    self._settle(ticket, self._in_flight.pop(ticket))
            self._await_write()

    def _shards(self, dataset: Dataset, missing: Sequence[range]) -> Iterator[Shard]:
        blocks = dataset.blocks(missing[0].start)
        block = next(blocks)
        for gap in missing:
            start = gap.start
            while start < gap.stop:
                shard = Shard(self._signature, start)
                stop = min(gap.stop, start + self._shard_rows())
                while shard.stop < stop and shard.input_bytes < SHARD_BYTES:
                    while block.first + block.count <= shard.stop:
                        block = next(blocks)
                    shard.extend(block, stop)
                start = shard.stop
                yield shard

    def _shard_rows(self) -> int:
        """Shards start small, and grow as the size and cost of a row's results become known."""
        size, done = self._signature.batch_size, self._rows_done
        limits = [SHARD_ROWS, done or self._rows_failed]
        if done:
            limits.append(SHARD_BYTES * done // max(self._output_bytes, 1))
            limits.append(int(SHARD_SECONDS * done / (time.monotonic() - self._began + 1e-3)))
        return size * max(min(limits) // size, 1)

    def _fill(self, shards: Iterator[Shard]) -> bool:
        """Send what there is room for. False when all is done."""
        if self._in_flight and (self._suspects or self._is_isolating):
            return True
        self._is_isolating = bool(self._suspects)
        if self._is_isolating:
            batch = self._suspects.popleft()
            # A row is blamed only if it happens twice: a node may die at any time.
            self._send(batch, attempts=2 if len(batch.rows) == 1 else 1)
            return True
        while len(self._in_flight) < self._dispatcher.capacity():
            if self._queue:
                self._send(self._queue.popleft(), attempts=2)
            elif shard := next(shards, None):
                self._queue += shard.batches()
                self._count_failures(len(shard.rows) - shard.unsettled)
                self._write_if_settled(shard)
            else:
                break
        return bool(self._in_flight)

    def _send(self, batch: Batch, attempts: int) -> None:
        self._in_flight[self._dispatcher.submit(Ticket(batch.feed(), attempts))] = batch

    def _settle(self, ticket: Ticket, batch: Batch) -> None:
        if ticket.error is None:
            self._output_bytes += batch.succeed(ticket.outputs)
            self._rows_done += len(batch.rows)
            self._known_good = ticket.inputs
            self._advance(len(batch.rows))
            self._credit(ticket, len(batch.rows))
        elif not isinstance(ticket.error, Lost):
            halves = batch.fail(ticket.error)
            self._queue.extendleft(halves)
            self._count_failures(0 if halves else 1)
        elif not self._is_isolating:
            self._suspects.append(batch)
        elif halves := batch.fail(Fail(f"The row killed its worker twice. {ticket.error}")):
            self._suspects += halves
        else:
            if not self._workers_are_sound():
                raise Fail(f"Workers die whichever rows they are given. {ticket.error}")
            self._count_failures(1)
        self._write_if_settled(batch.shard)

    def _workers_are_sound(self) -> bool:
        """Before a row is blamed, see that a batch which worked once still does."""
        if self._known_good is None:
            self._crashes += 1
            return self._crashes < _MAX_CRASHES
        return self._dispatcher.complete(Ticket(self._known_good, attempts=2)).error is None

    def _count_failures(self, rows: int) -> None:
        self._rows_failed += rows
        self._advance(rows)

    def _credit(self, ticket: Ticket, rows: int) -> None:
        for host in ticket.pipeline.replica.hosts if ticket.pipeline else ():
            node = self.nodes.setdefault(host.node, NodeSummary(host.node, host.name))
            node.rows += rows
            node.batches += 1
            node.busy_seconds += ticket.seconds[host]

    def _write_if_settled(self, shard: Shard) -> None:
        """On another thread, so that the workers are fed meanwhile; but one at a time."""
        if not shard.unsettled:
            self._await_write()
            self._writing = self._writer.submit(
                lambda: self._folder.write(shard.first, shard.table())
            )
        elif self._writing and self._writing.done():
            self._await_write()

    def _await_write(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
