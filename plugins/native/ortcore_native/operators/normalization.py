"""Normalization. Statistics are kept in at least float32, whatever `stash_type` allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortcore.plugin import Unsupported, checked_axes, is_read, numpy_dtype
from ortcore_native.kernels.folds import LANES, plus, times
from ortcore_native.kernels.normalization import normalize
from ortcore_native.language import F32, F64, DType, Value, computed_in, sqrt, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Regrouped
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sources import grouped, per_task, source_of
from ortcore_native.lowering.table import FLOATS, FUSED, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Shape, Tensor, View
from ortcore_native.operators.arithmetic import subtract
from ortcore_native.operators.casts import cast
from ortcore_native.operators.image_normalization import (
    grouped_image,
    normalized_image,
    over_deviation,
    standardized,
)
from ortcore_native.operators.reductions import (
    l1_norm,
    l2_norm,
    mean,
    widened,
)

SKIP_EPSILON = 1e-12


class Normalized(NamedTuple):
    """Each may be None unless it was asked for."""

    result: Tensor | None
    mean: Tensor | None
    inverse_deviation: Tensor | None
    input: Tensor | None


def normalized(
    p: Program,
    x: Tensor,
    axis: int,
    epsilon: float,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    is_centred: bool = True,
    dtype: DType | None = None,
    stash: DType = F32,
    wanted: Sequence[bool] = (True,),
) -> Normalized:
    """`x` normalized over `axis` and those after it, times `scale`, plus `bias`.

    Args:
        dtype: of the result and of the copy of the input; by default that of `x`.
        stash: the narrowest type to compute in.
        wanted: which fields of `Normalized` to compute.
    """
    dtype = x.dtype if dtype is None else dtype
    inner = F64 if F64 in (x.dtype, stash) else F32
    affine = [y for y in (scale, bias) if y is not None]
    is_direct = computed_in(dtype) == inner and all(_is_row(y, x.shape, axis) for y in affine)
    statistics = (*x.shape[:axis], *[1] * (x.rank - axis)), inner
    kinds = (x.shape, dtype if is_direct else inner), statistics, statistics, (x.shape, dtype)
    source = source_of(p, x, axis, x.rank)
    packed = [p.packed(y) if y is not None and is_direct else None for y in (scale, bias)]
    outputs: list[View | None] = [None] * len(kinds)
    # An input that is already in memory needs no copy.
    is_stored = not source.expression and x.dtype == dtype
    for position, is_wanted in enumerate(wanted[:3] if is_stored else wanted):
        outputs[position] = p.new(*kinds[position]) if is_wanted else None
    rows, columns, _ = grouped(x.shape, axis, x.rank)
    is_staged = source.expression or source.walks != ("dense",) or outputs[-1] is not None
    p.launch(
        normalize,
        source.operands,
        [rows, columns],
        per_task(columns),
        float(epsilon),
        packed,
        outputs,
        tasks=sizes.ceil_div(rows, per_task(columns)),
        work=rows * (columns + 2 * LANES) * 8,
        scratch=(columns + LANES) * inner.itemsize if is_staged else 0,
        expression=source.expression,
        walks=source.walks,
        dtype=inner,
        is_centred=is_centred,
    )
    result: Tensor | None = outputs[0]
    if result is not None and not is_direct:
        result = cast(p, _affine(p, result, scale, bias), dtype)
    return Normalized(result, outputs[1], outputs[2], x if is_stored else outputs[3])


def _is_row(operand: Tensor, shape: Shape, axis: int) -> bool:
    """Whether it provably has an element for each of a row's, and is the same for all rows."""
    padded = (1,) * (len(shape) - operand.rank) + operand.shape
    return padded == (1,) * axis + shape[axis:]


def _affine(p: Program, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    for combine, operand in ((times, scale), (plus, bias)):
        if operand is not None:
            x = p.map(combine, x, cast(p, operand, x.dtype))
    return x


def fitted(p: Program, x: Tensor, *operands: Tensor | None) -> Tensor:
    """`x`, to which the operands must broadcast. Their fixed sizes replace its unknown ones."""
    shape = list(x.shape)
    for operand in filter(None, operands):
        if operand.rank > x.rank:
            raise ValueError("an operand has more axes than the input")
        for axis, size in enumerate(operand.shape, x.rank - operand.rank):
            fits = sizes.either(sizes.equal(size, 1), sizes.equal(size, shape[axis]))
            p.require(fits, "an operand does not broadcast to the input")
            shape[axis] = size if isinstance(size, int) and size != 1 else shape[axis]
    return x if tuple(shape) == x.shape else p.reshape(x, shape)


def _stash(stash_type: int) -> DType:
    if stash_type not in FLOATS:
        raise Unsupported(f"its stash_type {stash_type} is not a float")
    return numpy_dtype(stash_type)


def _read(node: ir.Node) -> list[bool]:
    return [is_read(value) for value in node.outputs]


@lowers("Normalization", domain=FUSED)
def fused_normalization(
    p: Program,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    centred: int,
) -> Tensor | None:
    if centred and x.is_channels_last and x.axis(axis) == 2:
        # An instance normalization, spelled out.
        one, zero = (Constant.of(number, x.dtype) for number in (1, 0))
        return _affine(
            p, normalized_image(p, p.view(x), x.shape[1], one, zero, epsilon), scale, bias
        )
    return normalized(p, x, x.axis(axis), epsilon, scale, bias, is_centred=bool(centred)).result


@lowers("LayerNormalization", types=FLOATS)
def layer_normalization(
    p: Program,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor | None, ...]:
    x, stash = fitted(p, x, scale, bias), _stash(stash_type)
    found = normalized(p, x, x.axis(axis), epsilon, scale, bias, stash=stash, wanted=_read(node))
    return found.result, *(y and cast(p, y, stash) for y in found[1:3])


@lowers("RMSNormalization", "SimplifiedLayerNormalization", types=FLOATS)
def rms_normalization(
    p: Program,
    x: Tensor,
    scale: Tensor,
    *,
    node: ir.Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor | None, ...]:
    x, stash = fitted(p, x, scale), _stash(stash_type)
    result, _, inverse, _ = normalized(
        p,
        x,
        x.axis(axis),
        epsilon,
        scale,
        is_centred=False,
        dtype=scale.dtype,
        stash=stash,
        wanted=[True, False, any(_read(node)[1:])],
    )
    return result, inverse and cast(p, inverse, stash)


def normalized_sum(
    p: Program,
    terms: Sequence[Tensor],
    gamma: Tensor,
    beta: Tensor | None,
    epsilon: float,
    wanted: Sequence[bool],
    *,
    is_centred: bool = True,
) -> Normalized:
    """Over the last axis of the terms' sum. The others must broadcast to the first."""
    if gamma.rank != 1 or not terms[0].rank:
        raise ValueError("gamma is not a vector along the input's last axis")
    p.same(gamma.size, terms[0].shape[-1], "gamma does not fit the input")
    x = fitted(p, terms[0], *terms[1:], gamma, beta)
    total = widened(p, x)
    for term in terms[1:]:
        total = p.map(plus, total, cast(p, term, total.dtype))
    options = {"is_centred": is_centred, "dtype": x.dtype, "wanted": wanted}
    found = normalized(p, total, x.rank - 1, epsilon, gamma, beta, **options)  # type: ignore[arg-type]
    means, inverses = (y and cast(p, y, F32) for y in found[1:3])
    return found._replace(mean=means, inverse_deviation=inverses)


@lowers("SkipLayerNormalization", domain=MICROSOFT, types=FLOATS)
def skip_layer_normalization(
    p: Program,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    epsilon: float = SKIP_EPSILON,
) -> Normalized:
    return normalized_sum(p, [x, skip, *filter(None, [bias])], gamma, beta, epsilon, _read(node))


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT, types=FLOATS)
def skip_rms_normalization(
    p: Program,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    epsilon: float = SKIP_EPSILON,
) -> Normalized:
    terms = [x, skip, *filter(None, [bias])]
    return normalized_sum(p, terms, gamma, None, epsilon, _read(node), is_centred=False)


def _shaped(p: Program, operand: Tensor, shape: Sequence[sizes.Dim], dtype: DType) -> Tensor:
    """A vector of parameters in another shape."""
    if operand.rank != 1:
        raise ValueError("a parameter is not a vector")
    return cast(p, p.reshape(operand, shape), dtype)


@lowers("GroupNormalization", since=18, types=FLOATS)
@lowers("InstanceNormalization", since=6, types=FLOATS)
def group_normalization(
    p: Program,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    version: int,
    epsilon: float,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Tensor:
    if x.rank < 2 or (num_groups is not None and num_groups < 1):
        raise ValueError("its input has no channels, or it has no groups")
    batch, channels, pixels = grouped(x.shape, 1, 2)
    groups, members = (channels, 1) if num_groups is None else (num_groups, channels // num_groups)
    p.same(groups * members, channels, "its groups do not divide the channels")
    # Before version 21, a group's channels share their parameters.
    shape = [groups, members if version >= 21 else 1, 1]
    if (image := grouped_image(x, groups)) is not None and _stash(stash_type) != F64:
        dtype = computed_in(x.dtype)
        scale, bias = (_shaped(p, y, shape, dtype) for y in (scale, bias))
        result = normalized_image(p, p.view(image), groups, scale, bias, epsilon)
        return result if image is x else Regrouped(x.dtype, x.shape, p.node, result)
    split = p.reshape(p.view(x), [batch, groups, members, pixels])
    wanted = False, True, True
    _, means, inverses, _ = normalized(
        p, split, 2, epsilon, stash=_stash(stash_type), wanted=wanted
    )
    assert means is not None
    assert inverses is not None
    scale, bias = (_shaped(p, y, shape, means.dtype) for y in (scale, bias))
    factors = p.map(times, inverses, scale)
    result = p.map(standardized, cast(p, split, means.dtype), means, factors, bias)
    return p.reshape(cast(p, result, x.dtype), x.shape)


def _moments(p: Program, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance of a tensor that is cheap to read again."""
    means = p.view(mean(p, x, axes))
    deviations = p.map(subtract, x, means)
    return means, p.view(mean(p, p.map(times, deviations, deviations), axes))


def _blended(old: Value, new: Value, momentum: Value) -> Value:
    return old * momentum + new * (1 - momentum)


@lowers("BatchNormalization", since=7, types=FLOATS)
def batch_normalization(
    p: Program,
    x: Tensor,
    *parameters: Tensor,
    n_outputs: int,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not spatial or (n_outputs > 1 and not training_mode):
        raise Unsupported("it has spatial=0, or further outputs without training_mode")
    if not x.rank:
        raise ValueError("its input has no channels")
    wide = widened(p, p.view(x) if training_mode else x)
    shape = [x.shape[1], *[1] * (x.rank - 2)] if x.rank > 1 else [1]
    scale, bias, means, variances = (_shaped(p, y, shape, wide.dtype) for y in parameters)
    running = []
    if training_mode:
        previous = means, variances
        means, variances = _moments(p, wide, [0, *range(2, x.rank)])
        for old, new, given in zip(previous, (means, variances), parameters[2:]):
            blended = p.map(_blended, old, new, momentum)
            running.append(p.reshape(cast(p, blended, given.dtype), given.shape))
    factors = p.map(over_deviation, scale, variances, epsilon)
    return p.map(standardized, wide, means, factors, bias, dtype=x.dtype), *running


def _standard_score(x: Value, mean: Value, variance: Value, epsilon: Value) -> Value:
    return (x - mean) / (sqrt(variance) + epsilon)


@lowers("MeanVarianceNormalization", since=9, types=FLOATS)
def mean_variance_normalization(
    p: Program, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide = widened(p, p.view(x))
    moments = _moments(p, wide, checked_axes(axes or None, x.rank))
    return p.map(_standard_score, wide, *moments, epsilon, dtype=x.dtype)


def _over_norm(x: Value, norm: Value) -> Value:
    return x / where(norm == 0, math.inf, norm)


@lowers("LpNormalization", types=FLOATS)
def lp_normalization(program: Program, x: Tensor, *, axis: int, p: int) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p is {p}, not 1 or 2")
    wide = widened(program, program.view(x))
    norms = (l1_norm if p == 1 else l2_norm)(program, wide, [x.axis(axis)])
    return program.map(_over_norm, wide, norms, dtype=x.dtype)
