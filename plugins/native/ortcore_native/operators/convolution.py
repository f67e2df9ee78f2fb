"""Conv and FusedConv."""

from collections.abc import Sequence
from typing import Any

from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators import activations
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.convolving import convolved
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.filters import biased, kernel_of
from ortcore_native.operators.matmul import stored_as
from ortcore_native.operators.padding import Bordered
from ortcore_native.operators.sliding import slides


def _unrounded_conv(
    p: Program,
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    of_one_type(x, w, *filter(None, [b]))
    axes = slides(p, x.shape[2:], kernel_of(p, x, w, group, kernel_shape), **geometry)
    if isinstance(x, Bordered) and x.stored is None:
        axes = [
            axis._replace(size=size, before=axis.before + before, after=axis.after + after)
            for axis, size, (before, after) in zip(axes, x.source.shape[2:], x.widths)
        ]
        x = x.source
    return biased(p, convolved(p, x, w, group, axes), b)


@lowers("Conv", types=FLOATS)
def conv(p: Program, x: Tensor, w: Tensor, b: Tensor | None = None, **given: Any) -> Tensor:
    return stored_as(p, _unrounded_conv(p, x, w, b, **given), x.dtype)


@lowers("FusedConv", domain=MICROSOFT, types=FLOATS)
def fused_conv(
    p: Program,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **given: Any,
) -> Tensor:
    y = _unrounded_conv(p, x, w, b, **given)
    if z is not None:
        of_one_type(x, z)
        reason = "its Z does not have the result's shape"
        p.require(int(z.rank == y.rank), reason)
        for size, wanted in zip(z.shape, y.shape):
            p.same(size, wanted, reason)
        summand = p.view(z)
        y = p.map(add, y, summand.restrided(y.shape, summand.strides))
    return stored_as(p, activations.named_activation(p, y, activation, activation_params), x.dtype)
