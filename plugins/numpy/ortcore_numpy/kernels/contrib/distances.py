"""CDist, which scikit-learn's exporter writes on request for neighbours and Gaussian processes."""

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.table import MICROSOFT, register

# The most differences to hold at once.
_PIECE = 2**20


@register("CDist", domain=MICROSOFT)
def distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    """From differences: expanding their squares would cancel for points that lie close."""
    if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[1]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} are not rows of one length")
    squares, step = np.empty((len(a), len(b)), a.dtype), max(_PIECE // max(b.size, 1), 1)
    for first in range(0, len(a), step):
        gaps = a[first : first + step, None] - b
        squares[first : first + step] = np.einsum("abf,abf->ab", gaps, gaps)
    return np.sqrt(squares) if metric == "euclidean" else squares
