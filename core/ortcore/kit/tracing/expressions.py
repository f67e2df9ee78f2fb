"""Elementwise results that are not computed until they are needed."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.chains import Chain
from ortcore.kit.tracing.shape_arithmetic import SizeArray
from ortcore.kit.views import Ints, View

DType: TypeAlias = np.dtype[Any]

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def wide(dtype: DType) -> DType:
    """The type that kernels compute `dtype` in."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def is_float(dtype: DType) -> bool:
    return wide(dtype).kind == "f"


@dataclass(eq=False)
class Expression:
    """`formula` has {0}, {1}... for the operands, each in its wide type. See docs/kit.md.

    An operand on the host has one element, and is passed as an argument of the kernel.
    """

    formula: str
    operands: tuple["Tensor", ...]
    dtype: DType
    shape: Ints
    # Set once it has been computed, so that later readers load it.
    stored: View | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# A constant, or the result of shape arithmetic.
HOST_TENSORS = np.ndarray, SizeArray
# What operators take and return.
Tensor: TypeAlias = Array | SizeArray | View | Expression


def stored_or_self(tensor: Tensor) -> Tensor:
    """The view of an expression that has been computed. Any other tensor is unchanged."""
    return (tensor.stored or tensor) if isinstance(tensor, Expression) else tensor


def chain_of(tensor: View | Expression) -> Chain[Any]:
    """The views that computing `tensor` loads, and the expressions that it evaluates."""

    def operands(term: View | Expression) -> list[Tensor] | None:
        if isinstance(term, View):
            return None
        return [stored_or_self(x) for x in term.operands if not isinstance(x, HOST_TENSORS)]

    return Chain(stored_or_self(tensor), operands)
