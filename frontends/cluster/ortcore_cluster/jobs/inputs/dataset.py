"""A job's input: its files, one schema for them all, and its rows numbered and cut into windows."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pyarrow as pa

from ortcore.errors import warn
from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.discovery import FoundFile
from ortcore_cluster.jobs.inputs.formats import format_of
from ortcore_cluster.jobs.inputs.pandas_index import PANDAS, pandas_metadata, range_index
from ortcore_cluster.jobs.inputs.reader import InputFile, Piece
from ortcore_cluster.jobs.inputs.scan import Scan, misfits, open_source, scan
from ortcore_cluster.jobs.inputs.source import Request, folded

# Calls a function with each tuple of arguments, here or elsewhere, and gives the results in order.
Mapper: TypeAlias = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]

# Batches are formed within a window, whose input a worker holds in memory.
WINDOW_ROWS, WINDOW_BYTES = 4096, 16 * 2**20
_MAX_WARNINGS = 5
# Not 007, which is no number's own spelling.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Dataset:
    def __init__(
        self, found: Sequence[FoundFile], request: Request, mapper: Mapper, *, implied: bool = True
    ) -> None:
        """With `implied`, partition keys and a pandas range index become columns."""
        self.request = request
        for file in found:
            format_of(file.location)
        if found[0].stamp.size:  # A misspelled column should not wait for a cluster.
            open_source(found[0], request).close()
        self._scans: list[Scan] = mapper(scan, [(file, request) for file in found])
        _show_warnings(found, self._scans)
        self._starts = [0, *itertools.accumulate(scan.rows for scan in self._scans)]
        self.rows = self._starts[-1]

        indexes = [range_index(scan.contents.pandas, scan.rows) for scan in self._scans]
        has_index = implied and any(index and not index.is_default for index in indexes)
        self._files = []
        for file, each, renamed, index in zip(found, self._scans, _renamings(self._scans), indexes):
            is_new = has_index and index and index.column not in each.contents.schema.names
            contents = replace(each.contents, categories={}, pandas=None, warnings=[])
            self._files.append(InputFile(file, contents, renamed, index if is_new else None))
        # Of the columns that pass through.
        self.schema = self._unified(self._partition_fields() if implied else [], mapper)
        if pandas := self._scans[0].contents.pandas:
            self.schema = self.schema.with_metadata({PANDAS: self._pandas_metadata(pandas)})

    def _partition_fields(self) -> list[pa.Field]:
        values: dict[str, set[str]] = {}
        for key, value in (pair for file in self._files for pair in file.found.partition.items()):
            if key not in self.request.read or key in self.request.kept:
                values.setdefault(key, set()).update([] if value is None else [value])
        return [pa.field(key, _partition_type(texts)) for key, texts in values.items()]

    def _unified(self, partition_fields: Sequence[pa.Field], mapper: Mapper) -> pa.Schema:
        fields: dict[str, list[pa.Field]] = {}
        for file in self._files:
            index = [pa.field(file.index.column, pa.int64())] if file.index else []
            for field in (*file.contents.schema, *index):
                fields.setdefault(file.renamed.get(field.name, field.name), []).append(field)
        for field in partition_fields:
            if len(fields.setdefault(field.name, [])) < len(self._files):
                fields[field.name].append(field)
        candidates = {name: types.common_types(f.type for f in fs) for name, fs in fields.items()}
        unfit = self._unfit(candidates, mapper)
        crowded = self._crowded()
        unified = []
        for name, (first, *others) in fields.items():
            kind = next(kind for kind in candidates[name] if (name, kind) not in unfit)
            if kind == types.TEXT and not all(_is_text(f.type) for f in (first, *others)):
                warn(f"The input's files give {name!r} types that do not mix, so it becomes text.")
            is_everywhere = len(others) + 1 == len(self._files)
            nullable = not is_everywhere or any(field.nullable for field in (first, *others))
            metadata = first.metadata if kind == first.type else None
            kind = types.with_wide_codes(kind) if name in crowded else kind
            unified.append(pa.field(name, kind, nullable, metadata))
        return pa.schema(unified)

    def _unfit(
        self, candidates: Mapping[str, Sequence[pa.DataType]], mapper: Mapper
    ) -> set[tuple[str, pa.DataType]]:
        """Where files differ in a column's type, read them again to see which types would do."""
        doubts = []
        for file, each in zip(self._files, self._scans):
            tried = {}
            for field in file.contents.schema if each.rows else ():
                kinds = candidates[file.renamed.get(field.name, field.name)]
                if (
                    kinds := [k for k in kinds[:-1] if k != field.type]
                ) and field.type != pa.null():
                    tried[field.name] = kinds
            doubts += [(file, tried)] if tried else []
        calls = [(file.found, self.request, file.contents, tried) for file, tried in doubts]
        return {
            (file.renamed.get(name, name), kind)
            for (file, _), found in zip(doubts, mapper(misfits, calls))
            for name, kind in found
        }

    def _crowded(self) -> set[str]:
        """The columns with more categories, over all files, than their codes can tell apart."""
        seen: dict[str, set[Any]] = {}
        crowded = set()
        for name, (categories, most) in (
            item for each in self._scans for item in each.contents.categories.items()
        ):
            seen.setdefault(name, set()).update(categories)
            crowded |= {name} if len(seen[name]) > most else set()
        return crowded

    def _pandas_metadata(self, pandas: Mapping[str, Any]) -> bytes:
        """The first file's, for the columns that have kept its types."""
        file = self._files[0]
        same = [
            field.name
            for field in file.contents.schema
            if field.type == self.schema.field(field.name).type
            or pa.types.is_dictionary(self.schema.field(field.name).type)
        ]
        same += [file.index.column] if file.index else []
        return pandas_metadata(pandas, file.index, dict(zip(same, same)))

    def describe(self) -> list[dict[str, Any]]:
        """For the manifest. Files are known by their contents, so they may move."""
        return [
            {
                "path": str(file.found.location),
                "rows": each.rows,
                "digest": each.digest,
                "partition": file.found.partition,
            }
            for file, each in zip(self._files, self._scans)
        ]

    def windows(self, batch_size: int) -> Iterator[range]:
        """They follow from the input and the batch size alone, and so do the batches in them.

        A small job has small ones, to occupy several nodes and to lose little when it is stopped.
        """
        batches = math.ceil(math.sqrt(self.rows / batch_size) / 2)
        most = batch_size * max(min(batches, WINDOW_ROWS // batch_size), 1)
        start, stop, size = 0, 0, 0.0
        for span in (span for each in self._scans for span in each.spans):
            left, row_size = len(span.rows), max(span.size / len(span.rows), 1)
            while left:
                count = min(
                    left, most - (stop - start), math.ceil((WINDOW_BYTES - size) / row_size)
                )
                left, stop, size = left - count, stop + count, size + count * row_size
                if stop - start == most or size >= WINDOW_BYTES:
                    yield range(start, stop)
                    start, size = stop, 0
        if start < stop:
            yield range(start, stop)

    def pieces(self, rows: range) -> list[Piece]:
        pieces, start = [], rows.start
        while start < rows.stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, spans = self._starts[number], self._scans[number].spans
            stop = min(rows.stop, self._starts[number + 1])
            span = spans[bisect.bisect_right(spans, start - first, key=lambda s: s.rows.start) - 1]
            pieces.append(Piece(self._files[number], range(start - first, stop - first), span.mark))
            start = stop
        return pieces


def _show_warnings(found: Sequence[FoundFile], scans: Sequence[Scan]) -> None:
    messages = [
        f"Input file {str(file.location)!r} {warning.rstrip('.')}."
        for file, each in zip(found, scans)
        for warning in each.contents.warnings
    ]
    for message in messages[:_MAX_WARNINGS]:
        warn(message)
    if len(messages) > _MAX_WARNINGS:
        warn(f"There are {len(messages) - _MAX_WARNINGS} more warnings about input files.")


def _renamings(scans: Sequence[Scan]) -> Iterator[dict[str, str]]:
    """Where letter case does not count, a column is spelled as in the first file that has it."""
    spellings: dict[str, None] = {}
    for each in scans:
        own = each.contents.schema.names
        renamed: dict[str, str] = {}
        for name in (name for name in own if name in each.caseless and name not in spellings):
            for other in spellings:
                if folded(name) == folded(other) and other not in (*own, *renamed.values()):
                    renamed.setdefault(name, other)
        spellings |= dict.fromkeys(renamed.get(name, name) for name in own)
        yield renamed


def _partition_type(texts: set[str]) -> pa.DataType:
    """As Arrow infers it, unless that would lose leading zeros."""
    if not texts or not all(map(_INTEGER.fullmatch, texts)):
        return types.TEXT
    return pa.int32() if all(abs(int(text)) < 2**31 for text in texts) else pa.int64()


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_null(kind) or ("string" in str(kind) and not pa.types.is_nested(kind))
