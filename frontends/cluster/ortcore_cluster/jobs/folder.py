"""A job's output folder: a manifest that says which job it is, and a file for each shard.

A shard's name gives its rows, and only the driver gives it that name, once it is whole. So the
files themselves are the record of what is done, and a worker that finishes late changes nothing.
"""

import contextlib
import json
import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ortcore.errors import Fail, InvalidArgument, warn
from ortcore_cluster.jobs.claim import Claim
from ortcore_cluster.jobs.manifest import difference
from ortcore_cluster.jobs.shards import Shard, rows_of, shard_name
from ortcore_cluster.jobs.storage import Location

MANIFEST = "_manifest.json"

# A store takes a while to copy a shard, and can copy many at a time.
_THREADS = 128
# Commits that may be waiting, where each holds a shard in this process's memory.
_RELAYED_COMMITS = 2


class OutputFolder:
    def __init__(self, location: Location, job: Mapping[str, Any]) -> None:
        """Refuses a folder that is not empty or this job's, as far as the job is known yet."""
        self.location = location
        self._claim = Claim(location)
        self.staging = self._claim.staging
        self.manifest: dict[str, Any] = dict(job)
        # The manifest that the folder has, if it has one.
        self.stored = self._checked_manifest()
        self.shards: dict[range, Shard] = {}
        # Provisional shards stay until their rows have been done again.
        self._superseded: list[range] = []
        self._schemas: dict[bytes, bytes] = {}
        self._pool = ThreadPoolExecutor(_THREADS, "ortcore-folder")
        self._commits: deque[Future[None]] = deque()

    @contextlib.contextmanager
    def claimed(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder for the job with this input, or refuse it and change nothing."""
        self.manifest |= inputs
        self._checked_manifest()
        with contextlib.ExitStack() as stack:
            with self._writing():
                stack.enter_context(self._claim.held())
                stack.enter_context(self._pool)
                self.stored = self._checked_manifest()
                self._read_shards()
            yield

    def _refuse(self, reason: str) -> Exception:
        return InvalidArgument(
            f"The output {str(self.location)!r} {reason}. Nothing was changed; choose another "
            "folder."
        )

    def _checked_manifest(self) -> dict[str, Any] | None:
        with self._writing():
            if self.location.info().type == fs.FileType.File:
                raise self._refuse("is not a folder")
            if not (self.location / MANIFEST).exists():
                names = (entry.base_name for entry in self.location.entries())
                if found := [name for name in names if not name.startswith((".", "_", "lost+"))]:
                    raise self._refuse(f"holds {min(found)!r}, and no job's {MANIFEST}")
                return None
            text = (self.location / MANIFEST).read()
        try:
            stored = json.loads(text)
            reason = difference(stored, self.manifest)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._refuse(f"has a damaged {MANIFEST} ({error!r})") from None
        if reason:
            raise self._refuse(reason)
        return stored

    def _file(self, rows: range) -> Location:
        return self.location / shard_name(rows)

    def _read_shards(self) -> None:
        names = sorted(entry.base_name for entry in self.location.entries())
        spans = [rows for rows in map(rows_of, names) if rows is not None]
        for end, rows in zip([0, *(rows.stop for rows in spans)], spans):
            if rows.start < end or rows.stop > self.manifest["rows"]:
                name = shard_name(rows)
                raise self._refuse(f"has {name}, whose rows are another's or not this job's")
        readings = [self._pool.submit(Shard.read, self._file(rows), rows) for rows in spans]
        for rows, reading in zip(spans, readings):
            try:
                shard = reading.result()
            except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
                warn(f"{shard_name(rows)} is damaged, so its rows are run again: {error}")
                self._file(rows).move(self.location / f"_damaged-{shard_name(rows)}")
                continue
            if shard.notes.provisional:
                self._superseded.append(rows)
            else:
                self._record(shard)

    def _record(self, shard: Shard) -> None:
        schema = self._schemas.setdefault(shard.schema, shard.schema)
        self.shards[shard.rows] = replace(shard, schema=schema, data=None)

    def missing(self) -> list[range]:
        edges = sorted(edge for rows in self.shards for edge in (rows.start, rows.stop))
        edges = [0, *edges, self.manifest["rows"]]
        return [range(a, b) for a, b in zip(edges[::2], edges[1::2]) if a < b]

    def commit(self, shards: Sequence[Shard]) -> None:
        """Begin to give the shards their names. `flush` waits until they have them."""
        is_relayed = any(shard.data is not None for shard in shards)
        self._await_commits(_RELAYED_COMMITS if is_relayed else 4 * _THREADS)
        if not shards:
            return
        with self._writing():
            self._claim.check()
            # The manifest waits for a shard, so that a failed first attempt leaves the folder free.
            if self.stored is None:
                text = json.dumps(self.manifest, indent=2)
                self._publish(text.encode(), self.location / MANIFEST)
                self.stored = self.manifest
            for shard in shards:
                self._remove_superseded(shard.rows)
                self._record(shard)
                if shard.staged and self.location.is_local:
                    self._commit(shard)
                else:
                    self._commits.append(self._pool.submit(self._commit, shard))

    def _remove_superseded(self, rows: range) -> None:
        for old in [o for o in self._superseded if o.start < rows.stop and rows.start < o.stop]:
            self._file(old).delete()
            self._superseded.remove(old)

    def _commit(self, shard: Shard) -> None:
        if shard.staged:
            (self.staging / shard.staged).move(self._file(shard.rows))
        else:
            self._publish(shard.data, self._file(shard.rows))

    def _publish(self, data: "bytes | pa.Buffer", target: Location) -> None:
        staged = self.staging / secrets.token_hex(8)
        staged.write(data)
        staged.move(target)

    def _await_commits(self, most: int) -> None:
        with self._writing():
            while self._commits and (len(self._commits) >= most or self._commits[0].done()):
                self._commits.popleft().result()

    def flush(self) -> None:
        self._await_commits(0)

    def read(self, rows: range) -> pa.Table:
        with self._file(rows).open() as stream:
            return pq.ParquetFile(stream).read()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Fail(
                f"Cannot write to {str(self.location)!r}: {error.strerror or error}. The finished "
                "shards are kept; when that is cured, run the job again to resume."
            ) from None
