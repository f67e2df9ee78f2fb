"""A shard: one Parquet file of the output, whose name gives its rows."""

import json
import re
from dataclasses import asdict, dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from ortcore_cluster.jobs.storage import Location

# The last column: why a row has no results, or null.
ERROR = "error"

_NAME = re.compile(r"part-(\d{12})-(\d{12})\.parquet")
_NOTES = b"ortcore"


@dataclass(frozen=True)
class Notes:
    """Kept in the file's metadata. The manifest's version covers them."""

    truncated: int = 0
    # A worker lacked memory or died over some of the rows, so the next run does them again.
    provisional: bool = False


@dataclass(frozen=True)
class Shard:
    rows: range
    errors: int
    first_error: str
    notes: Notes
    # As a reader will find it, serialized, and without metadata.
    schema: bytes
    # On its way to the folder: the file's contents, or where a worker has put them.
    data: "pa.Buffer | None" = None
    staged: str = ""

    @classmethod
    def of(cls, rows: range, table: pa.Table, notes: Notes) -> "Shard":
        metadata = {**(table.schema.metadata or {}), _NOTES: json.dumps(asdict(notes))}
        data = _parquet(table.replace_schema_metadata(metadata))
        schema = pq.read_schema(pa.BufferReader(data))
        return cls(rows, *_errors(table[ERROR]), notes, _serialized(schema), data)

    @classmethod
    def read(cls, file: Location, rows: range) -> "Shard":
        """Raises if the file is damaged."""
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            errors = parquet.read([ERROR], use_threads=False)[ERROR]
        if len(errors) != len(rows):
            raise ValueError(f"it has {len(errors)} rows")
        schema = parquet.schema_arrow
        notes = Notes(**json.loads((schema.metadata or {}).get(_NOTES, "{}")))
        return cls(rows, *_errors(errors), notes, _serialized(schema))


def shard_name(rows: range) -> str:
    return f"part-{rows.start:012}-{rows.stop:012}.parquet"


def rows_of(name: str) -> range | None:
    match = _NAME.fullmatch(name)
    return range(int(match[1]), int(match[2])) if match else None


def _errors(column: pa.ChunkedArray) -> tuple[int, str]:
    errors = column.drop_null()
    return len(errors), errors[0].as_py() if len(errors) else ""


def _serialized(schema: pa.Schema) -> bytes:
    return schema.remove_metadata().serialize().to_pybytes()


def _parquet(table: pa.Table) -> pa.Buffer:
    """Computed floats neither repeat nor compress, and trying takes most of a write's time."""
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    codecs = dict.fromkeys(plain, "snappy")
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=plain, write_statistics=plain, compression=codecs)
    return sink.getvalue()
