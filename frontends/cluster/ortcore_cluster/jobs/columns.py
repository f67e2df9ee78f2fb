"""Converting between Arrow columns and lists with one value for each row."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ortcore.frontend import Array, Port, dtype_of

SEQUENCE_OF_MAPS = re.compile(r"seq\(map\((\w+),tensor\((\w+)\)\)\)")
# What Arrow raises for values that fit no type, or not the one asked for.
MISFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


def cells_of(column: pa.Array) -> Sequence[Any] | Array:
    """Arrays for the rows that are full and rectangular, and Python's values for the others."""
    if (whole := _dense(column)) is not None:
        return whole
    rows = (_dense(column.slice(at, 1)) for at in range(len(column)))
    return [column[at].as_py() if row is None else row[0] for at, row in enumerate(rows)]


def _dense(column: pa.Array) -> Array | None:
    if column.null_count:
        return None
    if isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    if isinstance(column, pa.ExtensionArray):
        return _dense(column.storage)
    if pa.types.is_dictionary(column.type):
        return _dense(column.dictionary_decode())
    if hasattr(column, "value_lengths") and not pa.types.is_map(column.type):
        lengths = column.value_lengths().to_numpy()
        if not lengths.size or (lengths != lengths[0]).any():
            return None
        inner = _dense(column.flatten())
        return None if inner is None else inner.reshape(len(column), lengths[0], *inner.shape[1:])
    return column.to_numpy(zero_copy_only=False)


def _storable(dtype: np.dtype[Any]) -> pa.DataType:
    """Parquet has no bfloat16, float8 or 4-bit types, so those are widened."""
    if dtype.kind in "OU":
        return pa.string()
    if dtype.kind == "S":
        return pa.binary()
    if dtype.type.__module__ != "numpy":
        return pa.int8() if "int" in dtype.name else pa.float32()
    return pa.from_numpy_dtype(dtype.newbyteorder("="))


def column_type(port: Port, rank: int | None) -> pa.DataType:
    """For rows of this rank of a tensor, or for a sequence of maps. Null where it is unknown."""
    if maps := SEQUENCE_OF_MAPS.fullmatch(port.type):
        keys, values = (_storable(np.dtype(dtype_of(f"tensor({name})"))) for name in maps.groups())
        return pa.map_(keys, values)
    if port.dtype is None or rank is None:
        return pa.null()
    found = _storable(port.dtype)
    for _ in range(rank):
        found = pa.list_(found)
    return found


def tensor_column(rows: Sequence[Array | None], otherwise: pa.DataType) -> pa.Array:
    """Nested lists, null for None. The rows have one type and rank, and any sizes."""
    present = [row for row in rows if row is not None]
    if not present:
        return pa.nulls(len(rows), otherwise)
    rank, element = present[0].ndim, _storable(present[0].dtype)
    missing = np.array([row is None for row in rows])
    values = np.concatenate([row.reshape(-1) for row in present])
    if pa.types.is_floating(element) or pa.types.is_integer(element):
        values = values.astype(element.to_pandas_dtype(), copy=False)
    column = pa.array(values, element)
    if not rank:
        return column.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    shapes = [(0,) * rank if row is None else row.shape for row in rows]
    for axis in reversed(range(rank)):
        lengths = np.repeat([s[axis] for s in shapes], [math.prod(s[:axis]) for s in shapes])
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
        column = pa.ListArray.from_arrays(offsets, column, mask=None if axis else pa.array(missing))
    return column


def python_column(values: Sequence[Any]) -> pa.Array:
    """Values that share no type that Parquet has, such as numbers and words, become text."""
    try:
        column = pa.array(values)
    except MISFIT:
        return _as_text(values)
    return _as_text(values) if _has_empty_struct(column.type) else column


def _has_empty_struct(kind: pa.DataType) -> bool:
    inner = [kind.field(at).type for at in range(kind.num_fields)]
    return any(map(_has_empty_struct, inner)) if inner else bool(pa.types.is_struct(kind))


def _as_text(values: Iterable[Any]) -> pa.Array:
    texts = (v if v is None or isinstance(v, str) else json.dumps(v, default=str) for v in values)
    return pa.array([text and writable(text) for text in texts], pa.string())


def writable(text: str) -> str:
    """Escapes what UTF-8 lacks: JSON and file names can both hold half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema([("column", kind)]) for kind in dict.fromkeys(kinds)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except MISFIT:
        return pa.string()


def converted(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Raises one of MISFIT if a value would change. Anything can become text."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    return _as_text(column.to_pylist()) if kind == pa.string() else column.cast(kind)


def joined(pieces: Sequence[pa.Array]) -> pa.ChunkedArray:
    kind = common_type(piece.type for piece in pieces)
    try:
        return pa.chunked_array([converted(piece, kind) for piece in pieces])
    except MISFIT:
        return pa.chunked_array([converted(piece, pa.string()) for piece in pieces])
