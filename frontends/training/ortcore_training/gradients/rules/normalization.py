"""Normalizations. Their statistics are computed again, so only the input is kept."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Unsupported
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor


def trailing_axes(x: Tensor, axis: int) -> range:
    return range(axis if axis < 0 else axis - x.rank, 0)


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.unsqueeze(*range(1, x.rank - 1))


def _gradients(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    axes: Sequence[int],
    epsilon: float,
    *,
    is_centred: bool = True,
) -> tuple[Tensor, Tensor]:
    """That of `x`, and that of `scale` before it is summed."""
    dy, x = dy.widened(), x.widened()
    x = x - x.mean(axes) if is_centred else x
    inverse = 1 / ((x * x).mean(axes) + epsilon).op("Sqrt")
    g = dy.cast_like(x) * scale.cast_like(x)
    along = x * ((g * x).mean(axes) * (inverse * inverse))
    dx = ((g - g.mean(axes) if is_centred else g) - along) * inverse
    return dx, dy.cast_like(x) * (x * inverse)


@gradient_rule("LayerNormalization", "RMSNormalization")
def layer_normalization(
    call: Call,
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Tensors:
    is_centred = call.node.op_type == "LayerNormalization"
    dx, dscale = _gradients(dy, x, scale, trailing_axes(x, axis), epsilon, is_centred=is_centred)
    return dx, dscale.sum_to(scale), bias and dy.widened().sum_to(bias)


def _per_channel(
    dy: Tensor, x: Tensor, scale: Tensor, axes: Sequence[int], epsilon: float
) -> Tensors:
    dx, dscale = _gradients(dy, x, along_channels(scale, x), axes, epsilon)
    others = [0, *range(2, x.rank)]
    return dx, dscale.sum(others, keepdims=False), dy.widened().sum(others, keepdims=False)


@gradient_rule("InstanceNormalization")
def instance_normalization(
    call: Call, dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float
) -> Tensors:
    return _per_channel(dy, x, scale, range(2, x.rank), epsilon)


@gradient_rule("BatchNormalization")
def batch_normalization(
    call: Call, dy: Tensor, x: Tensor, scale: Tensor, *_: Tensor, epsilon: float, **given: Any
) -> Tensors:
    if not given["training_mode"] or x.rank < 2:
        raise Unsupported("its definition is as quick")
    return *_per_channel(dy, x, scale, [0, *range(2, x.rank)], epsilon), None, None


@gradient_rule("GroupNormalization")
def group_normalization(
    call: Call,
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int,
) -> Tensors:
    batch, channels, *image = x.sizes()
    groups, pixels = [num_groups, channels // num_groups], range(3, x.rank + 1)
    dy, grouped = (y.reshape([batch, *groups, *image]) for y in (dy, x))
    factors = scale.reshape([*groups, *[1] * len(image)])
    dx, dscale = _gradients(dy, grouped, factors, [2, *pixels], epsilon)
    sums = (y.widened().sum([0, *pixels]).reshape_like(scale) for y in (dscale, dy))
    return dx.reshape_like(x), *sums
