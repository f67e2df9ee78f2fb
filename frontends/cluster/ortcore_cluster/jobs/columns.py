"""Converting between Arrow's columns and cells, which are NumPy's or Python's values."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ortcore.frontend import Array, Port, dtype_of
from ortcore_cluster.jobs.types import MISFIT, as_text, children

SEQUENCE_OF_MAPS = re.compile(r"seq\(map\((\w+),tensor\((\w+)\)\)\)")

# A value for each row: the entries along an array's first axis, or a list's.
Cells: TypeAlias = Sequence[Any] | Array


@dataclass(frozen=True)
class BadCell:
    """Stands for a value that its reader could not make sense of."""

    # Follows the column's name in a message.
    fault: str


def take(cells: Cells, rows: Sequence[int]) -> Cells:
    return cells[list(rows)] if isinstance(cells, np.ndarray) else [cells[at] for at in rows]


def cells_of(column: pa.Array) -> Cells:
    """Arrays for the rows that are full and rectangular, and Python's values for the others."""
    if (whole := _dense(column)) is not None:
        return whole
    if not pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
        return column.to_pylist()
    rows = (_dense(column.slice(at, 1)) for at in range(len(column)))
    return [column[at].as_py() if row is None else row[0] for at, row in enumerate(rows)]


def _dense(column: pa.Array) -> Array | None:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _dense(column.dictionary_decode())
    # pandas stores NaN as null, and Arrow gives it back as NaN.
    if column.null_count and not pa.types.is_floating(kind):
        return None
    if isinstance(column, pa.ExtensionArray):
        flat = _dense(column.storage)
        if flat is None or not isinstance(kind, pa.FixedShapeTensorType):
            return flat
        axes = kind.permutation or range(len(kind.shape))
        return flat.reshape(len(column), *kind.shape).transpose(0, *(axis + 1 for axis in axes))
    if hasattr(column, "value_lengths") and not pa.types.is_map(kind):
        lengths = column.value_lengths().to_numpy()
        if not lengths.size or (lengths != lengths[0]).any():
            return None
        inner = _dense(column.flatten())
        return None if inner is None else inner.reshape(len(column), lengths[0], *inner.shape[1:])
    if pa.types.is_nested(kind):
        return np.fromiter(column.to_pylist(), object, len(column))
    return column.to_numpy(zero_copy_only=False)


def _storable(dtype: np.dtype[Any]) -> pa.DataType:
    """Parquet has no bfloat16, float8 or 4-bit types, so those are widened."""
    if dtype.kind in "OU":
        return pa.string()
    if dtype.type.__module__ != "numpy":
        return pa.int8() if "int" in dtype.name else pa.float32()
    if dtype.kind == "S" or (dtype.kind == "V" and not dtype.names):
        return pa.binary()
    return pa.from_numpy_dtype(dtype.newbyteorder("="))


def _flat_column(values: Array) -> pa.Array:
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] in ("m", "h", "W", "M", "Y"):
        values = values.astype(f"{values.dtype.kind}8[s]")
    kind = _storable(values.dtype)
    if kind in (pa.string(), pa.binary()):
        # Arrow would end each of NumPy's strings at its first zero.
        return pa.array(values.tolist(), kind)
    is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind)
    native = kind.to_pandas_dtype() if is_number else values.dtype.newbyteorder("=")
    return pa.array(values.astype(native, copy=False), kind)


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


def tensor_column(rows: Array) -> pa.Array:
    """Nested lists, one for each entry along the first axis. It may share the array's memory."""
    column = _flat_column(rows.reshape(-1))
    for axis in range(rows.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(rows.shape[:axis]) + 1) * rows.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def column_of(cells: Any) -> pa.Array:
    """From any sequence. Values that share no type that Parquet has become text."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if hasattr(cells, "__array__") and not (array := np.array(cells)).dtype.hasobject:
        return tensor_column(array)
    try:
        if all(isinstance(cell, np.ndarray) and not cell.dtype.hasobject for cell in cells):
            return pa.concat_arrays([tensor_column(cell[None]) for cell in cells])
        column = pa.array([_plain(cell) for cell in cells])
    except MISFIT:
        return as_text(map(_plain, cells))
    return as_text(map(_plain, cells)) if _has_empty_struct(column.type) else column


def _plain(cell: Any) -> Any:
    """Arrow takes flat arrays as cells, and no others."""
    is_awkward = isinstance(cell, np.ndarray) and (cell.ndim != 1 or cell.dtype.hasobject)
    return cell.tolist() if is_awkward else cell


def _has_empty_struct(kind: pa.DataType) -> bool:
    inner = children(kind)
    return any(map(_has_empty_struct, inner)) if inner else bool(pa.types.is_struct(kind))


def copy_of(column: Any) -> Cells:
    """From any sequence, whose owner may go on to reuse it."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return cells_of(column_of(column))
    return np.array(column) if hasattr(column, "__array__") else list(column)


def array_of(cells: Cells) -> Array:
    """A new array: of numbers where the cells are numbers of one shape, and else of objects."""
    if isinstance(cells, np.ndarray):
        return np.array(cells, object if cells.dtype.kind == "U" else None)
    if not any(isinstance(cell, str | bytes | BadCell) for cell in cells):
        with contextlib.suppress(ValueError):
            if (array := np.array(cells)).dtype.kind not in "OUS":
                return array
    return np.fromiter(cells, object, len(cells))
