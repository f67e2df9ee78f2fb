"""Reading Parquet and Arrow IPC."""

import json
import mmap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.columns import cells_of
from ortcore_cluster.jobs.inputs.pandas_index import PANDAS
from ortcore_cluster.jobs.inputs.source import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    Contents,
    Mark,
    Request,
    Rows,
    Source,
)
from ortcore_cluster.jobs.storage import Location

_FIRST_CHUNK_ROWS = 4
# Rows of numbers alone all have one size, so more of them can be read at a time.
_FIXED_CHUNK_ROWS = 4096
_IPC_FILE_MAGIC = b"ARROW1"


class TableSource(Source):
    """A format whose chunks are Arrow's record batches."""

    schema: pa.Schema

    def check_schema(self, schema: pa.Schema, *, has_rows: bool) -> None:
        self.schema = schema
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise self.fault(f"has more than one column named {min(repeated)!r}")
        self.find_columns(schema.names, has_rows=has_rows)

    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        fields = [self._storable(field) for field in self.schema if self.passes(field.name)]
        pandas = (self.schema.metadata or {}).get(PANDAS)
        contents = Contents(pa.schema(fields), pandas=json.loads(pandas) if pandas else None)
        categorical = [field.name for field in fields if "dictionary" in str(field.type)]
        last: dict[tuple[str, int], pa.Array] = {}
        for chunk in chunks:
            for name in categorical:
                for at, array in enumerate(types.dictionaries(chunk.data[name])):
                    width = array.type.index_type.bit_width
                    if width < 32 and array.dictionary != last.get((name, at)):
                        last[name, at] = array.dictionary
                        seen, _ = contents.categories.setdefault(
                            name, (set(), 2 ** (width - 1) - 1)
                        )
                        seen.update(map(str, array.dictionary.to_pylist()))
        return contents

    def _storable(self, field: pa.Field) -> pa.Field:
        if pa.types.is_run_end_encoded(field.type):
            field = field.with_type(field.type.value_type)
        try:
            pq.ParquetWriter(sink := pa.BufferOutputStream(), pa.schema([field])).close()
            pq.read_schema(pa.BufferReader(sink.getvalue()))
        except (pa.ArrowException, OSError) as error:
            raise self.fault(
                f"has the column {field.name!r}, whose type Parquet cannot hold: {error}"
            ) from None
        return field

    def decode(self, data: pa.RecordBatch, as_text: Collection[str]) -> Rows:
        plain = {
            name: pc.run_end_decode(column) if pa.types.is_run_end_encoded(column.type) else column
            for name, column in zip(data.schema.names, data.columns)
        }
        cells = {wanted: cells_of(plain[name]) for wanted, name in self.read.items()}
        return Rows(len(data), cells, {n: c for n, c in plain.items() if self.passes(n)})


def _size(batch: pa.RecordBatch) -> int:
    """Without the categories, which all of a file's batches share."""
    arrays = (c.indices if isinstance(c, pa.DictionaryArray) else c for c in batch.columns)
    return sum(array.nbytes for array in arrays)


def _next_rows(batch: pa.RecordBatch, size: int, most: int) -> int:
    """Sizes in a file say little about rows that repeat a few values, so chunks grow by steps."""
    return max(1, min(most, 4 * len(batch), len(batch) * CHUNK_BYTES // max(size, 1)))


def _most_rows(schema: pa.Schema) -> int:
    kinds = (kind.index_type if pa.types.is_dictionary(kind) else kind for kind in schema.types)
    return _FIXED_CHUNK_ROWS if all(map(pa.types.is_primitive, kinds)) else CHUNK_ROWS


class ParquetSource(TableSource):
    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        self._stream = file.open()
        self._unit = contents.settings if contents else "us"
        self._parquet = self._open(self._unit)
        self.check_schema(
            self._parquet.schema_arrow, has_rows=bool(self._parquet.metadata.num_rows)
        )

    def _open(self, int96_unit: str) -> pq.ParquetFile:
        # Without the buffer a whole row group is read at once, and that may be the whole file.
        options = {"buffer_size": CHUNK_BYTES // 4, "pre_buffer": False}
        return pq.ParquetFile(self._stream, coerce_int96_timestamp_unit=int96_unit, **options)

    def _has_int96_nanoseconds(self) -> bool:
        """Spark's INT96 has dates that nanoseconds cannot reach, and Impala's has nanoseconds."""
        columns = (self._parquet.schema.column(at) for at in range(len(self._parquet.schema)))
        paths = [column.path for column in columns if column.physical_type == "INT96"]
        for path in paths:
            readers = (self._open(unit).iter_batches(columns=[path]) for unit in ("us", "ns"))
            for coarse, fine in zip(*readers):
                # Both sides overflow alike.
                if (_ticks(coarse.column(0)) * 1000 != _ticks(fine.column(0))).any():
                    return True
        return False

    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        if self._has_int96_nanoseconds():
            self._unit = "ns"
            self._parquet = self._open(self._unit)
            self.schema = self._parquet.schema_arrow
        contents = super().describe(chunks)
        contents.settings = self._unit
        return contents

    def chunks(self, mark: Mark) -> Iterator[Chunk]:
        first, most = mark.row, _most_rows(self.schema)
        for group in range(mark.position or 0, self._parquet.num_row_groups):
            mark = Mark(first, group)
            for batch in self._parquet.iter_batches(_FIRST_CHUNK_ROWS, [group], use_threads=False):
                size = _size(batch)
                self._parquet.reader.set_batch_size(_next_rows(batch, size, most))
                yield Chunk(first, batch, size, mark)
                first += len(batch)

    def close(self) -> None:
        self._stream.close()


def _ticks(column: pa.Array) -> Any:
    while pa.types.is_nested(column.type):
        column = column.field(-1) if isinstance(column, pa.StructArray) else column.values
    return np.asarray(column.cast(pa.int64()).fill_null(0))


class IpcSource(TableSource):
    """Both the file format, which is also Feather, and the stream format."""

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        self._stream = self._open()
        self._is_indexed = self._stream.read(len(_IPC_FILE_MAGIC)) == _IPC_FILE_MAGIC
        self.check_schema(self._reader().schema, has_rows=True)

    def _open(self) -> pa.NativeFile:
        """A record batch may be the whole file. Mapped, it is read only as it is used."""
        if not self.file.is_local:
            return self.file.open()
        with open(self.file.path, "rb") as file:
            return pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _reader(self) -> Any:
        self._stream.seek(0)
        return (pa.ipc.open_file if self._is_indexed else pa.ipc.open_stream)(self._stream)

    def chunks(self, mark: Mark) -> Iterator[Chunk]:
        reader, first, most = self._reader(), mark.row, _most_rows(self.schema)
        start, batches = mark.position or 0, reader
        if self._is_indexed:
            batches = map(reader.get_batch, range(start, reader.num_record_batches))
        for number, whole in enumerate(batches, start):
            if self.contents is None:  # The format trusts its offsets.
                whole.validate(full=True)
            mark = Mark(first, number) if self._is_indexed else mark
            at, count = 0, _FIRST_CHUNK_ROWS
            while len(batch := whole.slice(at, count)):
                size = _size(batch)
                yield Chunk(first + at, batch, size, mark)
                at, count = at + len(batch), _next_rows(batch, size, most)
            first += len(whole)

    def close(self) -> None:
        self._stream.close()
