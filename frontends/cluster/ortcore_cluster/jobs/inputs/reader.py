"""Reading any range of a job's rows, on a worker or on the driver."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.columns import Cells
from ortcore_cluster.jobs.inputs.discovery import FoundFile
from ortcore_cluster.jobs.inputs.formats import reading
from ortcore_cluster.jobs.inputs.numbers import Numbers
from ortcore_cluster.jobs.inputs.pandas_index import RangeIndex, index_column
from ortcore_cluster.jobs.inputs.scan import check_unchanged, open_source
from ortcore_cluster.jobs.inputs.source import Chunk, Contents, Mark, Request, Rows, Source

# A shard repeats its columns' categories. Beyond this many, it has only those that it uses.
_MAX_SPARE_CATEGORIES = 4096


@dataclass(frozen=True)
class InputFile:
    found: FoundFile
    contents: Contents
    # The data set's names for the columns that the file spells otherwise.
    renamed: Mapping[str, str]
    # Where that is to become a column.
    index: RangeIndex | None


class Piece(NamedTuple):
    """Some of a file's rows, and a place to start reading for them."""

    file: InputFile
    rows: range
    mark: Mark


class Reader:
    """Keeps its last file open, as the next rows usually follow the last ones."""

    def __init__(self, request: Request, schema: pa.Schema) -> None:
        self._request = request
        self._schema = schema
        self._file: InputFile | None = None
        self._source: Source | None = None
        self._chunks: Iterator[Chunk] = iter(())
        self._chunk: Chunk | None = None

    def read(self, pieces: Sequence[Piece]) -> Rows:
        try:
            parts = [part for piece in pieces for part in self._parts(piece)]
        except BaseException:
            self.close()
            raise
        starts = itertools.accumulate((part.count for part in parts), initial=0)
        return Rows(
            sum(part.count for part in parts),
            {
                name: _joined_cells([part.cells.get(name, [None] * part.count) for part in parts])
                for name in self._request.read
                if any(name in part.cells for part in parts)
            },
            {field.name: _joined_column(field, parts) for field in self._schema},
            {start + at: f for start, part in zip(starts, parts) for at, f in part.faults.items()},
        )

    def _parts(self, piece: Piece) -> list[Rows]:
        file, start, parts = piece.file, piece.rows.start, []
        if self._source is None or self._file is None or self._file.found != file.found:
            self.close()
            self._source, self._file = open_source(file.found, self._request, file.contents), file
        as_text = {
            name
            for name in file.contents.schema.names
            if self._schema.field(file.renamed.get(name, name)).type == types.TEXT
        }
        try:
            with reading(file.found.location):
                while start < piece.rows.stop:
                    chunk = self._chunk_with(start, piece.mark)
                    data = chunk.data[start - chunk.first : piece.rows.stop - chunk.first]
                    rows = self._source.decode(data, as_text)
                    parts.append(self._completed(rows, file, range(start, start + rows.count)))
                    start += rows.count
        finally:
            check_unchanged(file.found)
        return parts

    def _chunk_with(self, row: int, mark: Mark) -> Chunk:
        assert self._source is not None
        chunk = self._chunk
        if chunk is None or row < chunk.first or mark.row > chunk.first + len(chunk.data):
            self._chunks = self._source.chunks(mark)
            chunk = None
        while chunk is None or row >= chunk.first + len(chunk.data):
            if (chunk := next(self._chunks, None)) is None:
                raise EOFError("it ends early")
        self._chunk = chunk
        return chunk

    def _completed(self, rows: Rows, file: InputFile, numbers: range) -> Rows:
        """With the data set's names, and the columns that are not among the file's own."""
        columns = {file.renamed.get(name, name): column for name, column in rows.columns.items()}
        cells = dict(rows.cells)
        for key, text in file.found.partition.items():
            if key in self._request.read:
                is_number = key in self._request.numeric
                value = Numbers(decimal_comma=False).parse(text) if is_number else text
                cells[key] = [value] * rows.count
            if key in self._schema.names and key not in columns:
                column = pa.repeat(pa.scalar(text, types.TEXT), rows.count)
                is_integer = pa.types.is_integer(self._schema.field(key).type)
                columns[key] = column.cast(pa.int64()) if is_integer else column
        if file.index:
            columns[file.index.column] = index_column(file.index, numbers)
        return Rows(rows.count, cells, columns, rows.faults)

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
        self._source = self._file = self._chunk = None
        self._chunks = iter(())


def _joined_cells(parts: Sequence[Cells]) -> Cells:
    layouts = {(p.dtype, p.shape[1:]) if isinstance(p, np.ndarray) else None for p in parts}
    if len(layouts) == 1 and None not in layouts:
        return np.concatenate(parts)
    return [cell for part in parts for cell in part]


def _joined_column(field: pa.Field, parts: Sequence[Rows]) -> pa.Array:
    pieces = (part.columns.get(field.name, pa.nulls(part.count)) for part in parts)
    column = pa.concat_arrays([types.converted(piece, field.type) for piece in pieces])
    if isinstance(column, pa.DictionaryArray) and len(column.dictionary) > _MAX_SPARE_CATEGORIES:
        used = column.indices.unique().drop_null().sort()
        codes = pc.index_in(column.indices, used).cast(field.type.index_type)
        categories = column.dictionary.take(used)
        return pa.DictionaryArray.from_arrays(codes, categories, ordered=field.type.ordered)
    return column
