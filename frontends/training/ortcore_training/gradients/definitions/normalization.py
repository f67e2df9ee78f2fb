"""Normalizations that have no rule, or whose statistics have gradients too."""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore_training.gradients.rules.normalization import along_channels, trailing_axes
from ortcore_training.gradients.table import Tensors, definition
from ortcore_training.gradients.tensor import Tensor


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes)
    return mean, (x - mean).op("Pow", 2).mean(axes)


@definition("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Tensors:
    mean, variance = _moments(x.widened(), trailing_axes(x, axis))
    inverse = 1 / (variance + epsilon).op("Sqrt")
    y = ((x.widened() - mean) * inverse).cast_like(x) * scale
    stash = ir.DataType(stash_type)
    return y + bias if bias else y, mean.cast(stash), inverse.cast(stash)


@definition("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Tensors:
    wide, running = x.widened(), []
    vectors = (along_channels(v.cast_like(wide), x) for v in (scale, bias, mean, variance))
    factor, offset, centre, spread = vectors
    if training_mode:
        centre, spread = _moments(wide, [axis for axis in range(x.rank) if axis != 1])
        for old, new in ((mean, centre), (variance, spread)):
            running.append(old * momentum + new.reshape_like(old).cast_like(old) * (1 - momentum))
    y = (wide - centre) * (factor / (spread + epsilon).op("Sqrt")) + offset
    return y.cast_like(x), *running


@definition("MeanVarianceNormalization")
def mean_variance(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    """The standard's function holds only for float32."""
    mean, variance = _moments(x.widened(), axes or range(x.rank))
    return ((x.widened() - mean) / (variance.op("Sqrt") + epsilon)).cast_like(x)


@definition("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = x.op(f"ReduceL{p}", [axis])
    return x / norm.equals(0).where(1, norm)


@definition("LRN")
def local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    channels = x.size(1)
    squares = (x * x).op("Pad", [(size - 1) // 2, size // 2], None, [1])
    total = x.graph.op("Sum", *(squares.slice(1, n, channels + n) for n in range(size)))
    return x * (total * (alpha / size) + bias).op("Pow", -beta)
