"""Normalizations."""

import math

import numpy as np
import onnx_ir as ir

from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import bounded, unproven
from ortcore_openvino.building.magnitudes import count_of
from ortcore_openvino.building.tensor import Tensor, equal, fusible, op, where
from ortcore_openvino.lowerings.reductions import reduce
from ortcore_openvino.lowerings.windows import follows_convolution
from ortcore_openvino.table import (
    FLOATS,
    FUSED,
    MICROSOFT,
    all_of,
    is_output_read,
    lowers,
    only,
    ranks,
    without,
)

_IN_FLOAT = only(stash_type=(1,))
_NO_STATISTICS = without(outputs=(1, 2))
# In standard deviations. Scaling before centring errs by this many roundings.
_FAR = 256


@lowers("Standardize", domain=FUSED)
def standardize(x: Tensor, *, axis: int, epsilon: float) -> Tensor:
    """Zero mean and unit variance over `axis` and those after it."""
    axis = x.axis(axis)
    if axis == x.rank - 1 and x.rank <= 5:
        rows = x
    else:
        rows = shapes.reshape(x, shapes.vector(shapes.shape_of(x, range(axis)), -1))
    result = op(
        "MVN", rows, [rows.rank - 1], eps=epsilon, normalize_variance=True, eps_mode="inside_sqrt"
    )
    result = result if rows is x else shapes.reshape(result, shapes.shape_of(x))
    return _normalized(result, x, axis, epsilon)


def _normalized(result: Tensor, x: Tensor, axis: int, epsilon: float) -> Tensor:
    """No element of a row with unit variance is above the root of its length."""
    length = count_of(x.dims[axis:])
    if epsilon > 0 and x.peak * length < 2.0**127:
        return bounded(result, 2 * math.sqrt(length), x)
    return unproven(result)


def scale_and_shift(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x * scale if scale else x
    return x + bias if bias else x


def _statistics(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    axes = range(x.axis(axis), x.rank)
    mean = reduce("Mean", x, axes)
    return mean, inverse_rms(x - mean, axis, epsilon)


def inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return 1 / op("Sqrt", reduce("Mean", x * x, range(x.axis(axis), x.rank)) + epsilon)


@lowers("LayerNormalization", types=FLOATS, check=all_of(ranks(1), _IN_FLOAT))
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    result = scale_and_shift(standardize(x, axis=axis, epsilon=epsilon), scale, bias)
    wanted = is_output_read(node, 1) or is_output_read(node, 2)
    return (result, *_statistics(x, axis, epsilon)) if wanted else (result,)


@lowers("RMSNormalization", "SimplifiedLayerNormalization", types=FLOATS, check=_IN_FLOAT)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    factor = inverse_rms(x, axis, epsilon)
    return _normalized(x * factor, x, x.axis(axis), epsilon) * scale, factor


@lowers("SkipLayerNormalization", domain=MICROSOFT, types=FLOATS, check=_NO_STATISTICS)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = scale_and_shift(x, None, bias) + skip
    result = scale_and_shift(standardize(total, axis=-1, epsilon=epsilon), scale, shift)
    return result, None, None, total


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT, types=FLOATS, check=_NO_STATISTICS)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = scale_and_shift(x, None, bias) + skip
    return rms_normalization(total, scale, epsilon=epsilon)[0], None, None, total


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    shape = [1, x.dims[1] or -1, *[1] * (x.rank - 2)]
    return [shapes.reshape(vector, shape) for vector in vectors]


def _check_one_output(node: ir.Node) -> str | None:
    return "it is in training mode" if sum(bool(v.name) for v in node.outputs) > 1 else None


@lowers(
    "BatchNormalization",
    since=7,
    types=FLOATS,
    check=all_of(ranks(2), only(training_mode=(0,), spatial=(1,)), _check_one_output),
)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    scale, bias, mean, variance = _per_channel(x, scale, bias, mean, variance)
    if any(tensor.data is None for tensor in (scale, bias, mean, variance)):
        return (x - mean) * (scale / op("Sqrt", variance + epsilon)) + bias
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance.known().astype(np.float64) + epsilon)
        factor, is_central = scale.known() / deviation, abs(mean.known()) <= _FAR * deviation
        if not (follows_convolution(x) and is_central.all()):
            return (x - mean) * factor + bias
        # This form goes into the convolution, and loses little while the mean is not far out.
        shift = bias.known() - mean.known() * factor
        return x * fusible(x.constant(factor)) + fusible(x.constant(shift))


@lowers("InstanceNormalization", since=6, types=FLOATS, check=ranks(3))
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return scale_and_shift(standardize(x, axis=2, epsilon=epsilon), *_per_channel(x, scale, bias))


@lowers("GroupNormalization", since=21, types=FLOATS, check=all_of(ranks(2), _IN_FLOAT))
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int
) -> Tensor:
    groups = shapes.reshape(x, [0, num_groups, -1], zero_copies=True)
    result = shapes.reshape(standardize(groups, axis=2, epsilon=epsilon), shapes.shape_of(x))
    return scale_and_shift(result, *_per_channel(x, scale, bias))


@lowers("LpNormalization", types=FLOATS, check=all_of(ranks(1), only(p=(1, 2))))
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    total = reduce("Sum", x * x if p == 2 else op("Abs", x), [axis])
    norm = op("Sqrt", total) if p == 2 else total
    return x / where(equal(norm, 0), 1, norm)


def _check_odd(node: ir.Node) -> str | None:
    return None if node.attributes.get_int("size", 0) % 2 else "OpenVINO's LRN needs an odd size"


@lowers("LRN", types=FLOATS, check=all_of(ranks(4, 4), _check_odd))
def local_response(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    return op("LRN", x, [1], alpha=alpha, beta=beta, bias=bias, size=size)
