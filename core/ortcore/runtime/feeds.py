"""Checking what callers feed and ask for, against the model's interface."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ortcore.contract.errors import InvalidArgument
from ortcore.contract.memory import HOST, Memory, Transfers
from ortcore.contract.plan import Interface, Port
from ortcore.contract.types import Array, Value, dtype_of, element_name, split_type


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


class FeedChecker:
    """Checks whole calls.

    With `any_scalar`, an input that is declared a scalar takes any shape, as in ONNX Runtime: some
    tools write "scalar" for "any".
    """

    def __init__(
        self, interface: Interface, transfers: Transfers | None = None, *, any_scalar: bool = False
    ) -> None:
        transfers = transfers or Transfers(())
        self._inputs = [InputChecker(port, transfers) for port in interface.inputs]
        self._overridable = {p.name: InputChecker(p, transfers) for p in interface.overridable}
        self._scalars = {p.name for p in interface.inputs if any_scalar and p.shape == ()}
        self._positions = {port.name: at for at, port in enumerate(interface.outputs)}

    def inputs(self, feed: Mapping[str, Any]) -> tuple[list[Value], tuple[str, ...]]:
        """The model's inputs in order, then any initializers that are fed.

        Also the names of the inputs that need a program of their own (see `Engine`): those
        initializers, and scalars that were given another shape.
        """
        if type(feed) is not dict and not hasattr(feed, "keys"):
            raise TypeError(f"input_feed must be a dict by name, not {type(feed).__name__}.")
        values = []
        left_out = 0
        departures: tuple[str, ...] = ()
        for checker in self._inputs:
            value = feed.get(checker.name)
            if not (
                type(value) is np.ndarray and value.dtype is checker.dtype and value.flags.aligned
            ):
                if checker.name not in feed:
                    self._check_names(feed)
                    left_out += 1
                value = checker.typed(value)
            shape = getattr(value, "shape", None)
            if shape != checker.accepted_shape and shape is not None:
                if checker.name in self._scalars and shape != ():
                    departures += (checker.name,)
                else:
                    checker.check_shape(shape)
            values.append(value)
        if len(values) - left_out != len(feed):
            self._check_names(feed)
            overridden = tuple(name for name in self._overridable if name in feed)
            values += [self._overridable[name].convert(feed[name]) for name in overridden]
            departures += overridden
        return values, departures

    def output_positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names or None, not {names!r}.")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise unknown_name("output", error.args[0], self._positions) from None

    def check_required(self, feed: Mapping[str, Any]) -> None:
        missing = [c.name for c in self._inputs if c.name not in feed and not c.optional]
        if missing:
            raise MissingInput(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        self.check_required(feed)
        valid = [*(checker.name for checker in self._inputs), *self._overridable]
        for name in feed.keys() - set(valid):
            raise unknown_name("input", name, valid)


def unknown_name(side: str, name: object, valid: Collection[str]) -> Exception:
    return InvalidArgument(f"Invalid {side} name: {name}. The model's {side}s are {list(valid)}.")


class InputChecker:
    """Turns what a caller feeds for one input into a value that providers accept."""

    def __init__(self, port: Port, transfers: Transfers) -> None:
        self.name = port.name
        self.optional = port.type.startswith("optional")
        self._element = port.dtype
        # An aligned array of this type needs no conversion, and one of this shape no check.
        self.dtype = None if self._element == np.dtype(object) else self._element
        self.accepted_shape: tuple[int, ...] | None = None
        self._port = port
        self._fixed = [(axis, n) for axis, n in enumerate(port.sizes or ()) if n is not None]
        self._transfers = transfers

    def convert(self, given: Any) -> Value:
        value = self.typed(given)
        if hasattr(value, "shape"):
            self.check_shape(value.shape)
        return value

    def typed(self, given: Any, kind: str | None = None) -> Value:
        """`given` as a value of the input's type, or of a `kind` within that."""
        if type(given) is np.ndarray and kind is None and self._takes_as_it_is(given):
            return given if given.dtype.hasobject else given.view(self.dtype)
        if isinstance(given, Located):
            located, given = given, given._within(self._transfers)
            is_on_device = given is located._value and located._memory.device != HOST
            if is_on_device and kind is None and getattr(given, "dtype", 0) is self.dtype:
                return given
            is_plain = type(given) is np.ndarray and given.dtype is self.dtype
            if is_plain and kind is None and given.flags.aligned:
                return given
        kind = self._port.type if kind is None else kind
        outer, inner = split_type(kind)
        if not kind:  # A value of unknown type, between two stages of a cluster.
            return given
        if outer == "optional":
            return None if given is None else self.typed(given, inner)
        if outer == "seq" and isinstance(given, list | tuple):
            return [self.typed(item, inner) for item in given]
        if outer == "map":
            # ONNX Runtime also takes a list of one dict.
            given = given[0] if isinstance(given, list) and len(given) == 1 else given
            if isinstance(given, Mapping):
                return dict(given)
        if (dtype := dtype_of(kind)) is not None and given is not None:
            return self._tensor(given, dtype)
        raise self._wrong_type(type(given).__name__)

    def _takes_as_it_is(self, array: Array) -> bool:
        """Strings, or numbers whose dtype is an equal object, as that of an unpickled array is."""
        if self._element is None or array.dtype != self._element or not array.flags.aligned:
            return False
        return self.dtype is not None or {str}.issuperset(map(type, array.ravel().tolist()))

    def _tensor(self, given: Any, dtype: np.dtype[Any]) -> Value:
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
            raise self._wrong_type(_tensor_type_name(array.dtype))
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
            f"Actual: ({actual}), expected: ({self._port.type})."
        )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        declared = self._port.shape
        if declared is not None and len(shape) != len(declared):
            problem = f"Invalid rank for input: {self.name} Got: {len(shape)}"
            raise self._wrong_shape(f"{problem} Expected: {len(declared)}.", shape)
        for axis, size in self._fixed:
            if shape[axis] != size:
                problem = f"Got invalid dimensions for input: {self.name} at index: {axis}"
                raise self._wrong_shape(f"{problem} Got: {shape[axis]} Expected: {size}.", shape)
        self.accepted_shape = shape

    def _wrong_shape(self, problem: str, shape: tuple[int, ...]) -> Exception:
        declared = list(self._port.shape or ())
        return InvalidArgument(f"{problem} Its shape is {list(shape)}; the model takes {declared}.")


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
    if dtype.kind in "USTMm" or dtype.type is np.void:
        return str(dtype)
    name = f"tensor({element_name(dtype)})"
    return name if str(dtype) in name else f"{name}, NumPy's {dtype}"
