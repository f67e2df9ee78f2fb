"""Declining the calls in which float16 loses a large value and still gives a finite result.

Float16 loses large values in two ways. A result may overflow: the infinity is followed through the
operations that keep it, and declines the call at one that could hide it. And a mask's constant is
stored as 65504: it must stay large until a softmax or a comparison has no more use for its size.
"""

import enum
import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_coreml.mil import guards, shapes
from ortcore_coreml.mil.tensor import HALF, MOVERS, SINGLE, Tensor, op

_LIMITS = np.finfo(HALF)
# Half of the range, so that a mask is still large once scores are added to it.
_LARGE = 2.0**15

_EXTREMES = frozenset({"maximum", "minimum", "clip", "reduce_max", "reduce_min", "max_pool"})
_COPIES = MOVERS - _EXTREMES | {"select", "concat", "pad", "fill", "fill_like", "abs"}
# A result that depends on a value that is not finite is not finite either.
_SPREADERS = frozenset(
    {"add", "sub", "mul", "real_div", "sqrt", "log", "reduce_sum", "reduce_mean", "cumsum"}
    | {"matmul", "linear", "conv", "conv_transpose", "avg_pool", "leaky_relu", "prelu"}
    | {"layer_norm", "instance_norm", "batch_norm"}
)
# Finite operands give a finite result.
_BOUNDED = _EXTREMES | {"relu", "sigmoid", "sigmoid_hard", "tanh", "erf", "floor", "ceil", "sign"}
_COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})

_OVERFLOW = "a value is not finite, perhaps because of float16"
_MASK_MISUSED = "a constant that float16 cannot hold is used as more than a mask"


class _Doubt(enum.IntEnum):
    NONE = 0
    OVERFLOW = 1
    MASK = 2


class HalfWatch:
    """Sees each operation that is added to a program, and adds the alarms that it needs."""

    def __init__(self) -> None:
        self._doubts: dict[Tensor, _Doubt] = {}

    def __call__(
        self, name: str, operands: Mapping[str, Sequence[Tensor]], results: Sequence[Tensor]
    ) -> None:
        if name == "cast" and max(map(abs, operands["x"][0].bounds)) > int(_LIMITS.max):
            self._doubts[results[0]] = _Doubt.OVERFLOW  # Of a large integer.
        if name == "shape" or not (halves := _halves(operands)):
            return
        _check_factors(name, operands)
        masks = [x for x in halves if self._doubt(x) == _Doubt.MASK]
        doubted = [x for x in halves if self._doubt(x) == _Doubt.OVERFLOW]
        is_leaving = name == "cast" and results[0].dtype == SINGLE
        if not masks and (name in _COPIES or name in _SPREADERS or is_leaving):
            hidden = [x for x in doubted if name == "real_div" and x in operands["y"]]
        else:
            hidden = doubted
        for x in hidden:
            guards.forbid(~(op("abs", x=x) < np.inf), _OVERFLOW)
        if masks and _follow_masks(name, masks, halves, results[0]):
            doubt = _Doubt.MASK
        elif name in _BOUNDED or (name in _COPIES and not doubted):
            doubt = _Doubt.NONE
        else:
            doubt = _Doubt.OVERFLOW
        self._doubts.update(dict.fromkeys(results, doubt))

    def _doubt(self, x: Tensor) -> _Doubt:
        if x.data is not None and np.any(np.abs(x.data) >= _LIMITS.max):
            return _Doubt.MASK
        return self._doubts.get(x, _Doubt.NONE)


def _halves(operands: Mapping[str, Sequence[Tensor]]) -> list[Tensor]:
    """Of `fill_like`'s reference, only the shape is read."""
    read = (x for key, group in operands.items() if key != "ref_tensor" for x in group)
    return [x for x in read if x.dtype == HALF]


def _check_factors(name: str, operands: Mapping[str, Sequence[Tensor]]) -> None:
    """An epsilon may be raised to the least float16, but a scale may not."""
    for x in _halves(operands) if name in ("mul", "real_div") else ():
        if x.data is not None and x.data.size == 1:
            scale = x.data.item()
            if 0 < abs(scale) < float(_LIMITS.smallest_subnormal) or scale > float(_LIMITS.max):
                raise Unsupported(f"its factor {scale:g} does not fit float16", "inexact")


def _is_large(x: Tensor) -> Tensor:
    return ~(op("abs", x=x) < _LARGE)


def _follow_masks(
    name: str, masks: Sequence[Tensor], halves: Sequence[Tensor], result: Tensor
) -> bool:
    """Forbid what depends on how large a mask is. Says whether `result` is a mask in turn."""
    if name in _COPIES or name in _EXTREMES:
        return True
    if name in ("add", "sub", "mul"):
        is_lost = functools.reduce(operator.or_, map(_is_large, masks)) & ~_is_large(result)
        if name == "mul":
            is_lost = is_lost & result.differs(0)
        guards.forbid(is_lost | result.differs(result), _MASK_MISUSED)
        return True
    x = halves[0]
    if name in _COMPARISONS:
        faults = [_is_large(x) & _is_large(halves[1])]
    elif name == "softmax":
        # Where a whole row is masked, its scores are lost in the mask, and must all be.
        top = shapes.reduce("max", x, [x.axis(int(result.var.op.axis.val))])
        faults = [_is_large(top) & x.differs(top)]
    elif name == "exp":
        faults = []
    else:
        faults = list(map(_is_large, masks))
    for bad in faults:
        guards.forbid(bad, _MASK_MISUSED)
    return False
