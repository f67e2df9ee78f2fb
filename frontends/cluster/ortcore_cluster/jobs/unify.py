"""Giving all of a folder's shards one schema, since readers take the first file's for all.

The columns that pass through have theirs from the start. A result's type may show only when some
row succeeds, a hook may return what it likes, and version 1 typed each shard on its own.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.compute.results import INPUT_PREFIX
from ortcore_cluster.jobs.folder import OutputFolder
from ortcore_cluster.jobs.inputs.pandas_index import renamed_metadata
from ortcore_cluster.jobs.shards import ERROR, Shard


def unify_schemas(
    folder: OutputFolder, inputs: Collection[str], finished: Collection[range]
) -> None:
    """The shards that an earlier run `finished` stay as they are, if their types can serve.

    Args:
        inputs: the names of the columns that pass through.
    """
    _rename_alike(folder, inputs)
    groups = _by_schema(folder, finished)
    if len(groups) < 2:
        return
    fields: dict[str, list[pa.Field]] = {n: [] for s, _ in groups for n in s.names if n != ERROR}
    for field in (field for schema, _ in groups for field in schema):
        fields.setdefault(field.name, []).append(field)
    candidates = {name: _candidates(each, bool(finished)) for name, each in fields.items()}
    # Nothing is rewritten until it is known that every value keeps its meaning.
    for schema, shards in groups:
        if any({*candidates[f.name]} - {f.type, types.TEXT} for f in schema if f.type != pa.null()):
            for table in map(folder.read, shards):
                for name in table.column_names:
                    column = table[name].combine_chunks()
                    candidates[name] = [k for k in candidates[name] if types.fits(column, k)]
    kinds = {name: each[0] for name, each in candidates.items()}
    for schema, shards in groups:
        for rows in shards if dict(zip(schema.names, schema.types)) != kinds else ():
            _replace(folder, rows, _conformed(folder.read(rows), kinds))
    folder.flush()


def _by_schema(
    folder: OutputFolder, first: Collection[range] = ()
) -> list[tuple[pa.Schema, list[range]]]:
    groups: dict[bytes, list[range]] = {}
    for rows in sorted(folder.shards, key=lambda rows: (rows not in first, rows.start)):
        groups.setdefault(folder.shards[rows].schema, []).append(rows)
    return [(pa.ipc.read_schema(pa.py_buffer(schema)), rows) for schema, rows in groups.items()]


def _rename_alike(folder: OutputFolder, inputs: Collection[str]) -> None:
    """A hook's result takes an input column's name only in shards where the hook changed it."""
    groups = _by_schema(folder)
    names = {name for schema, _ in groups for name in schema.names} - {*inputs}
    taken = [name for name in inputs if INPUT_PREFIX + name in names]
    for schema, shards in groups:
        kept = [n for n in taken if n in schema.names and INPUT_PREFIX + n not in schema.names]
        for rows in shards if kept else ():
            table = folder.read(rows)
            failed = np.asarray(table[ERROR].is_valid())
            for name in kept:
                unchanged = table[name].take(pa.array(np.arange(len(rows)), mask=failed))
                at = table.column_names.index(name)
                table = table.set_column(at, INPUT_PREFIX + name, table[name])
                table = table.append_column(
                    name, pa.nulls(len(rows)) if failed.all() else unchanged
                )
            renamed = {name: INPUT_PREFIX + name if name in kept else name for name in schema.names}
            metadata = renamed_metadata(table.schema.metadata, renamed)
            _replace(folder, rows, table.replace_schema_metadata(metadata))
    folder.flush()


def _candidates(fields: Sequence[pa.Field], prefers_first: bool) -> list[pa.DataType]:
    kinds = types.common_types(field.type for field in fields)
    return sorted(kinds, key=lambda kind: not (prefers_first and kind == fields[0].type))


def _conformed(table: pa.Table, kinds: Mapping[str, pa.DataType]) -> pa.Table:
    for name in kinds.keys() - {*table.column_names}:
        table = table.append_column(name, pa.nulls(len(table)))
    fields = [table.field(name).with_type(kind) for name, kind in kinds.items()]
    columns = [types.converted(table[name].combine_chunks(), kind) for name, kind in kinds.items()]
    return pa.table(columns, schema=pa.schema(fields, table.schema.metadata))


def _replace(folder: OutputFolder, rows: range, table: pa.Table) -> None:
    folder.commit([Shard.of(rows, table, folder.shards[rows].notes)])
