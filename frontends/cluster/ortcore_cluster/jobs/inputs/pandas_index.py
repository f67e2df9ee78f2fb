"""Keeping a pandas index, which is partly in a file's metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

PANDAS = b"pandas"
_UNNAMED = "__index_level_0__"


class RangeIndex(NamedTuple):
    """pandas stores no column for one."""

    name: Any
    values: range

    @property
    def column(self) -> str:
        return _UNNAMED if self.name is None else str(self.name)

    @property
    def is_default(self) -> bool:
        return self.name is None and self.values == range(len(self.values))


def range_index(pandas: Mapping[str, Any] | None, rows: int) -> RangeIndex | None:
    for index in (pandas or {}).get("index_columns", ()):
        if isinstance(index, dict):
            values = range(index["start"], index["stop"], index["step"])
            # A table that was split after pandas made it still has the whole one's range.
            return RangeIndex(index["name"], values) if len(values) == rows else None
    return None


def pandas_metadata(
    pandas: Mapping[str, Any], index: RangeIndex | None, names: Mapping[str, str]
) -> bytes:
    """A file's notes, for the output. `names` renames the columns that they still describe."""
    stored = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
    columns = list(pandas.get("columns", ()))
    if index:
        stored = [index.column]
        kinds = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        columns.append({"name": index.name, "field_name": index.column, **kinds})
    entries = []
    for entry in columns:
        if new := names.get(old := entry.get("field_name", entry["name"])):
            entries.append(entry if new == old else {**entry, "name": new, "field_name": new})
    indexes = [names[name] for name in stored if name in names]
    notes = {**pandas, "index_columns": indexes, "column_indexes": [], "columns": entries}
    return json.dumps(notes).encode()


def renamed_metadata(
    metadata: Mapping[bytes, bytes] | None, names: Mapping[str, str]
) -> dict[bytes, bytes]:
    """A schema's metadata, for its columns under these names."""
    return {
        key: pandas_metadata(json.loads(value), None, names) if key == PANDAS else value
        for key, value in (metadata or {}).items()
    }


def index_column(index: RangeIndex, rows: range) -> pa.Array:
    return pa.array(index.values[rows.start : rows.stop], pa.int64())
