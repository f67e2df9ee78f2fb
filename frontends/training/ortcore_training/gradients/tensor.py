"""A value of the graph under construction. Arithmetic on it adds nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, constant, dims, tensor_dtype
from ortcore_training.gradients.shapes import Shapes

# A size: a number if it is known before a run, and otherwise an int64 vector of one entry.
Extent: TypeAlias = "int | Tensor"

END = 2**63 - 1
_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


class Graph(Protocol):
    """What a tensor needs of its builder."""

    opsets: dict[str, int]
    shapes: Shapes

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor: ...

    def ops(self, op_type: str, count: int, *operands: Any, **attributes: Any) -> list[Tensor]: ...

    def tensor(self, operand: Any, like: Tensor | None = None) -> Tensor: ...


def _operator(op_type: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self.op(op_type, other)


def _reflected(op_type: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self.graph.op(op_type, other, self)


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    value: ir.Value

    # NumPy then leaves `array * tensor` to the tensor.
    __array_ufunc__ = None
    __add__ = __radd__ = _operator("Add")
    __sub__, __rsub__ = _operator("Sub"), _reflected("Sub")
    __truediv__, __rtruediv__ = _operator("Div"), _reflected("Div")
    # For sizes, which are not negative.
    __floordiv__, __rfloordiv__ = _operator("Div"), _reflected("Div")
    __matmul__ = _operator("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __mul__(self, other: Any) -> Tensor:
        return self if isinstance(other, int | float) and other == 1 else self.op("Mul", other)

    __rmul__ = __mul__

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """The result of a new node whose first input is this tensor."""
        return self.graph.op(op_type, self, *operands, **attributes)

    @property
    def dtype(self) -> ir.DataType | None:
        return tensor_dtype(self.value)

    @property
    def dims(self) -> tuple[int | None, ...] | None:
        """The shape with None for each free size, or None if even the rank is unknown."""
        return dims(self.value)

    @property
    def rank(self) -> int:
        if self.dims is None:
            raise Unsupported(f"the rank of {self.value.name!r} is unknown", "shape")
        return len(self.dims)

    @property
    def constant(self) -> Array | None:
        return constant(self.value)

    def size(self, axis: int) -> Extent:
        shape = self.graph.shapes.of(self.value)
        if shape is not None and isinstance(known := shape[axis], int):
            return known
        return self.op("Shape", start=axis, end=axis + 1 or None)

    def sizes(self) -> list[Extent]:
        return [self.size(axis) for axis in range(self.rank)]

    def shape(self) -> Tensor:
        is_static = self.dims is not None and None not in self.dims
        return self.graph.tensor(self.dims) if is_static else self.op("Shape")

    def has_shape_of(self, other: Tensor) -> bool:
        """Whether that holds in every run, as far as can be proved."""
        shape = self.graph.shapes.of(self.value)
        return shape is not None and shape == self.graph.shapes.of(other.value)

    def cast(self, dtype: ir.DataType) -> Tensor:
        return self if self.dtype == dtype else self.op("Cast", to=int(dtype))

    def cast_like(self, other: Tensor) -> Tensor:
        return self.op("CastLike", other) if other.dtype is None else self.cast(other.dtype)

    def widened(self) -> Tensor:
        """As float32, if it is a 16-bit float."""
        return self.cast(ir.DataType.FLOAT) if self.dtype in _NARROW else self

    def reshape(self, sizes: Sequence[Extent] | Tensor) -> Tensor:
        return self.op("Reshape", sizes, allowzero=1)

    def reshape_like(self, other: Tensor) -> Tensor:
        return self if self.has_shape_of(other) else self.reshape(other.shape())

    def expand_like(self, other: Tensor) -> Tensor:
        return self if self.has_shape_of(other) else self.op("Expand", other.shape())

    def zeros_like(self) -> Tensor:
        return self.zeros(self.shape())

    def zeros(self, sizes: Sequence[Extent] | Tensor) -> Tensor:
        """Of this tensor's type."""
        zero = np.zeros(1, (self.dtype or ir.DataType.FLOAT).numpy())
        return self.graph.op("ConstantOfShape", sizes, value=zero).cast_like(self)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return self.op("Squeeze", axes) if axes else self

    def transpose(self, *order: int) -> Tensor:
        return self if order == tuple(range(len(order))) else self.op("Transpose", perm=order)

    def swap(self, first: int = -2, second: int = -1) -> Tensor:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def slice(self, axis: int, start: Extent, end: Extent = END, step: int = 1) -> Tensor:
        return self.op("Slice", [start], [end], [axis], [step])

    def split(self, axis: int, sizes: Sequence[Extent]) -> list[Tensor]:
        return self.graph.ops("Split", len(sizes), self, sizes, axis=axis)

    def sum(self, axes: Iterable[int], *, keepdims: bool = True) -> Tensor:
        listed = list(axes)
        return self.op("ReduceSum", listed, keepdims=int(keepdims)) if listed else self

    def mean(self, axes: Iterable[int]) -> Tensor:
        listed = list(axes)
        return self.op("ReduceMean", listed) if listed else self

    def equals(self, other: Any) -> Tensor:
        return self.op("Equal", other)

    def where(self, chosen: Any, otherwise: Any = 0) -> Tensor:
        """With this tensor as the condition. Unlike a product, it drops NaN and infinity."""
        return self.op("Where", chosen, otherwise)

    def sum_to(self, x: Tensor) -> Tensor:
        """Undo a broadcast from the shape of `x`."""
        have, want = self.graph.shapes.of(self.value), self.graph.shapes.of(x.value)
        if have is None or want is None:
            return _sum_to_any_rank(self, x)
        result = self.sum(range(len(have) - len(want)), keepdims=False)
        pairs = list(enumerate(zip(have[len(have) - len(want) :], want)))
        result = result.sum(axis for axis, (old, new) in pairs if new == 1 and old != 1)
        for axis, (old, new) in pairs:
            if old != new and not isinstance(new, int):
                result = _sum_if_broadcast(result, axis, x.size(axis))
        return result


def _sum_if_broadcast(g: Tensor, axis: int, wanted: Extent) -> Tensor:
    """Sum over an axis of copies, which has size 1 in a run that broadcast nothing."""
    sizes, size = g.sizes(), g.graph.tensor([g.size(axis)])
    sizes[axis : axis + 1] = size.equals(wanted).where(1, size), wanted
    return g.reshape(sizes).sum([axis], keepdims=False)


def _sum_to_any_rank(g: Tensor, x: Tensor) -> Tensor:
    if x.dims is not None and all(size is not None and size > 1 for size in x.dims):
        return g.reshape([-1, *x.sizes()]).sum([0], keepdims=False)
    have, want = g.shape(), x.shape()
    missing = have.op("Shape") - want.op("Shape")
    differs = have.equals(want.op("Pad", [missing, 0], 1)).op("Not")
    axes = differs.op("NonZero").squeeze(0)
    return g.op("ReduceSum", axes, noop_with_empty_axes=1).reshape(want)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else parts[0].op("Concat", *parts[1:], axis=axis)


def arange(graph: Graph, count: Extent) -> Tensor:
    limit = graph.tensor(np.int64(count)) if isinstance(count, int) else count.reshape([])
    return graph.op("Range", 0, limit, 1)


def as_scalar(size: Extent, like: Tensor) -> int | Tensor:
    """A size as an operand of arithmetic with `like`."""
    return size if isinstance(size, int) else size.reshape([]).cast_like(like)


def at_least(size: Extent, least: int) -> Extent:
    return max(size, least) if isinstance(size, int) else size.op("Max", least)
