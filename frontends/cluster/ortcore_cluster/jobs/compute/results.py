"""A window's results: held as they come, in any order, and cut into shards in the rows' order."""

import contextlib
import mmap
import tempfile
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from ortcore.errors import warn
from ortcore.frontend import Array
from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.pandas_index import renamed_metadata
from ortcore_cluster.jobs.inputs.source import Rows
from ortcore_cluster.jobs.shards import ERROR, Notes, Shard

SHARD_BYTES = 32 * 10**6
# Before the name of an input's column, where a result has that name.
INPUT_PREFIX = "input_"


class _Part(NamedTuple):
    """Some columns for the rows of a batch: in memory, or at these bytes of the spill file."""

    rows: Array
    data: "pa.RecordBatch | slice"


class Results:
    """Rows are known by their positions in the window."""

    def __init__(
        self,
        rows: Rows,
        schema: pa.Schema,
        known_types: Mapping[str, pa.DataType],
        wanted: Sequence[range],
    ) -> None:
        """`schema` is that of the columns which pass through, and only `wanted` is written."""
        self._rows, self._schema, self._known_types = rows, schema, known_types
        self.errors: dict[int, str] = dict(rows.faults)
        self.truncated: set[int] = set()
        # Rows whose outcome may be another on a worker with more memory.
        self.provisional: set[int] = set()
        self._is_settled = np.zeros(rows.count, bool)
        self.settle(list(rows.faults))
        passing = sum(column.nbytes for column in rows.columns.values())
        self._sizes = np.full(rows.count, passing / max(rows.count, 1))
        self._parts: list[_Part] = []
        # By column: the rows for which a hook gave back the input's own values.
        self._echoes: dict[str, list[int]] = {}
        self._wanted = deque(wanted)
        self._files = contextlib.ExitStack()
        self._spill: IO[bytes] | None = None

    def wants(self, rows: Sequence[int]) -> bool:
        return any(at in span for span in self._wanted for at in rows)

    @property
    def settled(self) -> int:
        """How many rows are done, and wait to be written."""
        return sum(int(self._is_settled[span.start : span.stop].sum()) for span in self._wanted)

    def settle(self, rows: Sequence[int]) -> None:
        self._is_settled[list(rows)] = True

    def fail(self, at: int, message: str) -> None:
        self.errors[at] = message
        self.settle([at])

    def echo(self, name: str, rows: Sequence[int]) -> None:
        self._echoes.setdefault(name, []).extend(rows)

    def add(self, rows: Sequence[int], columns: Mapping[str, pa.Array]) -> None:
        """`rows` ascend. Results that wait for earlier rows go to disk beyond two shards' size."""
        if not columns:
            return
        batch = pa.record_batch(dict(columns))
        self._sizes[list(rows)] += batch.nbytes / len(rows)
        held = sum(part.data.nbytes for part in self._parts if not isinstance(part.data, slice))
        data = self._spilled(batch) if held > 2 * SHARD_BYTES else batch
        self._parts.append(_Part(np.array(rows), data))

    def _spilled(self, batch: pa.RecordBatch) -> slice:
        self._spill = self._spill or self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._spill.tell()
        with pa.ipc.new_stream(self._spill, batch.schema) as writer:
            writer.write_batch(batch)
        self._spill.flush()
        return slice(start, self._spill.tell())

    def _loaded(self, part: _Part) -> pa.RecordBatch:
        """A shard has a few of a spilled batch's rows, and only the pages of those are read."""
        if not isinstance(part.data, slice):
            return part.data
        assert self._spill is not None
        start = part.data.start - part.data.start % mmap.ALLOCATIONGRANULARITY
        length = part.data.stop - start
        mapped = mmap.mmap(self._spill.fileno(), length, offset=start, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapped)[part.data.start - start :]).read_next_batch()

    def shards(self, first: int) -> Iterator[Shard]:
        """Those that have become whole. `first` is the job's number for the window's first row."""
        while self._wanted:
            span = self._wanted[0]
            sizes = self._sizes[span.start : span.stop].cumsum()
            stop = span.start + max(int(sizes.searchsorted(SHARD_BYTES, "right")), 1)
            # The cut is final only when the size of the row after it is.
            if not self._is_settled[span.start : min(stop + 1, span.stop)].all():
                return
            self._wanted[0] = range(stop, span.stop)
            if not self._wanted[0]:
                self._wanted.popleft()
            rows = range(span.start, stop)
            table = self.table(rows)
            self._parts = [part for part in self._parts if part.rows[-1] >= stop]
            truncated = sum(at in rows for at in self.truncated)
            notes = Notes(truncated, provisional=not self.provisional.isdisjoint(rows))
            yield Shard.of(range(first + rows.start, first + rows.stop), table, notes)

    def table(self, rows: range) -> pa.Table:
        pieces: dict[str, list[tuple[Array, pa.Array]]] = {}
        for part in self._parts:
            start, stop = part.rows.searchsorted([rows.start, rows.stop])
            if start < stop:
                batch = self._loaded(part)[start:stop]
                for name, column in zip(batch.schema.names, batch.columns):
                    pieces.setdefault(name, []).append((part.rows[start:stop], column))
        for name in pieces.keys() & self._echoes.keys():
            echoed = np.array([at for at in self._echoes[name] if at in rows], int)
            pieces[name].insert(0, (echoed, self._rows.columns[name].take(echoed)))
        # The columns that a hook added before the model come first.
        names = [*(name for name in pieces if name not in self._known_types), *self._known_types]
        results = {name: self._column(name, pieces.get(name, ()), rows) for name in names}
        results[ERROR] = types.as_text(self.errors.get(at) for at in rows)
        return self._with_input(results, rows)

    def _column(self, name: str, pieces: Sequence[tuple[Array, pa.Array]], rows: range) -> pa.Array:
        """Null for a row that has an error. Of two values for a row, the later counts."""
        # For each row, the piece that has its value, and the value's place in that piece.
        owners, places = np.full(len(rows), -1), np.zeros(len(rows), int)
        for number, (positions, _) in enumerate(pieces):
            owners[positions - rows.start] = number
            places[positions - rows.start] = np.arange(len(positions))
        owners[[at - rows.start for at in self.errors if at in rows]] = -1
        used = np.unique(owners[owners >= 0])
        if not used.size:
            return pa.nulls(len(rows), self._known_types.get(name, pa.null()))
        columns = [pieces[number][1] for number in used]
        starts = np.cumsum([0, *map(len, columns)])
        order = pa.array(starts[used.searchsorted(owners)] + places, mask=owners < 0)
        joined = types.joined(columns)
        return joined if order == pa.array(np.arange(len(joined))) else joined.take(order)

    def _with_input(self, results: Mapping[str, pa.Array], rows: range) -> pa.Table:
        names = {name: _free_name(name, results, self._rows.columns) for name in self._schema.names}
        fields = [field.with_name(names[field.name]) for field in self._schema]
        fields += [pa.field(name, column.type) for name, column in results.items()]
        columns = [self._rows.columns[name][rows.start : rows.stop] for name in names]
        metadata = renamed_metadata(self._schema.metadata, names)
        return pa.table([*columns, *results.values()], schema=pa.schema(fields, metadata))

    def close(self) -> None:
        self._parts.clear()
        self._files.close()


def _free_name(name: str, results: Collection[str], inputs: Collection[str]) -> str:
    free = name
    while free in results or (free != name and free in inputs):
        free = INPUT_PREFIX + free
    if free != name:
        warn(f"The results have a column {name!r}, so the input's column of that name is {free!r}.")
    return free
