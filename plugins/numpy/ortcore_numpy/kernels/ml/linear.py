"""Linear models."""

from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.kernels.ml.scores import (
    both_classes,
    feature_rows,
    matrix,
    strings_or_integers,
    takes_probabilities,
    transform_named,
    vector,
)
from ortcore_numpy.table import ML, register


def affine(
    coefficients: Sequence[float], intercepts: Sequence[float], targets: int
) -> Callable[[Array], Array]:
    """The function from features to [N, targets] scores."""
    weights = matrix("coefficients", coefficients, targets).T
    bias = vector("intercepts", intercepts or [0.0] * targets, targets)

    def scores(x: Array) -> Array:
        return (feature_rows(x, len(weights)) @ weights + bias).astype(np.float32, copy=False)

    return scores


@register("LinearRegressor", domain=ML, factory=True)
def linear_regressor(
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str,
    targets: int,
) -> Callable[[Array], Array]:
    scores, transform = affine(coefficients, intercepts, targets), transform_named(post_transform)
    return lambda x: transform(scores(x))


@register("LinearClassifier", domain=ML, factory=True)
def linear_classifier(
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int,
    post_transform: str,
) -> Callable[[Array], tuple[Array, Array]]:
    """`multi_class` records how the model was trained; `post_transform` carries its effect."""
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_ints)
    transform = transform_named(post_transform)
    has_one_score = len(labels) == 2 and len(intercepts) == 1
    decide = affine(coefficients, intercepts, 1 if has_one_score else len(labels))

    def classify(x: Array) -> tuple[Array, Array]:
        scores = decide(x)
        if not has_one_score:
            return labels.take(scores.argmax(1)), transform(scores)
        pair = both_classes(scores, takes_probabilities(post_transform))
        return labels.take(scores[:, 0] > 0), transform(pair)

    return classify
