"""Scaling, imputing, selecting and joining features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.kernels.ml import rows as kernels
from ortcore_native.kernels.ml import sparse as sparse_kernels
from ortcore_native.language import F32, I64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import ML, MOVABLE, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.casts import cast
from ortcore_native.operators.elementwise import check_choice
from ortcore_native.operators.gathering import gather
from ortcore_native.operators.ml.scores import (
    FEATURES,
    feature_rows,
    launch_by_rows,
    real_type,
)
from ortcore_native.operators.sparse import sparse_form

_OUT_OF_RANGE = "an index is out of range"


def _per_feature(p: Program, name: str, values: Array, x: Tensor) -> Tensor:
    """One value for all features, or one for each."""
    if len(values) == 1:
        return Constant.of(values[0])
    p.same(x.shape[-1] if x.rank else 1, len(values), f"{name} must have a value for each feature")
    return Constant.of(values)


def _rescale(x: Value, offset: Value, scale: Value) -> Value:
    return ((x.to(offset.dtype) - offset) * scale).to(F32)


@lowers("Scaler", domain=ML, types=FEATURES)
def scaler(
    p: Program, x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Tensor:
    offsets = _per_feature(p, "offset", np.array(offset, real_type(x)), x)
    scales = _per_feature(p, "scale", np.array(scale, real_type(x)), x)
    return p.map(_rescale, x, offsets, scales, dtype=F32)


@lowers("Normalizer", domain=ML, types=FEATURES)
def normalizer(p: Program, x: Tensor, *, norm: str) -> Tensor:
    check_choice("norm", norm, "MAX", "L1", "L2")
    if sparse := sparse_form(p, x):
        return sparse.mapped(p, sparse_kernels.normalize, 1.0, norm=norm)
    rows, result = cast(p, feature_rows(p, x), real_type(x)), p.new(x.shape, F32)
    launch_by_rows(p, kernels.normalize, rows, result, norm=norm)
    return result


def _is_above(x: Value, threshold: Value) -> Value:
    return (x.to(threshold.dtype) > threshold).to(x.dtype)


@lowers("Binarizer", domain=ML, types=FEATURES)
def binarizer(p: Program, x: Tensor, *, threshold: float) -> Tensor:
    return p.map(_is_above, x, Constant.of(threshold, real_type(x)))


def _impute(x: Value, imputed: Value, replaced: Value, *, is_nan: bool) -> Value:
    return where(x != x if is_nan else x.to(replaced.dtype) == replaced, imputed, x)


@lowers("Imputer", domain=ML, types=FEATURES)
def imputer(
    p: Program,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ValueError("exactly one of imputed_value_floats and imputed_value_int64s must be set")
    if (x.dtype.kind == "f") != bool(imputed_value_floats):
        raise ValueError(f"the imputed values do not suit an input of type {x.dtype}")
    values = np.array(imputed_value_floats or imputed_value_int64s).astype(x.dtype)
    replaced = (
        Constant.of(replaced_value_float, x.dtype)
        if imputed_value_floats
        else Constant.of(replaced_value_int64, I64)
    )
    imputed = _per_feature(p, "the imputation", values, x)
    return p.map(_impute, x, imputed, replaced, is_nan=math.isnan(replaced.array))


def _natural(index: Value) -> Checked:
    return Checked(index, index < 0)


@lowers("ArrayFeatureExtractor", domain=ML, types=MOVABLE)
def array_feature_extractor(p: Program, x: Tensor, indices: Tensor) -> Tensor:
    """A vector counts as one row, which exporters rely on."""
    if not x.rank:
        raise ValueError("a scalar has no features to select")
    x = p.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    indices = p.reshape(indices, [indices.size])
    if (listed := indices.constant) is None or not listed.size:
        return gather(p, x, p.map(_natural, indices, fault=_OUT_OF_RANGE), axis=-1)
    p.require(int(listed.min() >= 0) * sizes.less(int(listed.max()), x.shape[-1]), _OUT_OF_RANGE)
    if (np.diff(listed) == 1).all():
        return p.view(x).sliced(x.rank - 1, int(listed[0]), listed.size)
    return gather(p, x, indices, axis=-1)


@lowers("DictVectorizer", domain=ML)
def dict_vectorizer(p: Program, row: Tensor, **_: Any) -> Tensor:
    """Python has made the row. See `strings.vectorizer_of`."""
    return row


@lowers("FeatureVectorizer", domain=ML, types=FEATURES)
def feature_vectorizer(p: Program, *inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    blocks = [p.view(feature_rows(p, x)) for x in inputs]
    widths: Sequence[Dim] = inputdimensions or [block.shape[1] for block in blocks]
    if len(widths) != len(blocks) or min(inputdimensions, default=0) < 0:
        raise ValueError(f"inputdimensions must have a width for each of {len(blocks)} inputs")
    result = p.new((blocks[0].shape[0], sum(widths)), F32)
    start: Dim = 0
    for block, width in zip(blocks, widths):
        p.same(block.shape[0], result.shape[0], "its inputs' numbers of rows differ")
        kept = sizes.minimum(block.shape[1], width)
        source = block.restrided((result.shape[0], kept), block.strides)
        p.copy(cast(p, source, F32), result.sliced(1, start, kept))
        if kept != width:
            p.copy(Constant.of(0, F32), result.sliced(1, start + kept, width - kept))
        start += width
    return result
