"""How large the result of each OpenVINO operation can be, given finite operands.

Some kernels lose NaN, so the general model must know that none arises. Overflow is ruled out by
these bounds, and where they grow too loose, by checking an operand in each run.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from ortcore.plugin import Array

# A computed tensor that is checked in a run must stay below this.
MODERATE = 2.0**44
# Inputs are checked to stay below this. Larger constants are masks, which may well overflow.
HUGE = 2.0**64
# Below this a sum cannot overflow, even if a mask of the lowest float is added to it.
SAFE = 2.0**102

_MOST_TERMS = 2**36
# No result is larger than the largest float operand.
_KEEPING = frozenset(
    {
        *("Abs", "Relu", "Maximum", "Minimum", "Select", "Gelu", "HSwish", "Swish", "Asinh"),
        *("ReduceMax", "ReduceMin", "MaxPool", "TopK", "GridSample", "Pad", "Broadcast", "Tile"),
        *("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "VariadicSplit"),
        *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Roll"),
    }
)
_SATURATING = frozenset({"Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Atan", "Sign", "Softmax"})
_SUMMING = frozenset({"ReduceSum", "ReduceMean", "CumSum"})


class Operand(Protocol):
    """What a bound depends on, besides an operand's own magnitude."""

    data: Array | None

    @property
    def dims(self) -> tuple[int | None, ...]: ...

    @property
    def is_float(self) -> bool: ...

    def integers(self) -> list[int]: ...


def largest_of(array: Array) -> float:
    """The greatest absolute value, or infinity if there is a NaN."""
    if array.dtype == np.float16:  # NumPy is slow at these, and their bits sort as they do.
        array = np.asarray((array.view(np.uint16) & 0x7FFF).max(initial=0)).view(np.float16)
    if not array.size:
        return 0
    size = max(abs(float(array.min())), abs(float(array.max())))
    return math.inf if math.isnan(size) else size


def result_bound(name: str, operands: Sequence[Operand], peaks: Sequence[float]) -> float | None:
    """A bound on the result and on the sums within it. None if it may not be finite at all."""
    x = operands[0]
    if name in _KEEPING:
        return max(peak for peak, operand in zip(peaks, operands) if operand.is_float)
    if name in _SATURATING:
        return 2
    if name in _SUMMING:
        return peaks[0] * count_of(x.dims[axis] for axis in operands[1].integers())
    if "Convolution" in name:
        return peaks[0] * peaks[1] * count_of(operands[1].dims[1 - ("Backprop" in name) :])
    match name:
        case "Add" | "Subtract":
            return peaks[0] + peaks[1]
        case "Multiply":
            return peaks[0] * peaks[1]
        case "PRelu":
            return peaks[0] * max(peaks[1], 1)
        case "Divide" if (divisor := operands[1].data) is not None and divisor.all():
            return peaks[0] / float(np.abs(divisor).min())
        case "MatMul":
            return peaks[0] * peaks[1] * max(count_of([size]) for size in _inner_sizes(operands))
        case "Convert" | "Floor" | "Ceiling" | "Round":
            return peaks[0] + 1
        case "Interpolate":  # Cubic weights overshoot.
            return peaks[0] * 4
        case "AvgPool":
            return peaks[0] * count_of(x.dims[2:])
        case "FakeQuantize":
            return max(peaks[3:])
    return None


def _inner_sizes(operands: Sequence[Operand]) -> Sequence[int | None]:
    """Either operand may be transposed, but the summed axis is among the last two of both."""
    a, b = (operand.dims[-2:] for operand in operands)
    return min(a, b, key=lambda sizes: sizes.count(None))


def count_of(sizes: Iterable[int | None]) -> int:
    return min(math.prod(_MOST_TERMS if size is None else size for size in sizes), _MOST_TERMS)
