"""Converting the cells of one or more columns to the rows of a model's input."""

import contextlib
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore.frontend import Array, Port
from ortcore_cluster.jobs.columns import BadCell, Cells

# Beyond this a float may be a rounded integer.
_EXACT_FLOATS = 2**53
_PLAIN_NUMBERS = {int, float, bool}


class _Misfit(Exception):
    """Its message follows the column's name in the row's `error`."""


class InputReader:
    """Allows a conversion only if it is exact, or merely rounds a float."""

    def __init__(self, port: Port, columns: Sequence[str]) -> None:
        if port.dtype is None or port.shape == ():
            what = "a scalar" if port.shape == () else port.type
            raise InvalidArgument(
                f"A job stacks rows along each input's first axis, and {port.name!r} is {what}."
            )
        self.columns = columns
        self.takes_text = port.dtype.hasobject
        self._dtype = port.dtype
        self._is_float = "float" in self._dtype.name or self._dtype.kind == "c"
        self._shape = None if port.shape is None else port.shape[1:]

    def read(self, cells: Mapping[str, Cells]) -> list[Array | str]:
        """Each row's array, or the reason why it has none."""
        columns = [self._column(name, cells[name]) for name in self.columns]
        if all(isinstance(column, np.ndarray) for column in columns):
            with contextlib.suppress(_Misfit):
                whole = self._shaped(columns, rows=(len(columns[0]),))
                return [whole[at, ...] for at in range(len(whole))]
        return [self._row([column[at] for column in columns]) for at in range(len(columns[0]))]

    def _column(self, name: str, cells: Cells) -> Any:
        """One array if all the cells convert alike, and otherwise a list."""
        is_dense = isinstance(cells, np.ndarray) and not cells.dtype.hasobject
        if is_dense or set(map(type, cells)) <= {str, *_PLAIN_NUMBERS}:
            with contextlib.suppress(_Misfit):
                return self._converted(cells)
        rows: list[Array | _Misfit] = []
        for cell in cells:
            try:
                rows.append(self._converted(cell))
            except _Misfit as fault:
                rows.append(_Misfit(f"Column {name!r} {fault}."))
        return rows

    def _row(self, cells: Sequence[Any]) -> Array | str:
        for cell in cells:
            if isinstance(cell, _Misfit):
                return str(cell)
        try:
            return self._shaped([np.asarray(cell, self._dtype) for cell in cells], rows=())
        except _Misfit as fault:
            return f"Column {', '.join(map(repr, self.columns))} {fault}."

    def _shaped(self, arrays: Sequence[Array], rows: tuple[int, ...]) -> Array:
        """Several columns stand side by side. `rows` is the shape before that of one row."""
        array, shape = arrays[0], self._shape
        if len(arrays) > 1 or shape == (1,):
            arrays = [a[..., None] if a.ndim == len(rows) else a for a in arrays]
            try:
                array = np.concatenate(arrays, axis=-1)
            except ValueError:
                raise _Misfit("has cells whose shapes do not fit side by side") from None
        given = array.shape[len(rows) :]
        if shape is None or (
            len(given) == len(shape)
            and all(a == b or not isinstance(b, int) for a, b in zip(given, shape))
        ):
            return array
        if not given and self._is_float and np.isnan(array).all():
            raise _Misfit("is missing or null")
        raise _Misfit(f"has shape {list(given)}, and the model takes rows of shape {list(shape)}")

    def _converted(self, cell: Any) -> Array:
        if cell is None:
            raise _Misfit("is missing or null")
        if isinstance(cell, BadCell):
            raise _Misfit(cell.fault)
        return self._texts(cell) if self.takes_text else self._numbers(cell)

    def _texts(self, cell: Any) -> Array:
        items = _objects(cell)
        texts = [as_str(item) for item in items.ravel()]
        if None in texts:
            item = items.ravel()[texts.index(None)]
            raise _Misfit(f"has {reprlib.repr(item)} where the model takes text")
        return np.array(texts, object).reshape(items.shape)

    def _numbers(self, cell: Any) -> Array:
        is_typed = isinstance(cell, np.ndarray | np.generic) and cell.dtype.kind not in "OUS"
        array = np.asarray(cell) if is_typed else self._from_python(_objects(cell))
        if array.dtype == self._dtype:
            return array
        if array.dtype.kind in "Mmc" or array.dtype.type is np.void:
            raise _Misfit(f"has {array.dtype} where the model takes {self._dtype}")
        with np.errstate(all="ignore"):
            cast = array.astype(self._dtype)
            if self._is_float:
                changed = np.isfinite(array) & ~np.isfinite(cast)
            else:
                changed = cast != array
                if array.dtype.kind == "f":
                    changed |= np.abs(array) >= _EXACT_FLOATS
        if changed.any():
            raise _Misfit(f"has {array[changed].flat[0]}, which {self._dtype} cannot hold")
        return cast

    def _from_python(self, items: Array) -> Array:
        """Integers stay exact. Null is NaN, as pandas and JSON have it. Text is no number."""
        flat = items.ravel()
        kinds = set(map(type, flat))
        for item in flat if kinds - _PLAIN_NUMBERS else ():
            if item is None and not self._is_float:
                raise _Misfit("has a null among its values")
            if isinstance(item, list | np.ndarray):
                raise _Misfit("is ragged: its lists differ in length")
            is_number = hasattr(item, "__float__") and not isinstance(item, str | bytes | complex)
            if item is not None and not is_number:
                raise _Misfit(f"has {reprlib.repr(item)} where the model takes {self._dtype}")
        if all(issubclass(kind, int | np.integer) for kind in kinds):
            for exact in (np.int64, np.uint64):
                with contextlib.suppress(OverflowError):
                    return np.array([*map(int, flat)], exact).reshape(items.shape)
        try:
            return items.astype(np.float64)
        except (OverflowError, TypeError, ValueError):
            raise _Misfit(f"has a value that {self._dtype} cannot hold") from None


def _objects(cell: Any) -> Array:
    try:
        return np.array(cell.tolist() if isinstance(cell, np.ndarray) else cell, object)
    except ValueError:
        raise _Misfit("is ragged: its lists differ in length") from None


def as_str(item: Any) -> str | None:
    """None for what is not valid text."""
    try:
        return (item if isinstance(item, bytes) else str.encode(item)).decode()
    except (UnicodeError, TypeError):
        return None
