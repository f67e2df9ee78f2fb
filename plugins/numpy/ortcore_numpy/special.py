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
# erf(x) = tanh(x * P(x * x)) to 1e-7 for this P, highest power first: a minimax fit of the relative
# error up to x = 4.3. Past that P keeps growing, so tanh saturates and nothing needs clipping.
_TANH_POLYNOMIAL = (
    1.41852592e-07,
    -5.66848257e-06,
    8.76373737e-05,
    -0.000619784793,
    -0.000191830632,
    0.102769056,
    1.12837927,
)
# Elements at a time, so that the many passes over them stay in the processor's cache.
_BLOCK = 2**15


def erf(x: Array) -> Array:
    """erf of a float32 or float64 array, to within a few units in the last place."""
    if x.dtype == np.float64:
        return _erf64(x)
    xp = namespace(x)
    flat = x.ravel()
    y = xp.empty_like(flat)
    step = _BLOCK if xp is np else max(flat.size, 1)
    for start in range(0, flat.size, step):
        _erf32(flat[start : start + step], y[start : start + step])
    return y.reshape(x.shape)


def _erf32(x: Array, out: Array) -> None:
    xp = namespace(x)
    square = xp.square(x)
    xp.multiply(square, _TANH_POLYNOMIAL[0], out=out)
    for coefficient in _TANH_POLYNOMIAL[1:-1]:
        out += coefficient
        out *= square
    out += _TANH_POLYNOMIAL[-1]
    out *= x
    xp.tanh(out, out=out)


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
