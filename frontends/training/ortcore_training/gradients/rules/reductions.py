"""Reductions over axes, and running sums."""

import math
from collections.abc import Callable
from typing import Any

from ortcore.plugin import reduced_axes
from ortcore_training.gradients.rules.indexing import count
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, as_scalar, at_least


class _Reduction:
    """A node's input, with its result and that one's gradient in shapes that broadcast to it."""

    def __init__(
        self, call: Call, dy: Tensor, x: Tensor, axes: Tensor | None, keepdims: int, noop: int
    ) -> None:
        self.x, self._axes, self._noop = x, axes, noop
        # The reduced axes, if they are known now.
        self._known: tuple[int, ...] | None = None
        if x.dims is not None and (axes is None or axes.constant is not None):
            listed = () if axes is None or axes.constant is None else axes.constant.ravel().tolist()
            self._known = reduced_axes(listed, x.rank, noop)
        self.y, self.dy = (y if keepdims else self._with_axes(y) for y in (call.y, dy))

    def _with_axes(self, y: Tensor) -> Tensor:
        if self._axes is None or y.dims == ():
            return y
        return y.op("Unsqueeze", self._axes) if self._known is None else y.unsqueeze(*self._known)

    def over(self, op_type: str, x: Tensor) -> Tensor:
        return x.op(op_type, self._axes, noop_with_empty_axes=self._noop)

    def mean(self) -> Tensor:
        if self._known is None:
            terms: Extent = count(self.x) // at_least(count(self.y), 1)
        else:
            terms = math.prod(map(self.x.size, self._known))
        dy = self.dy.widened()
        return (dy / as_scalar(terms, dy)).cast_like(self.dy).expand_like(self.x)

    def extreme(self) -> Tensor:
        """Equal extremes share the gradient."""
        is_extreme, dy = self.x.equals(self.y), self.dy.widened()
        return is_extreme.where(dy / self.over("ReduceSum", is_extreme.cast_like(dy)))

    def product(self) -> Tensor:
        """The product of the others, found without dividing by zero."""
        is_zero = self.x.equals(0)
        factors, zeros = is_zero.where(1, self.x), is_zero.cast_like(self.x)
        others = self.over("ReduceProd", factors) / factors
        return self.over("ReduceSum", zeros).equals(zeros).where(self.dy * others)


_GRADIENTS: dict[str, Callable[[_Reduction], Tensor]] = {
    "ReduceL1": lambda r: r.dy * r.x.op("Sign"),
    "ReduceL2": lambda r: r.x * (r.dy / r.y.equals(0).where(1, r.y)),
    "ReduceLogSum": lambda r: (r.dy / r.over("ReduceSum", r.x)).expand_like(r.x),
    "ReduceLogSumExp": lambda r: r.dy * (r.x - r.y).op("Exp"),
    "ReduceMax": _Reduction.extreme,
    "ReduceMean": _Reduction.mean,
    "ReduceMin": _Reduction.extreme,
    "ReduceProd": _Reduction.product,
    "ReduceSum": lambda r: r.dy.expand_like(r.x),
    "ReduceSumSquare": lambda r: r.x * (r.dy * 2),
}


@gradient_rule(*_GRADIENTS)
def reduction(
    call: Call,
    dy: Tensor,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Tensor:
    found = _Reduction(call, dy, x, axes, keepdims, noop_with_empty_axes)
    return _GRADIENTS[call.node.op_type](found)


@gradient_rule("CumSum")
def cumulative_sum(
    call: Call, dy: Tensor, x: Tensor, axis: Tensor, *, reverse: int, **_: Any
) -> Tensor:
    return call.again(dy, axis, reverse=1 - reverse)
