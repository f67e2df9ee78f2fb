"""Layer, RMS, instance and batch normalisation."""

import functools
import math

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.graph.nodes import is_read
from ortcore.kit.shapes import broadcasts_to, checked_axis
from ortcore.kit.tracing.arguments import RowNormalization
from ortcore.kit.tracing.expressions import FLOAT32, Expression, Tensor, wide
from ortcore.kit.tracing.operators.elementwise import ADDITION, add, check_same_type, multiply
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View


def normalize(
    trace: Trace,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    axis: int,
    epsilon: float,
    *,
    centred: bool = True,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[View, View, View, View]:
    """The result, the mean, the inverse deviation and `x + skip + bias`.

    `gamma`, `beta` and `bias` have a row's elements, and `skip` has whole rows. An addition that
    is still to be computed is taken as `x + skip`.
    """
    pending = x if skip is None and _is_pending_sum(x) else None
    if isinstance(pending, Expression):
        x, skip = pending.operands
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    if rows and not width:
        raise Declined(f"shape {x.shape} leaves nothing to normalise from axis {axis}")
    out, total = trace.empty(x.shape, x.dtype), trace.empty(x.shape, x.dtype)
    statistics = (*x.shape[:axis], *[1] * (x.ndim - axis))
    mean, inverse = trace.empty(statistics, FLOAT32), trace.empty(statistics, FLOAT32)
    if not rows:
        return out, mean, inverse, total
    given = [None if t is None else trace.packed(t) for t in (skip, bias, gamma, beta)]
    tensors = RowNormalization._make([trace.packed(x), *given, out, total, mean, inverse])
    trace.normalize_rows(tensors, width, epsilon, centred=centred)
    if isinstance(pending, Expression):
        pending.stored = total
    return out, mean, inverse, total


def _is_pending_sum(x: Tensor) -> bool:
    return (
        isinstance(x, Expression)
        and x.stored is None
        and x.formula == ADDITION
        and all((term.shape, term.dtype) == (x.shape, x.dtype) for term in x.operands)
    )


def is_row(parameter: Tensor | None, x: Tensor, axis: int) -> bool:
    """Whether the kernel can apply it: it is absent, or has exactly the normalised axes."""
    if parameter is None:
        return True
    aligned = (*[1] * (x.ndim - parameter.ndim), *parameter.shape)
    return parameter.dtype == x.dtype and aligned == (*[1] * axis, *x.shape[axis:])


def _why_not_float_statistics(node: ir.Node) -> str | None:
    is_float = node.attributes.get_int("stash_type", 1) == ir.DataType.FLOAT
    return None if is_float else "the kernel's statistics are not of that stash_type"


@register("LayerNormalization", types=FLOATS, check=_why_not_float_statistics)
def layer_norm(
    trace: Trace,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    centred: bool = True,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axis = checked_axis(axis, x.ndim)
    if is_row(gamma, x, axis) and is_row(beta, x, axis):
        return normalize(trace, x, gamma, beta, axis, epsilon, centred=centred)[:3]
    plain, mean, inverse, _ = normalize(trace, x, None, None, axis, epsilon, centred=centred)
    y = multiply(trace, trace.converted(plain, gamma.dtype), gamma)
    y = y if beta is None else add(trace, y, beta)
    if y.shape != x.shape:
        raise Declined(f"the scale and bias do not broadcast to shape {x.shape}")
    return y, mean, inverse


@register(
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    types=FLOATS,
    check=_why_not_float_statistics,
)
def rms_norm(
    trace: Trace,
    x: Tensor,
    gamma: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y, _, inverse = layer_norm(trace, x, gamma, centred=False, axis=axis, epsilon=epsilon)
    return y, inverse


def _why_statistics_lose_digits(node: ir.Node) -> str | None:
    is_half = node.outputs[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    if is_half and any(map(is_read, node.outputs[1:3])):
        return "its float32 statistics would be those of a sum rounded to 16 bits"
    return None


_register_skip_norm = functools.partial(
    register, domain=MICROSOFT, types=FLOATS, check=_why_statistics_lose_digits
)


@_register_skip_norm("SkipLayerNormalization")
def skip_layer_norm(
    trace: Trace,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    centred: bool = True,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    rows = gamma, beta, bias
    check_same_type(x, skip, *rows)
    if not x.ndim or any(row is not None and row.shape != x.shape[-1:] for row in rows):
        raise Declined(f"gamma, beta and bias must each have the last dimension of {x.shape}")
    if not broadcasts_to(skip.shape, x.shape):
        raise Declined(f"a skip of shape {skip.shape} does not broadcast to {x.shape}")
    if not any(is_row(skip, x, axis) for axis in range(x.ndim)):
        skip = trace.view(skip).broadcast_to(x.shape)
    return normalize(
        trace, x, gamma, beta, x.ndim - 1, epsilon, centred=centred, skip=skip, bias=bias
    )


@_register_skip_norm("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    trace: Trace,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    return skip_layer_norm(trace, x, skip, gamma, None, bias, centred=False, epsilon=epsilon)


def _per_channel(trace: Trace, x: Tensor, *vectors: Tensor) -> list[View]:
    channels = x.shape[1] if x.ndim > 1 else 1
    if any(vector.shape != (channels,) for vector in vectors):
        raise Declined(f"each parameter must have shape [{channels}], for an input of {x.shape}")
    return [trace.reshaped(vector, channels, *[1] * (x.ndim - 2)) for vector in vectors]


@register("InstanceNormalization", since=6, types=FLOATS)
def instance_norm(
    trace: Trace, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float
) -> Tensor:
    check_same_type(x, scale, bias)
    if x.ndim < 3:
        raise Declined(f"the input must have shape [N, C, D1, ...], not {list(x.shape)}")
    plain = normalize(trace, x, None, None, 2, epsilon)[0] if x.size else x
    return trace.apply("{0} * {1} + {2}", plain, *_per_channel(trace, x, scale, bias))


def _why_not_inference(node: ir.Node) -> str | None:
    is_training = node.attributes.get_int("training_mode", 0) or len(node.outputs) > 1
    return "BatchNormalization is in training mode" if is_training else None


@register("BatchNormalization", since=9, types=FLOATS, check=_why_not_inference)
def batch_norm(
    trace: Trace,
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> Tensor:
    scale, bias, mean, variance = _per_channel(trace, x, *parameters)
    formula = "({0} - {1}) * ({2} / sqrt({3} + {4})) + {5}"
    return trace.apply(formula, x, mean, scale, variance, np.array(epsilon, wide(x.dtype)), bias)
