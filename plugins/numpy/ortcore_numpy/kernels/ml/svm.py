"""Support vector machines, in the layout that LIBSVM gives them."""

from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.kernels.ml.linear import affine
from ortcore_numpy.kernels.ml.scores import (
    both_classes,
    feature_rows,
    logistic,
    matrix,
    strings_or_integers,
    transform_named,
    vector,
)
from ortcore_numpy.table import ML, register

# Kernel values held at once: a batch times the support vectors may not fit in memory.
_BLOCK = 1 << 17
# LIBSVM's constants. Probabilities agree with the trained model's only if they are kept.
_LEAST_PROBABILITY, _TOLERANCE, _SWEEPS = 1e-7, 0.005, 100


def _similarity(
    kernel_type: str, kernel_params: Sequence[float], vectors: Array
) -> Callable[[Array], Array]:
    """The kernel function between rows and each support vector."""
    check_choice("kernel_type", kernel_type, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, coef0, degree = vector("kernel_params", kernel_params or (0, 0, 0), 3).tolist()
    if kernel_type == "LINEAR":
        return lambda x: x @ vectors.T
    if kernel_type == "POLY":
        return lambda x: _power(gamma * (x @ vectors.T) + coef0, degree)
    if kernel_type == "SIGMOID":
        return lambda x: np.tanh(gamma * (x @ vectors.T) + coef0)
    # Distances come from a matrix multiplication, which cancels badly on uncentred data.
    centre = vectors.mean(0)
    centred = vectors - centre
    lengths = np.square(centred).sum(1)

    def radial(x: Array) -> Array:
        x = x - centre
        distances = np.square(x).sum(1, keepdims=True) + lengths - 2 * x @ centred.T
        distances[np.isinf(x).any(1)] = np.inf
        return np.exp(-gamma * distances)

    return radial


def _power(base: Array, degree: float) -> Array:
    """The usual degree by multiplying, which is many times faster."""
    return base * base * base if degree == 3 else base**degree


def _decision_function(
    kernel_type: str, kernel_params: Sequence[float], vectors: Array, weights: Array, rho: Array
) -> Callable[[Array], Array]:
    """Sums of kernel values: `weights` has a row for each vector and a column for each sum."""
    similarity = _similarity(kernel_type, kernel_params, vectors.astype(np.float64))
    weights = weights.astype(np.float64)
    step = max(_BLOCK // len(vectors), 16)

    def decide(x: Array) -> Array:
        x = feature_rows(x, vectors.shape[1]).astype(np.float64)
        sums = np.empty((len(x), len(rho)), np.float32)
        for start in range(0, len(x), step):
            sums[start : start + step] = similarity(x[start : start + step]) @ weights + rho
        return sums

    return decide


@register("SVMRegressor", domain=ML, factory=True)
def svm_regressor(
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Callable[[Array], Array]:
    transform = transform_named(post_transform)
    if n_supports:
        vectors = matrix("support_vectors", support_vectors, n_supports)
        weights = vector("coefficients", coefficients, n_supports)[:, None]
        bias = vector("rho", rho, 1)
        decide = _decision_function(kernel_type, kernel_params, vectors, weights, bias)
    else:
        decide = affine(coefficients, rho, 1)
    if one_class:
        return lambda x: np.where(decide(x) > 0, np.float32(1), np.float32(-1))
    return lambda x: transform(decide(x))


def _pairwise_weights(coefficients: Array, vectors_per_class: Sequence[int]) -> Array:
    """A column for each pair of classes. A vector has a coefficient for each other class."""
    classes = len(vectors_per_class)
    owner = np.repeat(np.arange(classes), vectors_per_class)[:, None]
    first, second = np.triu_indices(classes, 1)
    of_second = np.where(owner == second, coefficients[first].T, 0)
    return np.where(owner == first, coefficients[second - 1].T, of_second)


def _pairwise_matrix(upper: Array, classes: int) -> Array:
    """[N, classes, classes] chances that one class beats another, from those above the diagonal."""
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(upper), classes, classes), upper.dtype)
    beats[:, first, second] = upper
    beats[:, second, first] = 1 - upper
    return beats


def _coupled(beats: Array) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng.

    It minimises p'Qp over p that sums to one, a coordinate at a time.
    """
    rows, classes, _ = beats.shape
    q = -beats * beats.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = np.square(beats).sum(1)
    result = np.full((rows, classes), 1 / classes)
    unsettled, p = np.arange(rows), result
    for _ in range(_SWEEPS):
        gradient = np.einsum("nij,nj->ni", q, p)
        error = np.abs(gradient - (p * gradient).sum(1, keepdims=True)).max(1)
        going_on = error >= _TOLERANCE / classes
        if not going_on.any():
            break
        unsettled, q, p, gradient = (a[going_on] for a in (unsettled, q, p, gradient))
        for i in range(classes):
            step = ((p * gradient).sum(1) - gradient[:, i]) / q[:, i, i]
            p[:, i] += step
            gradient += step[:, None] * q[:, i]
            p /= 1 + step[:, None]
            gradient /= 1 + step[:, None]
        result[unsettled] = p
    return result


@register("SVMClassifier", domain=ML, factory=True)
def svm_classifier(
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
) -> Callable[[Array], tuple[Array, Array]]:
    """Scores are the classes' probabilities if the model is calibrated, else the pairs' margins."""
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_ints)
    classes, count = len(labels), sum(vectors_per_class)
    transform = transform_named(post_transform)
    if not count:
        linear = affine(coefficients, [*rho] * classes if len(rho) == 1 else rho, classes)
        return lambda x: (labels.take((scores := linear(x)).argmax(1)), transform(scores))

    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ValueError(f"vectors_per_class must have a count for each of {classes} classes")
    pairs = classes * (classes - 1) // 2
    dual = vector("coefficients", coefficients, (classes - 1) * count).reshape(-1, count)
    decide = _decision_function(
        kernel_type,
        kernel_params,
        matrix("support_vectors", support_vectors, count),
        _pairwise_weights(dual, vectors_per_class),
        vector("rho", rho, pairs),
    )
    calibrated = pairs if prob_a or prob_b else 0
    slope, offset = vector("prob_a", prob_a, calibrated), vector("prob_b", prob_b, calibrated)

    def classify(x: Array) -> tuple[Array, Array]:
        scores = decide(x)
        votes = _pairwise_matrix((scores > 0).astype(np.int8), classes).sum(2)
        if calibrated:
            chances = logistic(-(scores.astype(np.float64) * slope + offset))
            chances = chances.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            scores = _coupled(_pairwise_matrix(chances, classes)).astype(np.float32)
        elif classes == 2:
            scores = both_classes(scores, is_probability=False)
        return labels.take(votes.argmax(1)), transform(scores)

    return classify
