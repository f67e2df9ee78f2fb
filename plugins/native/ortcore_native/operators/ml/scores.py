"""What the models share: rows of features in, class labels and transformed scores out."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_native.functions import exp, log1p
from ortcore_native.kernels.folds import greatest
from ortcore_native.kernels.ml import rows as kernels
from ortcore_native.language import BOOL, F32, F64, I64, DType, Value, copysign, sqrt, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sources import per_task
from ortcore_native.lowering.strings import Maps, checked_strings, held_constant
from ortcore_native.lowering.table import FLOAT32, ML, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.casts import cast
from ortcore_native.operators.elementwise import check_choice
from ortcore_native.operators.reductions import reduced
from ortcore_native.operators.softmax import softmax

FEATURES = FLOAT32 | {ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64}
# In the order in which TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147
# What starting on a row costs, counted as elements.
_ROW_COST = 8


def real_type(x: Tensor) -> DType:
    """What a model computes in."""
    return F32 if x.dtype.kind == "f" and x.dtype.itemsize <= 4 else F64


def feature_rows(p: Program, x: Tensor, width: int | None = None) -> Tensor:
    """The input as [N, F]. A vector is one row."""
    if x.rank not in (1, 2):
        raise ValueError(f"its input must have one axis or two, not {x.rank}")
    if width is not None:
        p.same(x.shape[-1], width, f"the model takes {width} features")
    return x if x.rank == 2 else p.reshape(x, (1, *x.shape))


def matrix(name: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise ValueError(f"{name} has {len(values)} values, which do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def vector(name: str, values: Sequence[float], length: int) -> Array:
    if len(values) != length:
        raise ValueError(f"{name} must have {length} values, not {len(values)}")
    return np.array(values, np.float32)


def table(p: Program, array: Array) -> View:
    """An array that was derived from attributes, for a kernel to read."""
    return p.view(held_constant(p, array))


def strings_or_integers(what: str, strings: Sequence[str], integers: Sequence[int]) -> Array:
    """Class labels or categories, from the one of two attributes that is set."""
    if bool(strings) == bool(integers):
        raise ValueError(f"{what} must be given either as strings or as integers")
    return np.array(checked_strings(strings), object) if strings else np.array(integers, np.int64)


def launch_by_rows(
    p: Program, kernel: Callable[..., None], x: Tensor, *arguments: Any, **choices: Hashable
) -> None:
    """Launch one of `kernels/ml/rows.py` on a matrix."""
    view = p.rows(x)
    rows, columns = view.shape
    count = per_task(columns + _ROW_COST)
    p.launch(
        kernel,
        view,
        [rows, count, view.strides[0], columns],
        *arguments,
        tasks=sizes.ceil_div(rows, count),
        work=rows * (columns + _ROW_COST) * x.dtype.itemsize,
        **choices,  # type: ignore[arg-type]
    )


def best_labels(p: Program, scores: Tensor, labels: Array) -> Tensor:
    """`scores` has a column for each label."""
    result = p.new(scores.shape[:1], I64)
    launch_by_rows(p, kernels.best_label, scores, table(p, labels), result)
    return result


def _label_by_side(score: Value, threshold: Value, first: Value, second: Value) -> Value:
    return where(score > threshold, second, first)


def binary_labels(p: Program, score: Tensor, threshold: float, labels: Array) -> Tensor:
    """From the [N, 1] score of the second class."""
    first, second = map(Constant.of, held_constant(p, labels).array)
    column = p.reshape(score, score.shape[:1])
    return p.map(_label_by_side, column, threshold, first, second, dtype=I64)


def _either_class(score: Value, is_second: Value, *, is_probability: bool) -> Value:
    return where(is_second, score, 1 - score if is_probability else -score)


def both_classes(p: Program, score: Tensor, *, is_probability: bool) -> Tensor:
    """[N, 2] scores from the [N, 1] score of the second class."""
    is_second = Constant.of([False, True], BOOL)
    return p.view(p.map(_either_class, score, is_second, is_probability=is_probability))


def takes_probabilities(post_transform: str) -> bool:
    """Whether scores may be probabilities already, rather than margins about zero."""
    return post_transform in ("NONE", "PROBIT")


def _logistic(score: Value) -> Value:
    return 1 / (1 + exp(-score))


def _probit(score: Value) -> Value:
    """The normal quantile, by Winitzki's approximation (0.2% off) as in other runtimes."""
    centred = 2 * score.to(F64) - 1
    log = log1p(-centred * centred)
    shift = 2 / (math.pi * _WINITZKI) + log / 2
    inverse_erf = sqrt(sqrt(shift * shift - log / _WINITZKI) - shift)
    return copysign(math.sqrt(2) * inverse_erf, centred).to(score.dtype)


def _without_zeros(score: Value, largest: Value) -> Value:
    """A row of zeros is shared out evenly."""
    return where((abs(score) <= _NEGLIGIBLE) & ~(largest <= _NEGLIGIBLE), -math.inf, score)


def _magnitude(score: Value) -> Value:
    return abs(score)


def transformed(p: Program, scores: Tensor, post_transform: str, dtype: DType = F32) -> Tensor:
    check_choice("post_transform", post_transform, *TRANSFORMS)
    if post_transform == "SOFTMAX_ZERO":
        scores = p.view(scores)
        largest = reduced(p, p.map(_magnitude, scores), [1], greatest)
        scores = p.map(_without_zeros, scores, p.reshape(largest, (scores.shape[0], 1)))
    if post_transform.startswith("SOFTMAX"):
        scores = softmax(p, scores)
    elif post_transform != "NONE":
        scores = p.map(_logistic if post_transform == "LOGISTIC" else _probit, scores)
    return cast(p, scores, dtype)


@lowers("ZipMap", domain=ML, types=FLOAT32)
def zip_map(
    p: Program,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    keys = strings_or_integers("class labels", classlabels_strings, classlabels_int64s)
    rows = feature_rows(p, x, len(keys))
    return Maps(keys.dtype, rows.shape[:1], rows, tuple(keys.tolist()))
