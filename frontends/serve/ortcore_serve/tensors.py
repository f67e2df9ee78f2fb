"""The protocol's tensors: their datatypes, and their binary and listed forms."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ortcore.frontend import Array
from ortcore_serve.errors import RequestError, TooLarge, quoted
from ortcore_serve.options import ServerOptions

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

MAX_RANK = 32
MAX_TENSORS = 4096
_LENGTH = struct.Struct("<I")
# About what Python spends on a string besides its characters.
_STRING_OVERHEAD = 56
# The Python types that a list may hold, by NumPy's kind. Any other kind is floating-point.
_LISTED_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}


class InputReader:
    """Makes one request's arrays. It allocates nothing on a declared shape's word alone."""

    def __init__(self, options: ServerOptions) -> None:
        self.feed: dict[str, Array] = {}
        self._max_elements = options.max_request_bytes
        self._strings_left = options.max_objects

    def add(
        self, name: str, datatype: str, shape: Sequence[Any], data: memoryview | list[Any]
    ) -> None:
        """`data` is the binary form, or the elements as a flat or nested list."""
        try:
            if name in self.feed:
                raise RequestError("it is given twice")
            if (dtype := DTYPES.get(datatype)) is None:
                raise RequestError(f"{quoted(datatype)} is not one of {', '.join(DTYPES)}")
            count = self._count(shape, dtype)
            if isinstance(data, list):
                array = _from_list(_flattened(data, shape), dtype, count)
            else:
                array = _from_binary(data, dtype, count)
        except RequestError as error:
            raise type(error)(f"Input {quoted(name)}: {error}.") from None
        self.feed[name] = array.reshape(shape)

    def _count(self, shape: Sequence[Any], dtype: np.dtype[Any]) -> int:
        if len(shape) > MAX_RANK:
            raise RequestError(f"it has {len(shape)} axes, of at most {MAX_RANK}")
        for size in shape:
            if type(size) is not int or size < 0:
                raise RequestError("its shape must hold whole numbers, none of them negative")
        count = math.prod(shape)
        # An empty tensor's other sizes count too: a model may make outputs of that size.
        if (count or math.prod(filter(None, shape))) > self._max_elements:
            raise RequestError(f"its shape spans more than {self._max_elements} elements")
        if dtype.hasobject:
            self._strings_left -= count
            if self._strings_left < 0:
                raise TooLarge("the request has too many strings")
        return count


def check_tensor_count(*lists: Sequence[object]) -> None:
    if max(map(len, lists)) > MAX_TENSORS:
        raise RequestError(f"A request may name at most {MAX_TENSORS} inputs, and as many outputs.")


def _from_binary(data: memoryview, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.hasobject:
        return np.array(_split_strings(data, count), object)
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            f"it has {len(data)} bytes, where its shape needs {count * dtype.itemsize}"
        )
    if dtype.kind == "b":  # Kernels rely on a boolean being 0 or 1.
        return np.frombuffer(data, np.uint8) != 0
    return np.frombuffer(data, dtype)


def _split_strings(data: memoryview, count: int) -> list[str]:
    strings, end = [], 0
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise RequestError(f"its data ends before its {count} strings do")
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise RequestError("a string is not UTF-8, as ONNX's must be") from None
    if end != len(data):
        raise RequestError(f"{len(data) - end} bytes follow its {count} strings")
    return strings


def _flattened(items: list[Any], shape: Sequence[int]) -> list[Any]:
    if not items or type(items[0]) is not list:
        return items
    level = [items]
    for size in shape:
        if not all(type(item) is list and len(item) == size for item in level):
            raise RequestError(f"its nested lists do not have the shape {list(shape)}")
        level = list(itertools.chain.from_iterable(level))
    return level


def _from_list(items: list[Any], dtype: np.dtype[Any], count: int) -> Array:
    if len(items) != count:
        raise RequestError(f"it has {len(items)} elements, where its shape needs {count}")
    if not _LISTED_TYPES.get(dtype.kind, {int, float}).issuperset(map(type, items)):
        raise RequestError(f"not all of its elements are of the type {DATATYPES[dtype]}")
    try:
        if dtype.hasobject:
            "".join(items).encode()  # JSON can spell half of a surrogate pair.
        if dtype.kind in _LISTED_TYPES:
            return np.array(items, dtype)
        with np.errstate(over="raise"):
            return np.array(items, np.float64).astype(dtype, copy=False)
    except (OverflowError, FloatingPointError, UnicodeEncodeError):
        raise RequestError(f"an element does not fit the type {DATATYPES[dtype]}") from None


def to_binary(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return join_strings([text.encode() for text in array.flat])


def join_strings(strings: Sequence[bytes]) -> bytes:
    return b"".join([_LENGTH.pack(len(string)) + string for string in strings])


def memory_of(array: Array) -> int:
    if not array.dtype.hasobject:
        return array.nbytes
    return sum(map(len, array.flat)) + array.size * _STRING_OVERHEAD


def top_classes(scores: Array, count: int) -> Array:
    """Triton's classification: "SCORE:INDEX" for the highest scores along the last axis."""
    scores = np.atleast_1d(scores)
    order = np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :count]
    best = np.take_along_axis(scores, order, -1).ravel().tolist()
    form = "{:d}:{}" if scores.dtype.kind in "biu" else "{:f}:{}"
    return np.array(list(map(form.format, best, order.flat)), object).reshape(order.shape)
