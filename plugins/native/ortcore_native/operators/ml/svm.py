"""Support vector machines."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels.ml import svm as kernels
from ortcore_native.kernels.ml.svm import TASK_ROWS
from ortcore_native.kernels.ml.vectors import TILE_ROWS
from ortcore_native.language import F32, F64, I64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ML, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.elementwise import check_choice
from ortcore_native.operators.ml.distances import launch_comparison
from ortcore_native.operators.ml.linear import affine
from ortcore_native.operators.ml.scores import (
    FEATURES,
    best_labels,
    both_classes,
    feature_rows,
    matrix,
    real_type,
    strings_or_integers,
    table,
    transformed,
    vector,
)

_MAX_DEGREE = 64


class _Sums(NamedTuple):
    """See `kernels.decide`."""

    runs: Array
    weights: Array
    offsets: Array


def _decisions(
    p: Program, x: Tensor, vectors: Array, kind: str, parameters: Sequence[float], sums: _Sums
) -> Tensor:
    check_choice("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, coef0, degree = vector("kernel_params", parameters or (0, 0, 0), 3).tolist()
    if kind == "POLY" and degree not in range(_MAX_DEGREE):
        raise Unsupported(f"its degree of {degree} is not a small whole number")
    # Sums of dot products cancel badly on features that are not centred. Distances do not.
    real = real_type(x) if kind == "RBF" else F64
    result = p.new((feature_rows(p, x).shape[0], len(sums.offsets)), F32)
    launch_comparison(
        p,
        kernels.decide,
        x,
        vectors,
        real,
        [gamma, coef0],
        [*(table(p, part) for part in sums), len(sums.offsets)],
        result,
        scratch=TILE_ROWS * len(vectors) * real.itemsize,
        kind=kind,
        degree=int(degree) if kind == "POLY" else 0,
    )
    return result


def _side(score: Value) -> Value:
    return where(score > 0, score.like(1), -1)


@lowers("SVMRegressor", domain=ML, types=FEATURES)
def svm_regressor(
    p: Program,
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    if n_supports:
        vectors = matrix("support_vectors", support_vectors, n_supports)
        runs = np.array([[0, n_supports, 0], [0, 0, 0]], I64)
        sums = _Sums(runs, vector("coefficients", coefficients, n_supports), vector("rho", rho, 1))
        scores = _decisions(p, x, vectors, kernel_type, kernel_params, sums)
    else:
        scores = affine(p, x, coefficients, rho, 1)
    return p.map(_side, scores) if one_class else transformed(p, scores, post_transform)


def _pair_runs(counts: Sequence[int]) -> Array:
    """A pair of classes weighs the vectors of both. A vector has a weight for each other class."""
    *firsts, total = itertools.accumulate(counts, initial=0)
    runs = [
        [firsts[own], counts[own], weights * total + firsts[own]]
        for a, b in itertools.combinations(range(len(counts)), 2)
        for own, weights in ((a, b - 1), (b, a))
    ]
    return np.array(runs, I64)


@lowers("SVMClassifier", domain=ML, types=FEATURES)
def svm_classifier(
    p: Program,
    x: Tensor,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str,
    post_transform: str,
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Scores are the classes' probabilities if the model is calibrated, else the pairs' margins."""
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_ints)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        offsets = [*rho] * classes if len(rho) == 1 else rho
        scores: Tensor = p.view(affine(p, x, coefficients, offsets, classes))
        return best_labels(p, scores, labels), transformed(p, scores, post_transform)

    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ValueError("vectors_per_class must have a count for each of two classes or more")
    pairs = classes * (classes - 1) // 2
    vectors, bias = matrix("support_vectors", support_vectors, count), vector("rho", rho, pairs)
    weights = vector("coefficients", coefficients, (classes - 1) * count)
    sums = _Sums(_pair_runs(vectors_per_class), weights, bias)
    scores = margins = _decisions(p, x, vectors, kernel_type, kernel_params, sums)
    rows = margins.shape[0]
    shape, tasks = [rows, pairs, classes], sizes.ceil_div(rows, TASK_ROWS)
    winners = p.new([rows], I64)
    p.launch(
        kernels.vote,
        *(margins, shape, table(p, labels), winners),
        tasks=tasks,
        work=rows * pairs * 16,
        scratch=classes * I64.itemsize,
    )
    if prob_a or prob_b:
        scores = p.new((rows, classes), F32)
        slopes, shifts = vector("prob_a", prob_a, pairs), vector("prob_b", prob_b, pairs)
        p.launch(
            kernels.couple,
            *(margins, shape, table(p, slopes), table(p, shifts), scores),
            tasks=tasks,
            work=rows * classes**2 * 200,
            scratch=classes * (classes + 2) * F64.itemsize,
        )
    elif classes == 2:
        scores = both_classes(p, margins, is_probability=False)
    return winners, transformed(p, scores, post_transform)
