"""The edge of a run: checking what callers feed, and making what they get back their own."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import InvalidArgument
from ortcore.contract.memory import HOST, Memory, Transfers, Value
from ortcore.graph.model import Port
from ortcore.graph.nodes import Array, numpy_dtype
from ortcore.graph.types import MapType, Type, type_name


class MissingInput(InvalidArgument, ValueError):
    """ONNX Runtime raises ValueError for this."""


class Located:
    """A value with the memory that holds it, which may be of a device that the session lacks."""

    def __init__(self, value: Value, memory: Memory) -> None:
        self._value = value
        self._memory = memory

    def _within(self, transfers: Transfers) -> Value:
        device = self._memory.device
        reachable = device == HOST or device in transfers.memories
        return self._value if reachable else self._memory.download(self._value)


class InputChecker:
    """Turns what a caller feeds for one input into a value that providers accept."""

    def __init__(self, port: Port, transfers: Transfers, *, any_rank: bool = False) -> None:
        self.name = port.name
        self._any_rank = any_rank
        self.optional = isinstance(port.type, ir.OptionalType)
        self._port = port
        self._transfers = transfers
        is_number = isinstance(port.type, ir.TensorType) and port.type.dtype != ir.DataType.STRING
        # An aligned array of this type and shape needs no second look.
        self.dtype = numpy_dtype(port.type.dtype) if is_number else None
        self.accepted_shape: tuple[int, ...] | None = None

    def convert(self, given: Any) -> Value:
        value = self._convert(given, self._port.type)
        if hasattr(value, "shape"):
            self.check_shape(tuple(value.shape))
        return value

    def _convert(self, given: Any, kind: Type) -> Value:
        if isinstance(given, Located):
            given = given._within(self._transfers)
        if kind is None:  # A value of unknown type, between two stages of a cluster.
            return given
        if isinstance(kind, ir.OptionalType):
            return None if given is None else self._convert(given, kind.elem_type)
        if isinstance(kind, ir.SequenceType) and isinstance(given, list | tuple):
            return [self._convert(item, kind.elem_type) for item in given]
        if isinstance(kind, MapType):
            # ONNX Runtime also takes a list of one dict.
            given = given[0] if isinstance(given, list) and len(given) == 1 else given
            if isinstance(given, Mapping):
                return dict(given)
        if isinstance(kind, ir.TensorType) and given is not None:
            return self._tensor(given, kind)
        raise self._wrong_type(type(given).__name__)

    def _tensor(self, given: Any, kind: ir.TensorType) -> Value:
        dtype = numpy_dtype(kind.dtype)
        if self._transfers.locate(given) != HOST:
            array = given
        elif isinstance(given, np.ndarray | np.generic) or hasattr(given, "__array__"):
            array = np.asarray(given)
            if dtype.hasobject and array.dtype.kind in "OUST":
                return self._strings(array)
            if dtype.hasobject and array.dtype.type is np.void and not array.dtype.hasobject:
                items = np.array([item.tobytes() for item in array.flat], object)
                return self._strings(items.reshape(array.shape))
            if not array.dtype.isnative:
                array = array.byteswap().view(array.dtype.newbyteorder("="))
            if array.dtype == dtype:  # `long long` and `long` are equal, but not to every library.
                array = (array if array.flags.aligned else array.copy()).view(dtype)
        else:
            try:
                array = np.array(given, dtype) if dtype.hasobject else _numbers(given, dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise self._wrong_type(f"{type(given).__name__} ({error})") from None
            return self._strings(array) if dtype.hasobject else array
        if array.dtype != dtype:
            raise self._wrong_type(f"{_tensor_type_name(array.dtype)}")
        return array

    def _strings(self, array: Array) -> Array:
        try:
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"Input {self.name!r} is not UTF-8: {error}.") from None
        return np.array(texts, object).reshape(array.shape)

    def _wrong_type(self, actual: str) -> Exception:
        return InvalidArgument(
            f"Unexpected input data type for input {self.name!r}. "
            f"Actual: ({actual}), expected: ({type_name(self._port.type)})."
        )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        declared = self._port.shape
        if self._any_rank and shape != declared:
            return
        if declared is not None:
            both = f"Its shape is {list(shape)}; the model takes {list(declared)}."
            if len(shape) != len(declared):
                raise InvalidArgument(
                    f"Invalid rank for input: {self.name} Got: {len(shape)} "
                    f"Expected: {len(declared)}. {both}"
                )
            for axis, (size, expected) in enumerate(zip(shape, declared)):
                if isinstance(expected, int) and size != expected:
                    raise InvalidArgument(
                        f"Got invalid dimensions for input: {self.name} at index: {axis} "
                        f"Got: {size} Expected: {expected}. {both}"
                    )
        self.accepted_shape = shape


def _numbers(given: Any, dtype: np.dtype[Any]) -> Array:
    """Plain Python numbers take the input's type. Only floating-point types may round them."""
    found = np.array(given)
    if found.dtype.kind in "UST" or (
        found.dtype.hasobject and not all(isinstance(item, Number) for item in found.flat)
    ):
        raise TypeError("not all of it is numbers")
    if dtype.kind not in "iu" or not found.size:
        return found.astype(dtype)
    if found.dtype.kind == "f" and (found != np.trunc(found)).any():
        raise ValueError("a number is not whole")
    if found.dtype.kind in "iu" and not (
        np.iinfo(dtype).min <= int(found.min()) and int(found.max()) <= np.iinfo(dtype).max
    ):
        raise OverflowError("a number is out of bounds")
    # Not from `found`, in which a mixture of types may have lost digits.
    return found.astype(dtype) if found.dtype.kind in "biu" else np.array(given, dtype)


def _tensor_type_name(dtype: np.dtype[Any]) -> str:
    try:
        name = type_name(ir.TensorType(ir.DataType.from_numpy(dtype)))
    except TypeError:
        return str(dtype)
    return name if str(dtype) in name else f"{name}, NumPy's {dtype}"


def owned(outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """Host outputs as contiguous, writable arrays that share memory with nothing else."""
    results = []
    seen = list(inputs)
    for value in outputs:
        if type(value) is np.ndarray:
            flags = value.flags
            if not (flags.writeable and flags.c_contiguous) or _aliases(value, seen):
                value = value.copy()
        elif isinstance(value, list):
            is_maps = value and isinstance(value[0], dict)
            value = list(value) if is_maps else [np.array(item, order="C") for item in value]
        elif isinstance(value, dict):
            value = dict(value)
        seen.append(value)
        results.append(value)
    return results


def _aliases(array: Array, others: Sequence[Value]) -> bool:
    is_view = array.base is not None
    for other in others:
        if type(other) is np.ndarray:
            if other is array or (
                (is_view or other.base is not None) and np.may_share_memory(array, other)
            ):
                return True
        elif isinstance(other, list) and other and type(other[0]) is np.ndarray:  # noqa: SIM102
            if _aliases(array, other):
                return True
    return False
