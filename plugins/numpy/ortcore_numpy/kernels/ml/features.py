"""Scaling, imputing, selecting and joining features."""

from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.arrays import as_float
from ortcore_numpy.kernels.ml.scores import feature_rows
from ortcore_numpy.table import ML, register


def _per_feature(name: str, values: Array, x: Array) -> Array:
    """One value for all features, or one for each."""
    if len(values) == 1:
        return values[0]
    if values.shape != x.shape[-1:]:
        raise ValueError(f"{name} has {len(values)} values for an input of shape {list(x.shape)}")
    return values


@register("Scaler", domain=ML, factory=True)
def scaler(
    *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Callable[[Array], Array]:
    offsets, scales = np.array(offset, np.float32), np.array(scale, np.float32)

    def rescale(x: Array) -> Array:
        y = (x - _per_feature("offset", offsets, x)) * _per_feature("scale", scales, x)
        return y.astype(np.float32, copy=False)

    return rescale


@register("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str) -> Array:
    check_choice("norm", norm, "MAX", "L1", "L2")
    rows = as_float(feature_rows(x))
    if norm == "MAX":
        divisor = rows.max(1, keepdims=True, initial=-np.inf)
    elif norm == "L1":
        divisor = np.abs(rows).sum(1, keepdims=True)
    else:
        divisor = np.sqrt(np.square(rows).sum(1, keepdims=True))
    y = rows / np.where(divisor == 0, 1, divisor)
    return y.astype(np.float32, copy=False).reshape(x.shape)


@register("Binarizer", domain=ML)
def binarizer(x: Array, *, threshold: float) -> Array:
    return (x > threshold).astype(x.dtype)


@register("Imputer", domain=ML, factory=True)
def imputer(
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Callable[[Array], Array]:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ValueError("exactly one of imputed_value_floats and imputed_value_int64s must be set")
    imputed = np.array(imputed_value_floats or imputed_value_int64s)
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64

    def impute(x: Array) -> Array:
        if x.dtype.kind != imputed.dtype.kind:
            raise ValueError(f"the imputed values do not suit an input of type {x.dtype}")
        missing = np.isnan(x) if np.isnan(replaced) else x == replaced
        return np.where(missing, _per_feature("the imputation", imputed.astype(x.dtype), x), x)

    return impute


@register("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    """A vector counts as one row, which exporters rely on."""
    if x.ndim == 0:
        raise ValueError("a scalar has no features to select")
    outside = indices[(indices < 0) | (indices >= x.shape[-1])]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for {x.shape[-1]} features")
    return np.atleast_2d(x).take(indices.ravel(), -1)


@register("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int] = ()) -> Array:
    """Each input is cut, or padded with zeros, to its stated width."""
    blocks = [feature_rows(x) for x in inputs]
    widths = inputdimensions or [block.shape[1] for block in blocks]
    if len(widths) != len(blocks) or min(widths) < 0:
        raise ValueError(f"inputdimensions must have a width for each of {len(blocks)} inputs")
    fitted = [
        np.pad(block[:, :width], [(0, 0), (0, max(width - block.shape[1], 0))])
        for block, width in zip(blocks, widths)
    ]
    return np.concatenate(fitted, 1, dtype=np.float32)
