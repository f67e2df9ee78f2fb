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
class Network:
    """Operators, producers first, between named inputs and outputs."""

    ops: Sequence[Op]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
