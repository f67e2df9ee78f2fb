"""An ONNX value as the NPU holds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcore.plugin import Array, Unsupported, checked_axis
from ortcore_qnn.binding.spec import Quant, Shape, Tensor
from ortcore_qnn.interface import FLOAT16_MAX, INT32_MAX

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.bool_)

# Attention masks hold -inf or their type's lowest value. This stands in for them, and whatever is
# below the threshold after scores have been added counts as masked.
MASK, MASK_THRESHOLD = -32768.0, -16384.0

Order = tuple[int, ...]


class Malformed(Unsupported):
    """The node is invalid, so its function is not tried either. The last provider reports it."""


@dataclass(frozen=True, eq=False)
class Operand:
    """`tensor` holds the value's elements with its axes in `order`, under any shape.

    So transposing and reshaping cost nothing until an operator needs another order, and a network
    of convolutions stays channels-last from one edge of its partition to the other.
    """

    tensor: Tensor
    shape: Shape
    order: Order
    # If some elements may be MASK in place of a far lower value: how much may still be added to
    # them before they pass MASK_THRESHOLD.
    headroom: float = 0.0

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape | None = None) -> "Operand":
        shape = tensor.shape if shape is None else shape
        return cls(tensor, shape, tuple(range(len(shape))))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def masked(self) -> bool:
        return self.headroom > 0

    @property
    def quant(self) -> Quant | None:
        return self.tensor.quant

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that operators compute in. Quantized values are real numbers."""
        return FLOAT if self.quant else storage_type(self.tensor.dtype)

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    @property
    def data(self) -> Array | None:
        """The value of a constant."""
        if (stored := self.tensor.data) is None:
            return None
        if self.quant:
            stored = self.quant.decode(stored)
        return stored.reshape(self.stored(self.shape)).transpose(np.argsort(self.order))

    def known(self, what: str) -> Array:
        if (data := self.data) is None:
            raise Unsupported(f"QNN needs {what} to be constant")
        return data

    def stored(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        """Something given for each axis, rearranged as the axes are stored."""
        return tuple(by_axis[axis] for axis in self.order)

    def position(self, axis: int) -> int:
        """Where an axis, which may be negative, is stored."""
        return self.order.index(self.axis(axis))

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.rank)

    def transposed(self, *perm: int) -> "Operand":
        shape = tuple(self.shape[axis] for axis in perm)
        return replace(self, shape=shape, order=tuple(perm.index(axis) for axis in self.order))

    def unmasked(self) -> "Operand":
        return replace(self, headroom=0.0)

    def as_mask(self) -> "Operand":
        return replace(self, headroom=MASK_THRESHOLD - MASK)


def storage_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The NPU computes in float16 whichever float it is given, and has one type of integer."""
    return INT if dtype.kind in "iu" else FLOAT if dtype == np.float16 else dtype


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def constant(value: Any, dtype: Any = None) -> Operand:
    """A Python float is float32. The data is checked only if an operator comes to read it."""
    array = np.asarray(value, FLOAT if dtype is None and type(value) is float else dtype)
    masked = array.dtype.kind == "f" and array.size > 0 and array.min().item() <= -FLOAT16_MAX
    x = Operand.of(Tensor(array.dtype, array.shape, data=array))
    return x.as_mask() if masked else x


def narrowed(data: Array) -> Array:
    """A constant in its storage type, if that loses nothing but precision."""
    if data.size and data.dtype.kind in "iu":
        if max(data.max().item(), -data.min().item()) > INT32_MAX:
            raise Unsupported("a constant does not fit the NPU's 32-bit integers", "type")
    elif data.size and storage_type(data.dtype) == FLOAT:
        if not data.max().item() <= FLOAT16_MAX:
            raise Unsupported("a constant is not finite or does not fit float16", "type")
        if data.min().item() < -FLOAT16_MAX:
            data = np.where(data < -FLOAT16_MAX, MASK, data)
    return np.asarray(data, storage_type(data.dtype), order="C")
