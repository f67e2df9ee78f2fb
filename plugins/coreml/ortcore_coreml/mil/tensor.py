"""Tensors of a program under construction, and the one function that adds an operation.

A program has three types: its float type, int32 for every integer, and bool.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array, Context, TensorAlgebra, Unsupported, checked_axis
from ortcore_coreml import sdk

Bounds: TypeAlias = tuple[int, int]
Operand: TypeAlias = "Tensor | Array | float"
# Takes an operation's name, its tensors by parameter, and its results.
Watch: TypeAlias = Callable[[str, Mapping[str, Sequence["Tensor"]], Sequence["Tensor"]], None]

INT, BOOL = np.dtype(np.int32), np.dtype(np.bool_)
SINGLE, HALF = np.dtype(np.float32), np.dtype(np.float16)
INT_RANGE = (-(2**31), 2**31 - 1)
MAX_RANK = 5

_MIL_NAMES: dict[np.dtype[Any], str] = {SINGLE: "fp32", HALF: "fp16", INT: "int32", BOOL: "bool"}
_DTYPES = {name: dtype for dtype, name in _MIL_NAMES.items()}
# MIL's names for ONNX's operators of two operands.
_ELEMENTWISE = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "real_div",
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Equal": "equal",
    "Less": "less", "LessOrEqual": "less_equal",
    "Greater": "greater", "GreaterOrEqual": "greater_equal",
}  # fmt: skip
# A constant this large stands for "as large as can be", as in attention masks.
_SENTINEL = 1e9
# These only select among the elements of their data, so they keep its bounds.
MOVERS = frozenset(
    {"reshape", "transpose", "squeeze", "expand_dims", "slice_by_index", "tile", "split", "gather"}
    | {"gather_nd", "gather_along_axis", "reduce_max", "reduce_min", "identity"}
)


class Dynamic(Unsupported):
    """The node could be built if the shapes of a call were known."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "shape")


@dataclass
class BuildState:
    """What the tensors of one program share while it is built."""

    floats: np.dtype[Any]
    context: Context
    # Sees each operation that is added, but for those that it adds itself.
    watch: Watch | None = None
    # The node being built, as messages name it.
    subject: str = ""
    # By position: the values that an integer input may hold, and the fault if it holds others.
    limits: dict[int, list[tuple[int, int, str]]] = field(default_factory=dict)
    # Masks of elements that went wrong, each with its fault.
    alarms: list[tuple["Tensor", str]] = field(default_factory=list)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        token = _state.set(self)
        try:
            yield
        finally:
            _state.reset(token)


_state = contextvars.ContextVar[BuildState]("build_state")


def build_state() -> BuildState:
    return _state.get()


class Tensor(TensorAlgebra):
    """A MIL variable, or a constant that becomes one when an operation reads it."""

    def __init__(self, source: Any) -> None:
        is_constant = isinstance(source, np.ndarray | np.generic)
        # In the model's own type: a slice's int64 bounds may not fit int32 until clamped.
        self.data: Array | None = np.asarray(source) if is_constant else None
        self._var = None if is_constant else source
        self.shape: tuple[int | None, ...] = tuple(
            int(size) if isinstance(size, int | np.integer) else None for size in source.shape
        )
        self.dtype = storage_type(source.dtype) if is_constant else _numpy_type(source.dtype)
        # Integers are known to be within these.
        self.bounds = INT_RANGE if self.dtype == INT else (0, 1)
        if self.data is not None and self.data.size and self.dtype == INT:
            self.bounds = int(self.data.min()), int(self.data.max())
        # The position of the program's input whose elements these are.
        self.source: int | None = None
        # A vector or a scalar of sizes, entry by entry: numbers, or tensors of shape [1].
        self.entries: list[int | Tensor] | None = None

    @property
    def var(self) -> Any:
        if self._var is None:
            assert self.data is not None
            if not self.data.size:
                raise Unsupported("Core ML has no empty tensors", "shape")
            self._var = sdk.mil().Builder.const(val=_stored(self.data, self.dtype)[()])
        return self._var

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.rank)

    def fixed(self, axis: int) -> int:
        if (size := self.shape[self.axis(axis)]) is None:
            raise Dynamic(f"the size of axis {self.axis(axis)} must be known")
        return size

    def weights(self, what: str) -> Array:
        """The data of an operand that Core ML takes only as a constant."""
        if self.data is None:
            raise Unsupported(f"Core ML needs {what} to be constant", "constant")
        return self.data

    def settings(self, what: str) -> list[Any]:
        """The entries of an operand that decides a shape, which a call would fix."""
        if self.data is None:
            raise Dynamic(f"{what} must be known")
        return self.data.ravel().tolist()

    def within(self, low: int, high: int) -> "Tensor":
        """Narrow the known bounds of these integers."""
        if self.data is None and self.dtype == INT:
            self.bounds = max(low, self.bounds[0]), min(high, self.bounds[1])
        return self

    def to(self, dtype: np.dtype[Any]) -> "Tensor":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        result = op("cast", x=self, dtype=_MIL_NAMES[dtype])
        return result.within(0, 1) if self.dtype == BOOL else result

    def halved(self) -> "Tensor":
        """Rounded as float16 would hold it."""
        return self.to(HALF).to(self.dtype)

    def like(self, other: Operand) -> "Tensor":
        """`other` as a tensor, of this one's type if it is a number or an array."""
        if isinstance(other, Tensor):
            return other
        tensor = Tensor(np.asarray(other, SINGLE if self.is_float else None))
        tensor.dtype = self.dtype
        return tensor

    def apply(self, name: str, other: Operand) -> "Tensor":
        return op(name, x=self, y=self.like(other))

    def combine(self, op_type: str, other: Operand) -> "Tensor":
        return self.apply(_ELEMENTWISE[op_type], other)

    def __floordiv__(self, other: Operand) -> "Tensor":
        return self.apply("floor_div", other)

    def equals(self, other: Operand) -> "Tensor":
        return self.apply("equal", other)

    def differs(self, other: Operand) -> "Tensor":
        return self.apply("not_equal", other)

    def __invert__(self) -> "Tensor":
        return op("logical_not", x=self)


def storage_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return BOOL if dtype == BOOL else INT if dtype.kind in "iu" else build_state().floats


def mil_type(dtype: np.dtype[Any]) -> Any:
    return sdk.mil().types.string_to_builtin(_MIL_NAMES[dtype])


def _numpy_type(builtin: Any) -> np.dtype[Any]:
    return _DTYPES[sdk.mil().types.builtin_to_string(builtin)]


def ints(values: Sequence[int] | Array | int) -> Tensor:
    return Tensor(np.asarray(values, np.int64))


def _stored(data: Array, dtype: np.dtype[Any]) -> Array:
    """coremltools narrows constants without a word, and turns INT64_MIN into 0."""
    if dtype == INT and not INT_RANGE[0] <= int(data.min()) <= int(data.max()) <= INT_RANGE[1]:
        raise Unsupported("one of its constants does not fit Core ML's 32-bit integers", "inexact")
    if dtype == HALF and data.dtype != HALF:
        size, limits = np.abs(data), np.finfo(HALF)
        if ((size > limits.max) & (size < _SENTINEL)).any():
            raise Unsupported("one of its constants does not fit float16", "inexact")
        # An infinite mask gives NaN when multiplied by 0, and so does an epsilon that is lost.
        least = limits.smallest_subnormal if data.size == 1 else 0
        data = np.where(np.isinf(data), data, np.sign(data) * np.clip(size, least, limits.max))
    return np.asarray(data, dtype, order="C")


def ops(name: str, **arguments: Any) -> list[Tensor]:
    """Add an operation. Floats among the arguments get the program's float type."""
    given = {key: value for key, value in arguments.items() if value is not None}
    operands = {key: found for key, value in given.items() if (found := _tensors_in(value))}
    for key, tensors in operands.items():
        variables = [tensor.var for tensor in tensors]
        given[key] = variables if isinstance(given[key], list) else variables[0]
    try:
        outputs = getattr(sdk.mil().Builder, name)(**given)
    except ValueError as error:  # It refuses the operands. Any other error is a bug.
        raise Unsupported(f"coremltools rejects it: {sdk.brief(error)}", "operator") from error
    results = list(map(_result, outputs if isinstance(outputs, list | tuple) else [outputs]))
    if name in MOVERS:
        for result in results:
            result.within(*arguments["x"].bounds)
    if watch := build_state().watch:
        build_state().watch = None
        try:
            watch(name, operands, results)
        finally:
            build_state().watch = watch
    return results


def op(name: str, **arguments: Any) -> Tensor:
    return ops(name, **arguments)[0]


def _tensors_in(argument: Any) -> list[Tensor]:
    if isinstance(argument, float):
        return [Tensor(np.float32(argument))]
    entries = argument if isinstance(argument, list) else [argument]
    return [entry for entry in entries if isinstance(entry, Tensor)]


def _result(var: Any) -> Tensor:
    tensor = Tensor(var)
    if tensor.rank > MAX_RANK:
        raise Unsupported(f"it needs a tensor of more than {MAX_RANK} axes", "shape")
    if any(size is not None and size < 1 for size in tensor.shape):
        raise Unsupported("Core ML has no empty tensors", "shape")
    if var.val is not None and tensor.dtype == HALF and not tensor.rank:
        # coremltools would fold it into a float32.
        return Tensor(np.float16(var.val))
    if var.val is not None:
        tensor.data = np.asarray(var.val).reshape(var.shape)
        if tensor.dtype == INT:
            tensor.bounds = int(tensor.data.min()), int(tensor.data.max())
    return tensor
