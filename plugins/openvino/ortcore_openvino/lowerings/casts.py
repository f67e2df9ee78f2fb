"""Changes of element type."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import element_type
from ortcore_openvino.building.checks import bounded, unproven
from ortcore_openvino.building.numbers import intersection, whole
from ortcore_openvino.building.tensor import (
    BOOL,
    EXACT_RANGE,
    FLOAT,
    INT,
    Tensor,
    elementwise,
    maximum,
    op,
    type_range,
    where,
)
from ortcore_openvino.table import TENSORS, lowers, result_in

_HALF = np.finfo(np.float16)


@lowers("Cast", "CastLike", since=6, types=TENSORS, check=result_in(TENSORS))
def cast(
    x: Tensor,
    like: Tensor | None = None,
    *,
    node: ir.Node,
    to: int = 0,
    saturate: int = 1,
    round_mode: str = "up",
) -> Tensor:
    source, target = (element_type(v) for v in (node.inputs[0], node.outputs[0]) if v)
    if source == target:
        return x
    if target == BOOL:
        return elementwise("NotEqual", x, 0)
    if target == np.float16 and source != BOOL:
        return round_to_half(x.to(FLOAT))
    if target.kind == "f":
        return x.to(FLOAT)
    return _truncate(x, target) if x.is_float else x.to(INT)


def _truncate(x: Tensor, target: np.dtype[Any]) -> Tensor:
    low, high = intersection(type_range(target), EXACT_RANGE)
    fits = (x > low - 1) & (x < high + 1)
    x.state.faults[~fits] = f"{x.state.subject}: a float does not fit the integer type"
    # A conversion that OpenVINO fuses into the node before it may round to nearest.
    return whole(where(fits, where(x < 0, op("Ceiling", x), op("Floor", x)), 0), (low, high))


def round_to_half(x: Tensor) -> Tensor:
    """The nearest float16, held in float32. OpenVINO drops a conversion there and back."""
    size = op("Abs", x)
    # Just beside a power of two the logarithm may err, where either spacing gives that power.
    logarithm = op("Log", maximum(size, float(_HALF.smallest_normal)))
    exponent = op("Floor", logarithm * (1 / math.log(2)))
    spacings = 2.0 ** np.arange(_HALF.minexp - 1, _HALF.maxexp + 1) * float(_HALF.eps)
    spacings[0] = spacings[1]
    place = op("Clamp", exponent + (1 - _HALF.minexp), min=0.0, max=len(spacings) - 1.0)
    spacing = op("Gather", x.constant(spacings), place.to(INT), 0)
    rounded = op("Round", x / spacing, mode="half_to_even") * spacing
    result = where(op("Abs", rounded) > float(_HALF.max), x * math.inf, rounded)
    if x.non_finite:
        return result
    return bounded(result, x.peak * 2, x) if x.peak < float(_HALF.max) else unproven(result)
