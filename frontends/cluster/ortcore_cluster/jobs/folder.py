"""A job's output folder: a manifest that says which job it is, and a file for each shard.

A shard's name gives its rows, and it gets that name only when it is whole. So the files
themselves are the record of what is done, and there is no second record to fall out of step.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from ortcore.errors import Fail, InvalidArgument, warn
from ortcore_cluster.jobs.columns import MISFIT, common_type, converted
from ortcore_cluster.jobs.signature import ERROR

FORMAT_VERSION = 1

# Arrow, Spark and pandas all pass over names that start with an underscore.
MANIFEST, _LOCK, _PARTIAL = "_manifest.json", "_lock", "_partial"
_SHARD = re.compile(r"part-(\d{12})-(\d{12})\.parquet")


class OutputFolder:
    def __init__(self, path: Path, job: Mapping[str, Any]) -> None:
        """`job` has the `model`, `options` and `inputs` that the folder must belong to."""
        self.path = path
        self._manifest = json.loads(json.dumps({"version": FORMAT_VERSION, **job}, default=str))
        # The number of rows with an error in each shard, by its rows.
        self.shards: dict[range, int] = {}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this job, or refuse it and change nothing."""
        self._check()
        lock = filelock.FileLock(self.path / _LOCK)
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise Fail(f"Another job is writing to {str(self.path)!r}.") from None
        try:
            self._check()
            (self.path / _PARTIAL).unlink(missing_ok=True)
            self._read_shards()
            yield
        finally:
            lock.release()

    def _refuse(self, reason: str) -> Exception:
        return InvalidArgument(
            f"The output {str(self.path)!r} {reason}. Nothing was changed; choose another folder."
        )

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise self._refuse("is not a folder")
        if not (self.path / MANIFEST).exists():
            if found := [n for n in os.listdir(self.path) if not n.startswith((".", "_", "lost+"))]:
                raise self._refuse(f"holds {min(found)!r}, and no job's {MANIFEST}")
            return
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            difference = _difference(manifest, self._manifest)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._refuse(f"has a damaged {MANIFEST} ({error!r})") from None
        if difference:
            raise self._refuse(difference)

    def _file(self, rows: range) -> Path:
        return self.path / f"part-{rows.start:012}-{rows.stop:012}.parquet"

    def _read_shards(self) -> None:
        end = 0
        for match in filter(None, map(_SHARD.fullmatch, sorted(os.listdir(self.path)))):
            rows = range(int(match[1]), int(match[2]))
            if rows.start < end or rows.stop > self._manifest["rows"]:
                raise self._refuse(f"has {match[0]}, whose rows are another's or not this job's")
            try:
                with pq.ParquetFile(self._file(rows)) as file:
                    errors = file.read([ERROR], use_threads=False)[ERROR]
                if len(errors) != len(rows):
                    raise ValueError(f"it has {len(errors)} rows")
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                warn(f"{match[0]} is damaged, so its rows are run again: {error}")
                self._file(rows).replace(self.path / f"_damaged-{match[0]}")
            else:
                self.shards[rows], end = len(errors) - errors.null_count, rows.stop

    def missing(self) -> list[range]:
        edges = sorted(edge for rows in self.shards for edge in (rows.start, rows.stop))
        edges = [0, *edges, self._manifest["rows"]]
        return [range(a, b) for a, b in zip(edges[::2], edges[1::2]) if a < b]

    def write(self, first: int, table: pa.Table) -> None:
        # The manifest waits for the first shard, so a failed first attempt leaves the folder free.
        if not (self.path / MANIFEST).exists():
            text = json.dumps(self._manifest, indent=2)
            self._publish(self.path / MANIFEST, lambda file: file.write(text.encode()))
        rows = range(first, first + table.num_rows)
        self._publish(self._file(rows), lambda file: write_parquet(table, file))
        self.shards[rows] = table.num_rows - table[ERROR].null_count

    def _publish(self, target: Path, write: Callable[[IO[bytes]], object]) -> None:
        partial = self.path / _PARTIAL
        with self._writing():
            try:
                with partial.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Fail(
                f"Cannot write to {str(self.path)!r}: {error.strerror or error}. The finished "
                "shards are kept; when that is cured, run the job again to resume."
            ) from None

    def unify_schemas(self) -> None:
        """Give all shards one schema, since readers take the first file's for all.

        Shards differ where input files or JSON lines differ in their columns, and where a type
        that the model does not declare was unknown until some row succeeded.
        """
        schemas: dict[pa.Schema, list[range]] = {}
        for rows in sorted(self.shards, key=lambda rows: rows.start):
            schemas.setdefault(pq.read_schema(self._file(rows)), []).append(rows)
        if len(schemas) < 2:
            return
        names = dict.fromkeys(name for schema in schemas for name in schema.names)
        kinds = {
            name: common_type(s.field(name).type for s in schemas if name in s.names)
            for name in sorted(names, key=lambda name: name == ERROR)
        }
        # Nothing is rewritten until it is known that every value keeps its meaning.
        for rows in _unlike(schemas, kinds):
            table = self._read(rows)
            for name in table.column_names:
                try:
                    _conformed(table, name, kinds[name])
                except MISFIT:
                    kinds[name] = pa.string()
        for rows in _unlike(schemas, kinds):
            table = self._read(rows)
            self.write(rows.start, pa.table({n: _conformed(table, n, k) for n, k in kinds.items()}))

    def _read(self, rows: range) -> pa.Table:
        with pq.ParquetFile(self._file(rows)) as file:
            return file.read()


def write_parquet(table: pa.Table, file: IO[bytes]) -> None:
    """Computed floats neither repeat nor compress, and trying takes most of a write's time."""
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    codecs = dict.fromkeys(plain, "snappy")
    pq.write_table(table, file, use_dictionary=plain, write_statistics=plain, compression=codecs)


def _unlike(schemas: Mapping[pa.Schema, list[range]], kinds: Mapping[str, Any]) -> list[range]:
    return [rows for s, shards in schemas.items() if s != pa.schema(kinds) for rows in shards]


def _conformed(table: pa.Table, name: str, kind: pa.DataType) -> pa.Array:
    if name not in table.column_names:
        return pa.nulls(table.num_rows, kind)
    return converted(table[name].combine_chunks(), kind)


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    if old["version"] != FORMAT_VERSION:
        return (
            f"has a manifest of version {old['version']}, and this ortcore reads {FORMAT_VERSION}"
        )
    if old["model"]["digest"] != new["model"]["digest"]:
        return f"belongs to a job with a different model ({old['model']['path'] or 'from bytes'})"
    for key, value in new["options"].items():
        if (before := old["options"].get(key)) != value:
            return f"belongs to a job with different options: {key} was {before} and is now {value}"
    then, now = old["inputs"], new["inputs"]
    for before, after in zip(then, now):
        if before["digest"] != after["digest"]:
            return (
                f"belongs to a job with different input: {after['path']!r} does not hold what "
                f"{before['path']!r} held"
            )
    if len(then) != len(now):
        return f"belongs to a job with different input: {len(then)} files then, {len(now)} now"
    return None
