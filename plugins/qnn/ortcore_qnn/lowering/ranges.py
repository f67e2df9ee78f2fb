"""Bounds on the true values of each operator's float result, from those of its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ortcore_qnn.binding.spec import Op
from ortcore_qnn.interface import FLOAT16_MAX
from ortcore_qnn.lowering.operand import BOOL


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Range") -> "Range":
        return Range(max(self.low, other.low), min(self.high, other.high))


def up_to(magnitude: float) -> Range:
    return Range(-magnitude, magnitude)


ANY, FLOAT16 = up_to(math.inf), up_to(FLOAT16_MAX)

# Their results are elements of their inputs.
MOVING = frozenset(
    {"Reshape", "Transpose", "Concat", "Split", "StridedSlice", "Tile", "ElementWiseSelect"}
    | {"Gather", "GatherElements", "GatherNd", "DepthToSpace", "SpaceToDepth"}
    | {"PoolMax2d", "ReduceMax", "ReduceMin"}
)
_WEIGHTED_SUMS = (
    "Conv2d",
    "Conv3d",
    "DepthWiseConv2d",
    "TransposeConv2d",
    "FullyConnected",
    "MatMul",
)
_FIXED = {
    **dict.fromkeys(("Sigmoid", "Softmax", "ElementWiseNeuron"), Range(0, 1)),
    **dict.fromkeys(("Tanh", "L2Norm", "ElementWiseSign"), up_to(1)),
    **dict.fromkeys(("ElementWiseSin", "ElementWiseCos", "ElementWiseAtan"), up_to(2)),
    **dict.fromkeys(("ElementWiseFloor", "ElementWiseCeil", "ElementWiseRound"), FLOAT16),
    "ElementWiseLog": up_to(20),
    "ElementWiseSquareRoot": Range(0, 256),
}
_ELEMENTWISE: dict[str, Callable[..., Range]] = {
    "ElementWiseAdd": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "ElementWiseSubtract": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "ElementWiseMultiply": lambda a, b: up_to(a.magnitude * b.magnitude),
    "ElementWiseDivide": lambda a, b: up_to(a.magnitude / b.low) if b.low > 0 else ANY,
    "ElementWiseMaximum": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
    "ElementWiseMinimum": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
    "ElementWiseAbs": lambda a: Range(0, a.magnitude),
    "ElementWiseNeg": lambda a: Range(-a.high, -a.low),
    "ElementWiseExp": lambda a: Range(0, math.exp(min(a.high, 20))),
    "Relu": lambda a: Range(max(a.low, 0), max(a.high, 0)),
    "HardSwish": lambda a: Range(-1, max(a.high, 0)),
    # The library's is a little too steep.
    "Gelu": lambda a: Range(-1, 1.01 * max(a.high, 0)),
    "Prelu": lambda a, slope: up_to(a.magnitude * max(slope.magnitude, 1)),
    "Batchnorm": lambda a, scale, bias: up_to(a.magnitude * scale.magnitude + bias.magnitude),
    "ReduceMean": lambda a: a,
}


def result_range(op: Op, given: Sequence[Range]) -> Range:
    """`given` has a range for each input that is an unquantized float."""
    source = op.inputs[0]
    if op.type in MOVING:
        return Range(min(r.low for r in given), max(r.high for r in given))
    if op.type in _ELEMENTWISE:
        return _ELEMENTWISE[op.type](*given)
    if op.type in _WEIGHTED_SUMS and len(given) == len(op.inputs):
        x, weights, *bias = given
        return up_to(x.magnitude * _gain(op, weights) + sum(r.magnitude for r in bias))
    if op.type in ("LayerNorm", "RmsNorm"):
        _, scale, bias_range = given
        return up_to(math.sqrt(source.shape[-1]) * scale.magnitude + bias_range.magnitude)
    if op.type == "ReluMinMax":
        return Range(*(float(np.asarray(op.params[end])) for end in ("min_value", "max_value")))
    if op.type == "Cast":
        return Range(0, 1) if source.dtype == BOOL else FLOAT16
    if op.type == "Dequantize" and source.quant:
        ends = np.iinfo(source.dtype)
        return Range(*source.quant.decode(np.array([ends.min, ends.max])).tolist())
    return _FIXED.get(op.type, ANY)


def _gain(op: Op, weights: Range) -> float:
    """The most that the magnitudes of the weights of one result add up to."""
    shape, data = op.inputs[1].shape, op.inputs[1].data
    summed = {"MatMul": (-2,), "FullyConnected": (1,)}.get(op.type, tuple(range(len(shape) - 1)))
    if data is None:
        return weights.magnitude * math.prod(shape[axis] for axis in summed)
    return float(np.abs(data).sum(summed).max())
