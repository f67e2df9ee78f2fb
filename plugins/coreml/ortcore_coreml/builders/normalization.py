"""Normalisations. MIL's own take only constant parameters, so others are applied afterwards."""

from collections.abc import Sequence

from ortcore_coreml.builders.table import FLOATS, MICROSOFT, builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Tensor, op


def _are_constant(shape: tuple[int | None, ...], *operands: Tensor | None) -> bool:
    return all(x is None or (x.data is not None and x.shape == shape) for x in operands)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return op("rsqrt", x=x + epsilon, epsilon=0.0)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return op("layer_norm", x=x, axes=list(axes), epsilon=epsilon)


def _per_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * shapes.per_channel(scale, x) + shapes.per_channel(bias, x)


@builder("BatchNormalization", since=7, types=FLOATS)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    n_outputs: int,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    refuse_if(training_mode or n_outputs > 1, "it is in training mode")
    refuse_if(not spatial, "Core ML's statistics are for each channel")
    if x.rank >= 3 and _are_constant((x.fixed(1),), scale, bias, mean, variance):
        return op(
            "batch_norm", x=x, mean=mean, variance=variance, gamma=scale, beta=bias, epsilon=epsilon
        )
    centred = x - shapes.per_channel(mean, x)
    return _per_channel(centred, scale * _inverse_root(variance, epsilon), bias)


@builder("InstanceNormalization", since=6, types=FLOATS)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    refuse_if(x.rank < 3, "it has no spatial axis")
    if x.rank <= 4 and _are_constant((x.fixed(1),), scale, bias):
        return op("instance_norm", x=x, gamma=scale, beta=bias, epsilon=epsilon)
    return _per_channel(_standardised(x, range(2, x.rank), epsilon), scale, bias)


@builder("GroupNormalization", types=FLOATS)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    version: int,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    """Before version 21, the scale and the bias are for each group."""
    refuse_if(num_groups < 1 or x.fixed(1) % num_groups, "its groups do not divide its channels")
    sizes = shapes.sizes_of(x)
    group = shapes.product([x.fixed(1) // num_groups, *sizes[2:]])
    groups = _standardised(shapes.reshape(x, [sizes[0], num_groups, group]), [2], epsilon)
    if version < 21:
        return shapes.reshape(_per_channel(groups, scale, bias), sizes)
    return _per_channel(shapes.reshape(groups, sizes), scale, bias)


@builder("LayerNormalization", types=FLOATS)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    n_outputs: int = 1,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes = list(range(x.axis(axis), x.rank))
    shapes.check_fits(x, scale, bias)
    if _are_constant(x.shape[axes[0] :], scale, bias):
        result = op("layer_norm", x=x, axes=axes, gamma=scale, beta=bias, epsilon=epsilon)
    else:
        result = _standardised(x, axes, epsilon) * scale
        result = result + bias if bias else result
    if n_outputs == 1:
        return (result,)
    mean = shapes.reduce("mean", x, axes)
    centred = x - mean
    return result, mean, _inverse_root(shapes.reduce("mean", centred * centred, axes), epsilon)


@builder("SkipLayerNormalization", domain=MICROSOFT, types=FLOATS)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = x + skip + bias if bias else x + skip
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], None, None, total


@builder("LRN", types=FLOATS)
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    refuse_if(x.rank not in (3, 4), "Core ML's LRN has one or two spatial axes")
    refuse_if(size % 2 == 0, "Core ML does not say where a window of even size lies")
    return op("local_response_norm", x=x, size=size, alpha=alpha, beta=beta, k=bias)


def magnitude(x: Tensor, p: int) -> Tensor:
    refuse_if(p < 1, f"p={p} is not a norm")
    if p == 2:
        return x * x
    return op("abs", x=x) if p == 1 else op("abs", x=x).apply("pow", p)


def root(x: Tensor, p: int) -> Tensor:
    if p == 2:
        return op("sqrt", x=x)
    return x if p == 1 else x.apply("pow", 1 / p)


@builder("LpNormalization", types=FLOATS)
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = root(shapes.reduce("sum", magnitude(x, p), [x.axis(axis)]), p)
    return x / shapes.where(norm.differs(0), norm, 1)
