"""The distance between two results."""

import math

import numpy as np

from ortcore.frontend import Value


def relative_error(actual: Value, exact: Value) -> float:
    """The relative L2 error; for a list, the largest of its items'.

    It is infinite where shapes, strings, or the places of NaN and infinities differ.
    """
    if isinstance(exact, list):
        if not isinstance(actual, list) or len(actual) != len(exact):
            return math.inf
        return max(map(relative_error, actual, exact), default=0.0)
    if isinstance(exact, dict):
        if not isinstance(actual, dict) or actual.keys() != exact.keys():
            return math.inf
        return relative_error(*(np.array([side[key] for key in exact]) for side in (actual, exact)))
    if actual is None or exact is None:
        return 0.0 if actual is exact else math.inf
    if actual.shape != exact.shape:
        return math.inf
    if exact.dtype.kind in "OUS":
        return 0.0 if np.array_equal(actual, exact) else math.inf
    wide = np.complex128 if exact.dtype.kind == "c" else np.float64
    actual, exact = actual.astype(wide).ravel(), exact.astype(wide).ravel()
    finite = np.isfinite(exact) & np.isfinite(actual)
    if not finite.all():
        if not np.array_equal(actual[~finite], exact[~finite], equal_nan=True):
            return math.inf
        actual, exact = actual[finite], exact[finite]
    # Scaled first, so that squares neither overflow nor vanish.
    scale = float(np.abs(exact).max(initial=0)) or 1.0
    size = float(np.linalg.norm(exact / scale)) or 1.0
    return float(np.linalg.norm(actual / scale - exact / scale)) / size
