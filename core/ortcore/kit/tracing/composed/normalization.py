"""Normalization over groups, over any axes, by a norm, and across neighbouring channels."""

import math

import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.kit.operands import check_choice, check_positive, check_shape
from ortcore.kit.shapes import checked_axes, checked_axis
from ortcore.kit.tracing.composed.table import register
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.normalization import normalize
from ortcore.kit.tracing.operators.table import FLOATS, plain_form
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints
from ortcore.kit.windows import Window


@register("GroupNormalization", since=21, types=FLOATS, check=plain_form(stash_type=1))
def group_normalization(
    trace: Trace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = ir.DataType.FLOAT,
) -> Tensor:
    check_same_type(x, scale, bias)
    if num_groups < 1 or x.ndim < 2 or x.shape[1] % num_groups:
        raise Declined(f"num_groups={num_groups} does not divide the channels of {x.shape}")
    check_shape("scale", scale, x.shape[1])
    check_shape("bias", bias, x.shape[1])
    if not x.size:
        return x
    groups = trace.reshaped(trace.converted(x, wide(x.dtype)), x.shape[0] * num_groups, -1)
    plain = normalize(trace, groups, None, None, 1, epsilon)[0].reshape(x.shape)
    rows = (trace.reshaped(row, row.size, *[1] * (x.ndim - 2)) for row in (scale, bias))
    return trace.apply("{0} * {1} + {2}", plain, *rows, dtype=x.dtype)


@register("MeanVarianceNormalization", since=9, types=FLOATS)
def mean_variance_normalization(
    trace: Trace, x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    axes, work = checked_axes(axes or None, x.ndim), wide(x.dtype)
    mean = trace.reduce(x, axes, "Sum", is_mean=True, dtype=work)
    deviations = trace.view(trace.apply("{0} - {1}", x, mean, dtype=work))
    variance = trace.reduce(trace.apply("{0} * {0}", deviations), axes, "Sum", is_mean=True)
    return trace.apply("{0} / (sqrt({1}) + {2})", deviations, variance, epsilon, dtype=x.dtype)


@register("LpNormalization", types=FLOATS)
def lp_normalization(trace: Trace, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    check_choice("p", p, 1, 2)
    x, (term, norm) = trace.view(x), ("fabs({0})", "{1}") if p == 1 else ("{0} * {0}", "sqrt({1})")
    terms = trace.apply(term, x, dtype=wide(x.dtype))
    total = trace.reduce(terms, (checked_axis(axis, x.ndim),), "Sum")
    return trace.apply(f"{{0}} / pick({{1}} == 0, infinity(), {norm})", x, total)


@register("LRN", types=FLOATS)
def lrn(
    trace: Trace,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    """The mean of the squares is an average pool, over an image whose rows are the channels."""
    check_positive(size=size)
    if x.ndim < 2 or not x.size:
        raise Declined(f"shape {x.shape} is not that of channels with elements")
    x, image = trace.view(x), (x.shape[1], math.prod(x.shape[2:]))
    squares = trace.apply("{0} * {0}", x, dtype=wide(x.dtype))
    window = Window.of(image, (size, 1), pads=((size - 1) // 2, 0, size // 2, 0)).over(image)
    planes = trace.reshaped(squares, x.shape[0], 1, *image)
    means = trace.pool(planes, window, is_average=True, counted=window.after).reshape(x.shape)
    return trace.apply("{0} / pow({2} + {3} * {1}, {4})", x, means, bias, alpha, beta)
