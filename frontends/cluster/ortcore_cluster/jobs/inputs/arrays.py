"""Reading .npy and .npz, a few rows at a time. A row is an entry along the first axis."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ortcore.frontend import Array
from ortcore_cluster.jobs.columns import tensor_column
from ortcore_cluster.jobs.inputs.source import (
    CHUNK_BYTES,
    Chunk,
    Contents,
    Mark,
    Request,
    Rows,
    Source,
)
from ortcore_cluster.jobs.storage import Location
from ortcore_cluster.jobs.types import MISFIT

# The name that `numpy.savez` gives an array that has none.
_UNNAMED = "arr_0"
_CHUNK_ROWS = 4096


class _Stream:
    """An array in a file. It is read, not mapped: mapped pages would count as memory in use."""

    def __init__(self, file: IO[bytes], stack: contextlib.ExitStack) -> None:
        self._file, self._stack = file, stack
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are not safe to load. Save rows of unequal "
                "shape as Parquet or JSON Lines"
            )
        self._offset = file.tell()
        self._copy: IO[bytes] | None = None

    def read(self, start: int, stop: int) -> Array:
        if self._is_fortran:
            mapped = np.memmap(self._local_copy(), self.dtype, "r", 0, self.shape, "F")
            return np.array(mapped[start:stop], order="C")
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._offset + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        if len(data) != (stop - start) * row_bytes:
            raise ValueError("it ends early")
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    def _local_copy(self) -> IO[bytes]:
        """A row of a Fortran-ordered array is spread over all of it."""
        if self._copy is None:
            self._copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self._file, self._copy, CHUNK_BYTES)
            self._copy.flush()
        return self._copy


class ArraySource(Source):
    """Each array is a column, and so is each field of a structured one."""

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        self._stack = contextlib.ExitStack()
        self._streams = {name: _Stream(member, self._stack) for name, member in self._members()}
        lengths = {stream.shape[0] if stream.shape else None for stream in self._streams.values()}
        if None in lengths or len(lengths) > 1:
            shapes = ", ".join(f"{name} {list(s.shape)}" for name, s in self._streams.items())
            raise self.fault(f"must have one entry for each row in every array: it has {shapes}")
        self._count = next(iter(lengths), 0) or 0
        self._dtype = np.dtype(self._fields())
        self.find_columns(self._dtype.names or (), has_rows=bool(self._count))

    def _members(self) -> list[tuple[str, IO[bytes]]]:
        stream = self._stack.enter_context(self.file.open())
        if self.file.name.lower().endswith(".npy"):
            return [(_UNNAMED, stream)]
        archive = self._stack.enter_context(zipfile.ZipFile(stream))
        return [
            (name.removesuffix(".npy"), self._stack.enter_context(archive.open(name)))
            for name in archive.namelist()
        ]

    def _fields(self) -> list[tuple[str, np.dtype[np.generic], tuple[int, ...]]]:
        """Of a structured type that holds one row of all the arrays."""
        if [*self._streams] == [_UNNAMED] and not self._streams[_UNNAMED].dtype.names:
            if len(self.request.read) == 1:
                self._streams = {self.request.read[0]: self._streams[_UNNAMED]}
            elif self.request.is_required:
                raise self.fault(
                    f"holds one array, and the job reads the columns {list(self.request.read)}. "
                    "Save them together by name, with numpy.savez"
                )
        return [
            (field, stream.dtype[field] if stream.dtype.names else stream.dtype, stream.shape[1:])
            for name, stream in self._streams.items()
            for field in stream.dtype.names or [name]
        ]

    def chunks(self, mark: Mark) -> Iterator[Chunk]:
        step = max(1, min(_CHUNK_ROWS, CHUNK_BYTES // max(self._dtype.itemsize, 1)))
        for first in range(mark.row, self._count, step):
            rows = np.empty(min(step, self._count - first), self._dtype)
            for name, stream in self._streams.items():
                array = stream.read(first, first + len(rows))
                for field in array.dtype.names or [name]:
                    rows[field] = array[field] if array.dtype.names else array
            yield Chunk(first, rows, rows.nbytes, Mark(first))

    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        for _ in chunks:
            pass
        columns = self.decode(np.zeros(1, self._dtype), ()).columns
        return Contents(pa.schema({name: column.type for name, column in columns.items()}))

    def decode(self, data: Array, as_text: Collection[str]) -> Rows:
        cells = {wanted: data[name] for wanted, name in self.read.items()}
        columns = {}
        for name in filter(self.passes, self._dtype.names or ()):
            try:
                columns[name] = tensor_column(data[name])
            except MISFIT:
                kind = data[name].dtype
                raise self.fault(f"has {name!r} of type {kind}, which Parquet lacks") from None
        return Rows(len(data), cells, columns)

    def close(self) -> None:
        self._stack.close()
