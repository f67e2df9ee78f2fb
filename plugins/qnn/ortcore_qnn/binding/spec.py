"""A QNN graph as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]

# A bool, int or float is a bool, uint32 or float32 scalar, and a sequence is a uint32 tensor.
# NumPy's scalars and arrays keep their own type.
Parameter: TypeAlias = bool | int | float | np.generic | Sequence[Any] | NDArray[Any]


@dataclass(frozen=True)
class Quant:
    """real = scale * (stored - zero_point), with one pair for the tensor or for each channel."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    def encode(self, real: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Rounded as ONNX does it: in float32, with ties to even."""
        scales, zero_points = self._broadcast(real.ndim)
        steps, limits = np.rint(real / scales) + zero_points, np.iinfo(dtype)
        return np.asarray(np.clip(steps, limits.min, limits.max), dtype, order="C")

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        scales, zero_points = self._broadcast(stored.ndim)
        with np.errstate(over="ignore"):
            return np.asarray((stored.astype(np.float32) - zero_points) * scales)

    def _broadcast(self, rank: int) -> list[NDArray[np.float32]]:
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return [np.array(v, np.float32).reshape(shape) for v in (self.scales, self.zero_points)]


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: np.dtype[Any]
    shape: Shape
    quant: Quant | None = None
    # The contents of a static tensor.
    data: NDArray[Any] | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    type: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    params: Mapping[str, Parameter] = field(default_factory=dict)


@dataclass(frozen=True)
class GraphSpec:
    """Operators, producers first, between named inputs and outputs."""

    ops: Sequence[Op]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
