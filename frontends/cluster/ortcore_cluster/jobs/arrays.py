"""Reading .npy and .npz, a few rows at a time. A row is an entry along the first axis."""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from ortcore.frontend import Array
from ortcore_cluster.jobs.columns import MISFIT, tensor_column
from ortcore_cluster.jobs.source import Block, Source, block_rows

# The name that `numpy.savez` gives an array that has none.
_UNNAMED = "arr_0"
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class _Stream:
    """An array in a file. It is read, not mapped: mapped pages would count as memory in use."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self.is_fortran, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are not safe to load. Save rows of unequal "
                "shape as Parquet or JSON Lines"
            )
        self.offset = file.tell()
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def make_seekable(self, stack: contextlib.ExitStack) -> None:
        """A row of a Fortran-ordered array is spread over all of it, so that is unzipped."""
        if self.is_fortran and isinstance(self.file, zipfile.ZipExtFile):
            copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self.file, copy)
            copy.flush()
            self.file, self.offset = copy, 0

    def read(self, start: int, stop: int) -> Array:
        if self.is_fortran:
            mapped = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, "F")
            return np.array(mapped[start:stop], order="C")
        self.file.seek(self.offset + start * self.row_bytes)
        data = self.file.read((stop - start) * self.row_bytes)
        if len(data) != (stop - start) * self.row_bytes:
            raise ValueError("it ends early")
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


class ArraySource(Source):
    """Each array is a column, and so is each field of a structured one."""

    def __init__(self, path: Path, inputs: Sequence[str]) -> None:
        super().__init__(path, inputs)
        with self._streams() as streams:
            lengths = {name: s.shape[0] if s.shape else None for name, s in streams.items()}
            if None in lengths.values() or len({*lengths.values()}) > 1:
                shapes = ", ".join(f"{name} {list(s.shape)}" for name, s in streams.items())
                raise self.fault(
                    f"must have one entry for each row in every array: it has {shapes}"
                )
            self.rows = next(iter(lengths.values()), 0) or 0
            names = [field for name, s in streams.items() for field in s.dtype.names or [name]]
        if names == [_UNNAMED] and len(inputs) > 1:
            raise self.fault(
                f"holds one array, and the model has the inputs {list(inputs)}. Save them together "
                "by name, with numpy.savez"
            )
        self._renamed = {_UNNAMED: inputs[0]} if names == [_UNNAMED] else {}
        if self.rows:
            self.require_inputs([self._renamed.get(name, name) for name in names])

    @contextlib.contextmanager
    def _streams(self) -> Iterator[dict[str, _Stream]]:
        try:
            with contextlib.ExitStack() as stack:
                openers: dict[str, Callable[[], Any]] = {_UNNAMED: lambda: self.path.open("rb")}
                if self.path.suffix.lower() == ".npz":
                    archive = stack.enter_context(zipfile.ZipFile(self.path))
                    openers = {
                        name.removesuffix(".npy"): functools.partial(archive.open, name)
                        for name in archive.namelist()
                    }
                yield {name: _Stream(stack.enter_context(f())) for name, f in openers.items()}
        except _DAMAGE as error:
            raise self.fault(f"cannot be read as {self.path.suffix}: {error}") from None

    def blocks(self, start: int) -> Iterator[Block]:
        with self._streams() as streams, contextlib.ExitStack() as copies:
            for stream in streams.values():
                stream.make_seekable(copies)
            size = block_rows(sum(stream.row_bytes for stream in streams.values()))
            for first in range(start, self.rows, size):
                stop = min(first + size, self.rows)
                columns: dict[str, Array] = {}
                for name, stream in streams.items():
                    array = stream.read(first, stop)
                    fields = {field: array[field] for field in array.dtype.names or ()}
                    columns.update(fields or {self._renamed.get(name, name): array})
                cells = [columns.pop(name) for name in self.inputs]
                others = {name: self._column(name, array) for name, array in columns.items()}
                yield Block(first, stop - first, cells, others)

    def _column(self, name: str, array: Array) -> pa.Array:
        try:
            return tensor_column([array[at, ...] for at in range(len(array))], pa.null())
        except MISFIT:
            raise self.fault(f"has {name!r} of type {array.dtype}, which Parquet lacks") from None
