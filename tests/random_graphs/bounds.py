"""Float64 values, each with a bound on how far a right float32 computation may lie from it.

The bound is carried through the graph as it is written. So cancellation that the model asks for
widens the tolerance, and cancellation that a provider adds by regrouping does not. An infinite
bound means that rounding decides the element, which is then not judged.
"""

import itertools
from typing import NamedTuple

import numpy as np

UNIT = 2.0**-24
# What a library's function may lose: its last two digits.
LIBRARY = 2e-5
# Below this, results may be flushed to zero. As a bound on zero, it leaves the sign open.
TINY = float(np.finfo(np.float32).tiny)
_OVERFLOW = 2.0**128 - 2.0**103
_MASKED = 1e30


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray

    @property
    def shape(self):
        return self.value.shape

    def corners(self):
        ends = (np.where(self.error == 0, self.value, self.value + s * self.error) for s in (-1, 1))
        return self.value, *ends


def exact(value):
    value = np.asarray(value, np.float64)
    return Bounded(value, np.zeros(value.shape))


def _rounded(value, error, relative):
    """With the rounding of the result itself. `relative` is 0 for IEEE's own operations."""
    value, error = np.asarray(value, np.float64), np.where(np.isnan(error), np.inf, error)
    size, narrow = np.abs(value), value.astype(np.float32)
    # A mask's huge constant absorbs what is added to it, and must not be taken to overflow.
    ends = [(value + side * error).astype(np.float32) for side in (-1, 1)]
    absorbs = (size > _MASKED) & (ends[0] == ends[1])
    is_certain = (absorbs | ((error == 0) & (narrow == value))) & (relative == 0)
    is_certain |= ~np.isfinite(value) & (error == 0)
    wider = error + (relative or UNIT) * (size + error) + TINY
    overflows = size - wider >= _OVERFLOW
    wider = np.where((size + wider >= _OVERFLOW) | ~np.isfinite(value), np.inf, wider)
    is_certain |= overflows
    return Bounded(np.where(is_certain, narrow, value), np.where(is_certain, 0, wider))


def _spread(function, operands):
    value = np.asarray(function(*(x.value for x in operands)), np.float64)
    error = np.zeros(value.shape)
    for corner in itertools.product(*(x.corners() for x in operands)):
        other = np.asarray(function(*corner), np.float64)
        same = (other == value) | (np.isnan(other) & np.isnan(value))
        error = np.maximum(error, np.where(same, 0, np.abs(other - value)))
    for x in operands:
        error = np.where(np.isinf(x.error), np.inf, error)
    return value, np.where(np.isnan(error), np.inf, error)


def elementwise(function, *operands, relative=0.0):
    """For a function that is monotonic within the operands' bounds."""
    return _rounded(*_spread(function, operands), relative)


def jumping(function, *operands):
    """For whole numbers and truths, which are either certain or not judged."""
    value, error = _spread(function, operands)
    return Bounded(value, np.where(error > 0, np.inf, 0))


def unjudged(x, where):
    return Bounded(x.value, np.where(where, np.inf, x.error))


def widened(x, amount):
    return Bounded(x.value, np.where(np.isfinite(x.value), x.error + amount, x.error))


def unsigned(x):
    """The standard does not say which sign a zero of `x` has."""
    return widened(x, TINY * (x.value == 0))


def may_be_zero(x):
    return (x.error > 0) & (np.abs(x.value) <= x.error)


def add(a, b):
    return elementwise(np.add, a, b)


def subtract(a, b):
    return elementwise(np.subtract, a, b)


def multiply(a, b):
    return elementwise(np.multiply, a, b)


def divide(a, b):
    return unjudged(elementwise(np.divide, a, b), may_be_zero(b))


def sqrt(x):
    return elementwise(np.sqrt, x)


def exp(x):
    return elementwise(np.exp, x, relative=LIBRARY)


def moved(function, *operands):
    """For a function that only picks and places elements."""
    return Bounded(*(np.asarray(function(*side)) for side in zip(*operands)))


def extreme(function, x):
    """For a maximum or minimum over several elements."""
    value, low, high = (np.asarray(function(corner)) for corner in x.corners())
    error = np.where(low == high, 0, np.maximum(high - value, value - low))
    is_nan = np.isnan(value) & np.isnan(function(np.where(np.isinf(x.error), 0, x.value)))
    return unsigned(Bounded(value, np.where(is_nan, 0, np.where(np.isnan(error), np.inf, error))))


def summed(function, *operands):
    """For sums, in any order, of the elements of one operand or of the products of two."""
    value = np.asarray(function(*(x.value for x in operands)))
    sizes = [np.nan_to_num(np.abs(x.value), posinf=0) for x in operands]
    errors = [np.nan_to_num(x.error, posinf=0) for x in operands]
    reach = function(*map(np.add, sizes, errors))
    terms = function(*(np.ones(x.shape) for x in operands))
    error = reach - function(*sizes) + 2 * UNIT * (np.sqrt(terms) + 2) * reach + TINY * (terms + 1)
    error = np.where(np.isfinite(value), error, 0)

    def touches(marked):
        ones = [np.ones(x.shape) for x in operands]
        flags = ([*ones[:at], marked(x) * 1.0, *ones[at + 1 :]] for at, x in enumerate(operands))
        return sum(function(*each) for each in flags) > 0

    is_open = touches(lambda x: np.isinf(x.error)) | (reach >= _OVERFLOW / 2)
    is_open |= ~np.isfinite(value) & touches(may_be_zero) & (len(operands) > 1)
    return Bounded(value, np.where(is_open, np.inf, error))


def mean(x, axes, keepdims=True):
    total = summed(lambda v: v.sum(axes, keepdims=keepdims), x)
    return elementwise(lambda v: v * total.value.size / x.value.size, total, relative=2 * UNIT)


def softmax(x, axis, log=False):
    peak = exact(x.value.max(axis, keepdims=True))
    shifted = subtract(x, unjudged(peak, ~np.isfinite(peak.value) & (x.error > 0)))
    powers = exp(shifted)
    total = summed(lambda v: v.sum(axis, keepdims=True), powers)
    if log:
        return subtract(shifted, elementwise(np.log, total, relative=LIBRARY))
    return divide(powers, total)


def standardized(x, axes, epsilon):
    centred = subtract(x, mean(x, axes))
    variance = add(mean(multiply(centred, centred), axes), exact(epsilon))
    # Where the squares overflow, runtimes differ.
    return unjudged(divide(centred, sqrt(variance)), np.isinf(variance.value))


def difference(actual, expected, slack):
    """How `actual` leaves `slack` times the bounds, or None if it does not."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    value, error = expected
    actual = actual.astype(np.float64)
    agrees = (actual == value) | (np.isnan(actual) & np.isnan(value)) | np.isinf(error)
    agrees |= np.abs(actual - value) <= slack * error
    if agrees.all():
        return None
    at = tuple(int(index) for index in np.argwhere(~agrees)[0])
    return (
        f"{(~agrees).sum()} of {agrees.size} differ; at {list(at)}, {actual[at]:.9g} in place of "
        f"{value[at]:.9g} ± {slack * error[at]:.2g}"
    )
