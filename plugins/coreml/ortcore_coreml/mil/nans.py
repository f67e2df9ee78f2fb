"""Keeping NaN through operations that pick the greater or lesser of their operands.

MIL does not say what these make of NaN, and the minimum and maximum of Apple's GPUs drop it.
Programs in float16 are left alone: they decline a call before NaN reaches such an operation.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import SINGLE, Tensor


def possible_in(x: Tensor) -> bool:
    return x.dtype == SINGLE and (x.data is None or bool(np.isnan(x.data).any()))


def restored(result: Tensor, *operands: Tensor | None) -> Tensor:
    """An elementwise `result`, with NaN wherever an operand has it."""
    for x in filter(possible_in, filter(None, operands)):
        result = shapes.where(x.differs(x), x, result)
    return result


def pooled(result: Tensor, x: Tensor, greatest: Callable[[Tensor], Tensor]) -> Tensor:
    """`result` of windows over `x`, with NaN for each that holds one. `greatest` pools them."""
    if not possible_in(x):
        return result
    return shapes.where(greatest(x.differs(x).to(x.dtype)) > 0, x.like(np.nan), result)


def extreme(name: str, x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """The "max" or "min" along axes."""
    result = shapes.reduce(name, x, axes, keep=keep)
    return pooled(result, x, lambda marks: shapes.reduce("max", marks, axes, keep=keep))
