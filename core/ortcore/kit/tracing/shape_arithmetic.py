"""Shape arithmetic on the host, whose elements may be sizes that depend on the length."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.kit.sizes import Lengths, Size, present
from ortcore.kit.views import Ints

_INT64 = np.dtype(np.int64)
# Operators that only move the elements of their first input, or for Concat of all.
_MOVEMENT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Gather", "Slice", "Split", "Concat"),
}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Cast", "CastLike", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"),
}


@dataclass(frozen=True, eq=False)
class SizeArray:
    """A small array of signed integers or booleans, of which some are `Size` objects."""

    elements: Array
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Ints:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def size(self) -> int:
        return self.elements.size

    def reshape(self, *shape: Any) -> "SizeArray":
        return SizeArray(self.elements.reshape(*shape), self.dtype)

    def ravel(self) -> "SizeArray":
        return self.reshape(-1)

    def tolist(self) -> Any:
        return self.elements.tolist()

    def item(self) -> Any:
        return self.elements.item()

    def at_present_length(self) -> Array:
        return np.array([*map(present, self.elements.flat)], self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Rules out the lengths at which it would differ."""
        return np.array([*map(int, self.elements.flat)], dtype or self.dtype).reshape(self.shape)


def array_of(elements: Sequence[Any], shape: Ints = (), dtype: np.dtype[Any] = _INT64) -> Any:
    """A `SizeArray` if any element is a `Size`, and otherwise NumPy's array."""
    if not any(type(element) is Size for element in elements):
        return np.array(elements, dtype).reshape(shape)
    return SizeArray(np.fromiter(elements, object).reshape(shape), dtype)


def host_function(node: ir.Node, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A step's function for a node of shape arithmetic, given its kernel for NumPy's arrays."""
    op_type = "" if node.domain else node.op_type
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")

    def step(trace: object, *inputs: Any) -> Any:
        if op_type == "Shape":
            sizes = inputs[0].shape[start:end]
            return array_of(sizes, (len(sizes),))
        if op_type == "Size":
            return array_of([inputs[0].size])
        if any(type(x) is SizeArray for x in inputs):
            if op_type in _MOVEMENT:
                return _moved(kernel, inputs, len(inputs) if op_type == "Concat" else 1)
            if op_type in _ELEMENTWISE and (result := _at_every_length(kernel, inputs)) is not None:
                return result
            inputs = tuple(map(_plain, inputs))
        result = kernel(*inputs)
        return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)

    return step


def _plain(x: Any) -> Any:
    return np.asarray(x) if type(x) is SizeArray else x


def _moved(kernel: Callable[..., Any], inputs: Sequence[Any], count: int) -> Any:
    """The kernel moves the positions of the first `count` inputs' elements, in their place."""
    elements: list[Any] = []
    positions = []
    for x in inputs[:count]:
        positions.append(len(elements) + np.arange(x.size).reshape(x.shape))
        elements += x.ravel().tolist()

    def picked(chosen: Array) -> Any:
        return array_of([elements[at] for at in np.ravel(chosen)], chosen.shape, inputs[0].dtype)

    result = kernel(*positions, *map(_plain, inputs[count:]))
    return tuple(map(picked, result)) if isinstance(result, tuple) else picked(result)


def _at_every_length(kernel: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The kernel gets one more axis, of lengths. Gives None if the result is no `SizeArray`."""
    arrays = (x for x in inputs if type(x) is SizeArray)
    lengths = next(n.lengths for x in arrays for n in x.elements.flat if type(n) is Size)
    # Some other length may divide by zero.
    with contextlib.suppress(ArithmeticError, ValueError):
        result = kernel(*[_by_length(x, lengths) for x in inputs])
        if result.dtype.kind in "ib" and result.shape[-1] == len(lengths.served):
            rows = result.reshape(-1, len(lengths.served)).tolist()
            return array_of([*map(lengths.size, rows)], result.shape[:-1], result.dtype)
    return None


def _by_length(x: Any, lengths: Lengths) -> Array:
    if type(x) is not SizeArray:
        return np.asarray(x)[..., None]
    count = len(lengths.served)
    rows = [n.values if type(n) is Size else (n,) * count for n in x.elements.flat]
    table = np.array(rows).astype(x.dtype).reshape(*x.shape, count)
    return np.where(lengths.served, table, table[..., lengths.at, None])
