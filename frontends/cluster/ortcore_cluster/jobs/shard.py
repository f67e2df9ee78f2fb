"""A shard: the consecutive rows of one output file, with their inputs and results."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ortcore.errors import warn
from ortcore.frontend import total_bytes
from ortcore_cluster.jobs.columns import joined, writable
from ortcore_cluster.jobs.signature import ERROR, Row, Signature
from ortcore_cluster.jobs.source import Block


class Shard:
    def __init__(self, signature: Signature, first: int) -> None:
        self.signature = signature
        self.first = first
        self.rows: list[Row] = []
        self.errors: list[str | None] = []
        self.results: dict[str, list[Any]] = {name: [] for name in signature.outputs}
        # The rows that have neither results nor an error yet.
        self.unsettled = 0
        self.input_bytes = 0
        self._others: list[tuple[int, Mapping[str, pa.Array]]] = []

    @property
    def stop(self) -> int:
        return self.first + len(self.rows)

    def extend(self, block: Block, stop: int) -> None:
        """Add the block's rows from this shard's end up to row `stop`."""
        span = range(self.stop - block.first, min(stop - block.first, block.count))
        for at in span:
            row = block.faults.get(at) or self.signature.row([cells[at] for cells in block.cells])
            self.rows.append(row)
            self.errors.append(row if isinstance(row, str) else None)
            if not isinstance(row, str):
                self.unsettled += 1
                self.input_bytes += sum([cell.nbytes for cell in row])
        for values in self.results.values():
            values += [None] * len(span)
        others = {name: column[span.start : span.stop] for name, column in block.others.items()}
        self._others.append((len(span), others))
        self.input_bytes += sum(column.nbytes for column in others.values())

    def batches(self) -> list["Batch"]:
        """The good rows, with those of one shape together."""
        groups: dict[object, list[int]] = {}
        for at, row in enumerate(self.rows):
            if not isinstance(row, str):
                groups.setdefault(tuple([cell.shape for cell in row]), []).append(at)
        size = self.signature.batch_size
        return [
            Batch(self, rows[start : start + size])
            for rows in groups.values()
            for start in range(0, len(rows), size)
        ]

    def table(self) -> pa.Table:
        columns = {}
        names = dict.fromkeys(name for _, others in self._others for name in others)
        for name in names:
            pieces = [o[name] if name in o else pa.nulls(count) for count, o in self._others]
            free = name
            while free in (ERROR, *self.results) or (free != name and free in names):
                free = f"input_{free}"
            if free != name:
                _warn_of_renaming(name, free)
            columns[free] = joined(pieces)
        columns.update({name: self.signature.column(name, v) for name, v in self.results.items()})
        columns[ERROR] = pa.array([error and writable(error) for error in self.errors], pa.string())
        return pa.table(columns)


class Batch(NamedTuple):
    shard: Shard
    # Positions in the shard.
    rows: Sequence[int]

    def feed(self) -> dict[str, Any]:
        return self.shard.signature.feed([self.shard.rows[at] for at in self.rows])

    def succeed(self, outputs: Mapping[str, Any]) -> int:
        """Record the results, and give their size in bytes."""
        shard = self.shard
        for name, values in shard.signature.split(outputs, len(self.rows)).items():
            for at, value in zip(self.rows, values):
                shard.results[name][at] = value
        shard.unsettled -= len(self.rows)
        return sum(total_bytes(outputs[name]) for name in shard.results)

    def fail(self, error: Exception) -> list["Batch"]:
        """The halves to try instead. A row gets an error only when it has failed alone."""
        if len(self.rows) > 1:
            middle = len(self.rows) // 2
            return [Batch(self.shard, self.rows[:middle]), Batch(self.shard, self.rows[middle:])]
        self.shard.errors[self.rows[0]] = str(error) or type(error).__name__
        self.shard.unsettled -= 1
        return []


@functools.cache
def _warn_of_renaming(name: str, free: str) -> None:
    warn(f"The results have a column {name!r}, so the input's column of that name is {free!r}.")
