"""Reading Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ortcore_cluster.jobs.columns import cells_of
from ortcore_cluster.jobs.source import Block, Source, block_rows


def block_of(batch: pa.RecordBatch, inputs: Sequence[str], first: int = 0) -> Block:
    others = {name: batch[name] for name in batch.schema.names if name not in inputs}
    return Block(first, batch.num_rows, [cells_of(batch[name]) for name in inputs], others)


class ParquetSource(Source):
    def __init__(self, path: Path, inputs: Sequence[str]) -> None:
        super().__init__(path, inputs)
        with self._open() as file:
            self.rows = file.metadata.num_rows
            names = file.schema_arrow.names
        if repeated := {name for name in names if names.count(name) > 1}:
            raise self.fault(f"has more than one column named {min(repeated)!r}")
        if self.rows:
            self.require_inputs(names)

    def _open(self) -> pq.ParquetFile:
        try:
            # Without these a whole row group is read at once, and that may be the whole file.
            return pq.ParquetFile(self.path, buffer_size=2**18, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise self.fault(f"cannot be read as Parquet: {str(error).rstrip('.')}") from None

    def blocks(self, start: int) -> Iterator[Block]:
        first = 0
        with self._open() as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                if first + group.num_rows <= start or not group.num_rows:
                    first += group.num_rows
                    continue
                for batch in self._batches(file, number):
                    if first + batch.num_rows > start:
                        yield block_of(batch, self.inputs, first)
                    first += batch.num_rows

    def _batches(self, file: pq.ParquetFile, number: int) -> Iterator[pa.RecordBatch]:
        group = file.metadata.row_group(number)
        # Encoded sizes say little about columns that repeat a few values.
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        size = block_rows(max(group.total_byte_size, 8 * values) / group.num_rows)
        try:
            yield from file.iter_batches(size, [number], use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise self.fault(f"is damaged in row group {number}: {error}") from None
