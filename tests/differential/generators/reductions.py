"""Reductions, running totals and sorting."""

import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.draw import is_float
from tests.differential.registry import generates


def _reduce(draw, x, **options):
    axes = draw.maybe(draw.axes(x.ndim), 0.8)
    return draw.node(
        x,
        axes=axes or None if "axes" in draw.schema.attributes else axes,
        keepdims=draw.flag(),
        noop_with_empty_axes=draw.flag(),
        **options,
    )


@generates("ReduceMax", "ReduceMin")
def extreme(draw):
    return _reduce(draw, draw.tensor(draw.shape(), draw.dtype()), slack=0)


@generates("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
def total(draw):
    dtype = draw.dtype()
    # The mean of nothing is undefined, and so is a sum of integers that overflows.
    shape = draw.shape(empty=draw.op_type != "ReduceMean")
    case = _reduce(draw, draw.tensor(shape, dtype, special=is_float(dtype)), slack=8)
    widens = draw.op_type == "ReduceSumSquare" and dtype in (np.int32, np.uint32)
    return case.distrust(REFERENCE, "gives 64-bit sums of 32-bit integers", when=widens)


@generates("ReduceProd")
def product(draw):
    dtype = draw.dtype()
    return _reduce(draw, draw.tensor(draw.shape(0, 2), dtype, special=is_float(dtype), scale=1))


@generates("ReduceLogSum", "ReduceLogSumExp")
def logarithm(draw):
    x = draw.tensor(draw.shape(), draw.dtype(where=is_float))
    return _reduce(draw, abs(x) if draw.op_type == "ReduceLogSum" else x, slack=4)


def _without_nan(x):
    """The specification does not say how NaN is ordered."""
    x[x != x] = 2
    return x


@generates("ArgMax", "ArgMin")
def position(draw):
    shape = list(draw.shape(1))
    axis = draw.axis(len(shape))
    shape[axis] = draw.integer(1, 20)
    x = _without_nan(draw.tensor(shape, draw.dtype()))
    return draw.node(x, axis=axis, keepdims=draw.flag(), select_last_index=draw.flag())


@generates("CumProd", "CumSum")
def running(draw):
    x = draw.tensor(draw.shape(1), draw.dtype(), scale=1.5)
    axis = np.array(draw.axis(x.ndim), draw.dtype(1))
    return draw.node(x, axis, exclusive=draw.flag(), reverse=draw.flag(), slack=4)


@generates("LogCumSumExp")
def log_running(draw):
    x = draw.tensor(draw.shape(1), draw.dtype())
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)))


@generates("TopK")
def top_k(draw):
    shape = list(draw.shape(1, 3))
    axis = draw.axis(len(shape))
    shape[axis] = draw.choice([1, 3, 5, 40, 100])
    k = draw.integer(1, min(shape[axis], 5))
    x = _without_nan(draw.tensor(shape, draw.dtype()))
    return draw.node(x, k=k, K=[k], axis=axis, largest=draw.flag(), outputs=2, slack=0)


@generates("Unique")
def unique(draw):
    shape, dtype = draw.shape(1, 3), draw.dtype()
    pool = _without_nan(draw.tensor((draw.integer(1, 4),), dtype))
    x = pool[draw.random.integers(0, len(pool), shape)]
    axis = draw.maybe(draw.axis(x.ndim))
    return draw.node(x, axis=axis, sorted=draw.flag(), outputs=draw.integer(1, 4), slack=0)
