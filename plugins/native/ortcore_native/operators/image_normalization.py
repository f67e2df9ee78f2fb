"""Group and instance normalization of an image that stays channels-last."""

from ortcore_native.kernels.folds import times
from ortcore_native.language import Value, sqrt
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Reshaped
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sources import grouped
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators.arithmetic import subtract
from ortcore_native.operators.reductions import (
    mean,
    widened,
)


def standardized(x: Value, mean: Value, factor: Value, bias: Value) -> Value:
    return (x - mean) * factor + bias


def over_deviation(scale: Value, variance: Value, epsilon: Value) -> Value:
    return scale / sqrt(variance + epsilon)


def grouped_image(x: Tensor, groups: sizes.Dim) -> Tensor | None:
    """The channels-last image that `x` is, or whose groups PyTorch has made its channels."""
    if x.is_channels_last:
        return x
    if not isinstance(x, Reshaped) or x.stored is not None or x.shape[1] != groups:
        return None
    image = x.source
    is_split = image.is_channels_last and sizes.quotient(image.shape[1], groups) is not None
    return image if is_split and image.shape[0] == x.shape[0] else None


def normalized_image(
    p: Program, x: View, groups: sizes.Dim, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    """Each channel is summed down the pixels, and then each group's sums are added."""
    batch, channels, pixels = grouped(x.shape, 1, 2)
    split = batch, groups, channels // groups, 1
    matrices = widened(p, p.view(p.reshape(x.channels_to_end(), [batch, pixels, channels])))

    def by_channel(y: Tensor, *shape: sizes.Dim) -> Tensor:
        return p.reshape(p.packed(p.view(y).broadcast_to(split)), shape)

    def group_means(y: Tensor) -> Tensor:
        means = p.reshape(p.view(mean(p, y, [1])), split)
        return p.view(means if split[2] == 1 else mean(p, means, [2]))

    means = by_channel(group_means(matrices), batch, 1, channels)
    deviations = p.map(subtract, matrices, means)
    variances = group_means(p.map(times, deviations, deviations))
    factors = p.map(over_deviation, scale, variances, epsilon)
    shape = batch, channels, *[1] * (x.rank - 2)
    operands = p.reshape(means, shape), by_channel(factors, *shape), by_channel(bias, *shape)
    return p.map(standardized, widened(p, x), *operands, dtype=x.dtype)
