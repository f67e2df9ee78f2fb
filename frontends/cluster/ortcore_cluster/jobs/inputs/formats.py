"""Which source reads a file, by its name."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import pyarrow as pa

from ortcore_cluster.jobs.inputs.arrays import ArraySource
from ortcore_cluster.jobs.inputs.delimited import DelimitedSource
from ortcore_cluster.jobs.inputs.json_rows import json_source
from ortcore_cluster.jobs.inputs.source import Contents, Request, Source, bad_file
from ortcore_cluster.jobs.inputs.tables import IpcSource, ParquetSource
from ortcore_cluster.jobs.inputs.text import CODECS, LinesSource
from ortcore_cluster.jobs.storage import Location

Opener: TypeAlias = Callable[[Location, Request, Contents | None], Source]

_TEXT: Mapping[str, tuple[str, Opener]] = {
    **dict.fromkeys((".csv", ".tsv"), ("CSV", DelimitedSource)),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), ("JSON", json_source)),
    ".txt": ("text", LinesSource),
}
_BINARY: Mapping[str, tuple[str, Opener]] = {
    **dict.fromkeys((".parquet", ".pq"), ("Parquet", ParquetSource)),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), ("Arrow IPC", IpcSource)),
    **{suffix: (suffix, ArraySource) for suffix in (".npy", ".npz")},
}
_FORMATS = {**_BINARY, **{s + codec: f for s, f in _TEXT.items() for codec in ("", *CODECS)}}
KNOWN = f"{', '.join(_BINARY)}, and {', '.join(_TEXT)} with or without .gz or .zst"

_DAMAGE = (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def format_of(file: Location) -> tuple[str, Opener]:
    """The format's name, and what opens it."""
    for suffix, found in _FORMATS.items():
        if file.name.lower().endswith(suffix):
            return found
    raise bad_file(
        file,
        f"is not of a known format: {KNOWN}. To leave it out, name the others with a glob such "
        "as 'data/*.csv'",
    )


@contextlib.contextmanager
def reading(file: Location) -> Iterator[None]:
    """Names the file in any error that its contents or its store cause."""
    try:
        yield
    except MemoryError:
        raise
    except _DAMAGE as error:
        raise bad_file(file, f"cannot be read as {format_of(file)[0]}: {error}") from None
