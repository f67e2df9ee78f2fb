"""A job's input: its files in a fixed order, with their rows numbered from first to last."""

import glob
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from ortcore.errors import Fail, InvalidArgument, NoSuchFile, warn
from ortcore_cluster.jobs.arrays import ArraySource
from ortcore_cluster.jobs.json_lines import JsonLinesSource
from ortcore_cluster.jobs.parquet import ParquetSource
from ortcore_cluster.jobs.source import Block, Source

Reader: TypeAlias = Callable[[Path, Sequence[str]], Source]

_FORMATS: Mapping[str, Reader] = {
    **dict.fromkeys((".parquet", ".pq"), ParquetSource),
    **dict.fromkeys((".jsonl", ".ndjson"), JsonLinesSource),
    **dict.fromkeys((".npy", ".npz"), ArraySource),
}
# In a folder, a .json file is more likely to be about the data than to be data.
_NAMED_FORMATS: Mapping[str, Reader] = {**_FORMATS, ".json": JsonLinesSource}
_KNOWN = ", ".join(_FORMATS)


def find_files(patterns: Iterable[str | os.PathLike[str]], output: Path) -> list[Path]:
    """Each file once, however often it is named. Nothing in `output` counts as input."""
    found: dict[Path, Path] = {}
    for pattern in map(os.path.expanduser, patterns):
        is_glob = not os.path.exists(pattern)
        matches = sorted(glob.glob(pattern, recursive=True)) if is_glob else [pattern]
        if not matches:
            raise NoSuchFile(f"No input file matches {pattern!r}.")
        files = []
        for path in map(Path, matches):
            if path.is_dir():
                files += _files_in(path, output)
            elif not (is_glob and (_is_hidden(path.name) or _lies_in(path, output))):
                files.append(path)
        if not files:
            raise NoSuchFile(f"There is no input file in {pattern!r}. Known formats: {_KNOWN}.")
        for path in files:
            found.setdefault(path.resolve(), path)
    if not found:
        raise InvalidArgument("A job needs at least one input.")
    return list(found.values())


def _is_hidden(name: str) -> bool:
    """As Spark and Arrow mark the files in a data set that are not data."""
    return name.startswith((".", "_"))


def _lies_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _files_in(folder: Path, output: Path) -> list[Path]:
    if folder.resolve() == output.resolve():
        return []
    files, skipped = [], []
    for path in sorted(path for path in folder.iterdir() if not _is_hidden(path.name)):
        if path.is_dir():
            files += _files_in(path, output)
        elif path.suffix.lower() in _FORMATS:
            files.append(path)
        else:
            skipped.append(path.name)
    if skipped:
        warn(f"Not reading {skipped[:5]} in {str(folder)!r}: the known formats are {_KNOWN}.")
    return files


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class Dataset:
    def __init__(self, files: Sequence[Path], inputs: Sequence[str]) -> None:
        self._stamps = {path: _stamp(path) for path in files}
        self._sources = [self._open(path, inputs) for path in files]
        self._starts = [0, *itertools.accumulate(source.rows for source in self._sources)]
        self.rows = self._starts[-1]

    def _open(self, path: Path, inputs: Sequence[str]) -> Source:
        kind = _NAMED_FORMATS.get(path.suffix.lower())
        if kind is None:
            raise InvalidArgument(f"Input file {str(path)!r} is not of a known format: {_KNOWN}.")
        if kind is not JsonLinesSource and not self._stamps[path][0]:
            warn(f"Input file {str(path)!r} is empty (0 bytes), so it adds no rows.")
            kind = JsonLinesSource
        return kind(path, inputs)

    def describe(self) -> list[dict[str, Any]]:
        """For the manifest. Files are known by their contents, so they may move."""
        entries = []
        for source in self._sources:
            with source.path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            entries.append({"path": str(source.path), "rows": source.rows, "digest": digest})
        return entries

    def blocks(self, start: int) -> Iterator[Block]:
        """All rows from `start` on and perhaps some before it, numbered across the files."""
        for source, first in zip(self._sources, self._starts):
            if source.rows and first + source.rows > start:
                self._check_unchanged(source)
                for block in source.blocks(max(start - first, 0)):
                    self._check_unchanged(source)
                    yield replace(block, first=first + block.first)
                self._check_unchanged(source)

    def _check_unchanged(self, source: Source) -> None:
        if _stamp(source.path) != self._stamps[source.path]:
            raise Fail(f"Input file {str(source.path)!r} changed while the job was running.")
