"""The error function, which NumPy lacks."""

import functools
import math

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.arrays import namespace

# Past this, erf is 1 to double precision.
_SATURATES_64 = 6
_KNOTS_PER_UNIT = 64
_TAYLOR_TERMS = 9


def erf(x: Array) -> Array:
    """erf of a float32 or float64 array, to within two units in the last place."""
    return _erf64(x.astype(np.float64)).astype(x.dtype)


@functools.cache
def _taylor_table() -> Array:
    """Row n has the nth Taylor coefficient of erf at each knot."""
    knots = np.arange(_SATURATES_64 * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    rows = [np.array([math.erf(k) for k in knots]), 2 / math.sqrt(math.pi) * np.exp(-(knots**2))]
    for n in range(_TAYLOR_TERMS - 2):
        # From the differential equation y'' = -2xy'.
        rows.append(-2 * (knots * (n + 1) * rows[n + 1] + n * rows[n]) / ((n + 1) * (n + 2)))
    return np.stack(rows)


def _erf64(x: Array) -> Array:
    """The Taylor series about the nearest knot."""
    xp = namespace(x)
    size = xp.minimum(xp.abs(x), _SATURATES_64)
    knot = xp.rint(xp.fmin(size, _SATURATES_64) * _KNOTS_PER_UNIT).astype(np.intp)
    offset = size - knot / _KNOTS_PER_UNIT
    total = xp.zeros_like(size)
    for row in xp.asarray(_taylor_table())[::-1]:
        total = total * offset + row.take(knot)
    return xp.copysign(total, x)
