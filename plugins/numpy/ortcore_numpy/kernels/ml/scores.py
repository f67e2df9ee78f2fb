"""What the models share: rows of features in, class labels and transformed scores out."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.kernels.softmax import softmax

_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147


def feature_rows(x: Array, width: int | None = None) -> Array:
    """The input as [N, F]. A vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the input must have shape [N, F] or [F], not {list(x.shape)}")
    if width is not None and x.shape[-1] != width:
        raise ValueError(f"the model takes {width} features, but the input has {x.shape[-1]}")
    return x if x.ndim == 2 else x[None]


def matrix(name: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise ValueError(f"{name} has {len(values)} values, which do not make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def vector(name: str, values: Sequence[float], length: int) -> Array:
    if len(values) != length:
        raise ValueError(f"{name} must have {length} values, not {len(values)}")
    return np.array(values, np.float32)


def strings_or_integers(what: str, strings: Sequence[str], integers: Sequence[int]) -> Array:
    """Class labels or categories, from the one of two attributes that is set."""
    if bool(strings) == bool(integers):
        raise ValueError(f"{what} must be given either as strings or as integers")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def logistic(scores: Array) -> Array:
    return 1 / (1 + np.exp(-scores))


def _softmax_zero(scores: Array) -> Array:
    """Softmax over the scores that are not zero. A row of zeros is shared out evenly."""
    absent = np.abs(scores) <= _NEGLIGIBLE
    absent &= ~absent.all(-1, keepdims=True)
    return softmax(np.where(absent, -np.inf, scores))


def _probit(scores: Array) -> Array:
    """The normal quantile, by Winitzki's approximation (0.2% off) as in other runtimes."""
    centred = 2 * scores.astype(np.float64) - 1
    log = np.log1p(-centred * centred)
    shift = 2 / (math.pi * _WINITZKI) + log / 2
    inverse_erf = np.sqrt(np.sqrt(shift * shift - log / _WINITZKI) - shift)
    return np.copysign(math.sqrt(2) * inverse_erf, centred).astype(scores.dtype)


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transform_named(post_transform: str) -> Callable[[Array], Array]:
    check_choice("post_transform", post_transform, *TRANSFORMS)
    return TRANSFORMS[post_transform]


def takes_probabilities(post_transform: str) -> bool:
    """Whether scores may be probabilities already, rather than margins about zero."""
    return post_transform in ("NONE", "PROBIT")


def both_classes(score: Array, is_probability: bool) -> Array:
    """[N, 2] scores from the [N, 1] score of the second class."""
    return np.concatenate([1 - score if is_probability else -score, score], 1)
