"""Linear models."""

from collections.abc import Sequence

import numpy as np

from ortcore_native.kernels.ml import rows as kernels
from ortcore_native.language import F32
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ML, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.casts import cast
from ortcore_native.operators.matmul import by_weights
from ortcore_native.operators.ml.scores import (
    FEATURES,
    best_labels,
    binary_labels,
    both_classes,
    feature_rows,
    launch_by_rows,
    matrix,
    real_type,
    strings_or_integers,
    table,
    takes_probabilities,
    transformed,
    vector,
)
from ortcore_native.operators.sparse import is_sparse

# Up to this many targets, dot products beat a tile that is mostly padding.
_FEW_TARGETS = 4


def affine(
    p: Program, x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], targets: int
) -> Tensor:
    """[N, targets] scores."""
    real = real_type(x)
    weights = matrix("coefficients", coefficients, targets).astype(real)
    bias = vector("intercepts", intercepts or [0.0] * targets, targets).astype(real)
    x = feature_rows(p, x, weights.shape[1])
    if targets > _FEW_TARGETS or is_sparse(x):
        product = by_weights(p, cast(p, x, real), weights, transposed=True)
        return cast(p, p.map(add, product, Constant.of(bias)), F32)
    scores = p.new((x.shape[0], targets), F32)
    launch_by_rows(
        p, kernels.affine, x, table(p, np.append(weights, bias)), scores, targets=targets
    )
    return scores


@lowers("LinearRegressor", domain=ML, types=FEATURES)
def linear_regressor(
    p: Program,
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str,
    targets: int,
) -> Tensor:
    return transformed(p, affine(p, x, coefficients, intercepts, targets), post_transform)


@lowers("LinearClassifier", domain=ML, types=FEATURES)
def linear_classifier(
    p: Program,
    x: Tensor,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int,
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    """`multi_class` records how the model was trained; `post_transform` carries its effect."""
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_ints)
    has_one_score = len(labels) == 2 and len(intercepts) == 1
    scores = p.view(affine(p, x, coefficients, intercepts, 1 if has_one_score else len(labels)))
    if not has_one_score:
        return best_labels(p, scores, labels), transformed(p, scores, post_transform)
    pair = both_classes(p, scores, is_probability=takes_probabilities(post_transform))
    return binary_labels(p, scores, 0, labels), transformed(p, pair, post_transform)
