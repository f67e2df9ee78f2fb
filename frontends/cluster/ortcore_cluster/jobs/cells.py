"""Converting one cell of a data set to one row of a model's input."""

import reprlib
from typing import Any

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore.frontend import Array, InputChecker, Port, Transfers

# Beyond this a float may be a rounded integer.
_EXACT_FLOATS = 2**53


class BadRow(Exception):
    """Its message goes into the row's `error`."""


class CellReader:
    """Allows a conversion only if it is exact, or merely rounds a float."""

    def __init__(self, port: Port) -> None:
        if port.dtype is None or port.shape == ():
            what = "a scalar" if port.shape == () else port.type
            raise InvalidArgument(
                f"A job stacks rows along each input's first axis, and {port.name!r} is {what}."
            )
        self.name = port.name
        self._dtype = port.dtype
        self._is_float = "float" in self._dtype.name or self._dtype.kind == "c"
        self._shape = None if port.shape is None else port.shape[1:]
        self._checker = InputChecker(Port(port.name, port.type, self._shape), Transfers(()))

    def read(self, cell: Any) -> Array:
        if cell is None:
            raise self._bad("is missing or null")
        array = self._texts(cell) if self._dtype.hasobject else self._numbers(cell)
        return array if array.shape == self._checker.accepted_shape else self._shaped(array)

    def _bad(self, fault: str) -> BadRow:
        return BadRow(f"Column {self.name!r} {fault}.")

    def _texts(self, cell: Any) -> Array:
        array = np.array(cell, object)
        for at, item in enumerate(array.flat):
            try:
                array.flat[at] = item.decode() if isinstance(item, bytes) else str.__str__(item)
            except (UnicodeDecodeError, TypeError):
                raise self._bad(f"has {reprlib.repr(item)} where the model takes text") from None
        return array

    def _numbers(self, cell: Any) -> Array:
        try:
            array = np.asarray(cell)
            if array.dtype.hasobject:  # Perhaps an array of arrays, as pandas makes.
                array = np.asarray(array.tolist())
        except ValueError:
            raise self._bad("is ragged: its lists differ in length") from None
        if array.dtype == self._dtype:
            return array
        if array.dtype.kind not in "biuf":
            array = self._as_floats(cell, array)
        with np.errstate(all="ignore"):
            cast = array.astype(self._dtype)
            if self._is_float:
                changed = np.isfinite(array) & ~np.isfinite(cast)
            else:
                changed = cast != array
                if array.dtype.kind == "f":
                    changed |= np.abs(array) >= _EXACT_FLOATS
        if changed.any():
            raise self._bad(f"has {array[changed].flat[0]}, which {self._dtype} cannot hold")
        return cast

    def _as_floats(self, cell: Any, array: Array) -> Array:
        """For decimals and integers past 64 bits. Text is not read as a number."""
        for item in np.array(cell, object).flat:
            if item is None:
                raise self._bad("has a null among its values")
            if isinstance(item, str | bytes | complex) or not hasattr(item, "__float__"):
                raise self._bad(f"has {reprlib.repr(item)} where the model takes {self._dtype}")
        try:
            return array.astype(np.float64)
        except (OverflowError, TypeError, ValueError):
            raise self._bad(f"has a value that {self._dtype} cannot hold") from None

    def _shaped(self, array: Array) -> Array:
        if array.ndim == 0 and self._shape == (1,):
            return array.reshape(1)
        try:
            self._checker.check_shape(array.shape)
        except InvalidArgument:
            given, wanted = list(array.shape), list(self._shape or ())
            raise self._bad(
                f"has shape {given}, and the model takes rows of shape {wanted}"
            ) from None
        return array
