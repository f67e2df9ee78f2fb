"""Gathers and scatters. Some cases have an index out of range, which must be an error."""

import math

import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.draw import is_float, is_integer
from tests.differential.registry import generates

_FIRST_VERSION = {"add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


def _spoil(draw, indices, size):
    """Sometimes put one index out of range, and say so. `indices` may be a view."""
    if not (indices.size and draw.chance(0.1)):
        return False
    far = 2**32 if indices.dtype == np.int64 else 2**30
    indices.flat[draw.integer(0, indices.size - 1)] = draw.choice([size, -size - 1, far])
    return True


@generates("Gather")
def gather(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    axis = draw.axis(x.ndim)
    indices = draw.indices(draw.shape(0, 2), x.shape[axis], draw.dtype(1))
    return draw.node(x, indices, axis=axis, slack=0, invalid=_spoil(draw, indices, x.shape[axis]))


@generates("GatherElements")
def gather_elements(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    axis = draw.axis(x.ndim)
    shape = [draw.integer(1, size) if draw.chance(0.2) else size for size in x.shape]
    shape[axis] = draw.size()
    indices = draw.indices(shape, x.shape[axis], draw.dtype(1))
    return draw.node(x, indices, axis=axis, slack=0, invalid=_spoil(draw, indices, x.shape[axis]))


@generates("GatherND")
def gather_nd(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    batch = draw.integer(0, x.ndim - 1) if draw.version >= 12 else 0
    sizes = x.shape[batch : draw.integer(batch + 1, x.ndim)]
    shape, dtype = x.shape[:batch] + draw.shape(0, 2), draw.dtype(1)
    indices = np.stack([draw.indices(shape, size, dtype) for size in sizes], -1)
    invalid = _spoil(draw, indices[..., 0], sizes[0])
    return draw.node(x, indices, batch_dims=batch, slack=0, invalid=invalid)


def _reduction(draw, dtype):
    known = [name for name, version in _FIRST_VERSION.items() if version <= draw.version]
    return draw.choice([None, *known]) if is_float(dtype) or is_integer(dtype) else None


def _updates(draw, shape, dtype, reduction):
    updates = draw.tensor(shape, dtype)
    if reduction in ("max", "min"):  # The specification does not say how NaN is ordered.
        updates[updates != updates] = 2
    return updates


@generates("Scatter", "ScatterElements")
def scatter_elements(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    axis, reduction = draw.axis(x.ndim), _reduction(draw, x.dtype)
    size, shape = x.shape[axis], [draw.integer(1, size) for size in x.shape]
    indices = draw.indices(shape, size, draw.dtype(1))
    if reduction is None:  # No element may be written twice.
        distinct = draw.random.random(x.shape).argsort(axis)[tuple(map(slice, shape))]
        indices[...] = distinct - size * (indices < 0)
    named = {"reduction": reduction} if reduction else {}
    updates, invalid = _updates(draw, shape, x.dtype, reduction), _spoil(draw, indices, size)
    return draw.node(x, indices, updates, axis=axis, **named, slack=4, invalid=invalid)


@generates("ScatterND")
def scatter_nd(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    sizes, reduction = x.shape[: draw.integer(1, x.ndim)], _reduction(draw, x.dtype)
    shape = draw.shape(0, 2)
    if reduction is None and math.prod(shape) > math.prod(sizes):
        shape = (1,)
    offsets = draw.random.choice(math.prod(sizes), math.prod(shape), replace=bool(reduction))
    indices = np.stack(np.unravel_index(offsets, sizes), -1).reshape(*shape, len(sizes))
    indices = (indices - sizes * (draw.random.random(indices.shape) < 0.3)).astype(draw.dtype(1))
    updates = _updates(draw, shape + x.shape[len(sizes) :], x.dtype, reduction)
    invalid = _spoil(draw, indices[..., 0], sizes[0])
    return draw.node(x, indices, updates, reduction=reduction, slack=4, invalid=invalid)


@generates("TensorScatter")
def tensor_scatter(draw):
    cache = draw.tensor(draw.shape(2, empty=False), draw.dtype())
    axis, mode = draw.integer(1, cache.ndim - 1), draw.choice([None, "linear", "circular"])
    shape = list(cache.shape)
    shape[axis] = draw.integer(1, shape[axis])
    most = 12 if mode == "circular" else cache.shape[axis] - shape[axis]
    starts = draw.maybe(draw.random.integers(0, most, len(cache), endpoint=True), 0.8)
    update, axis = draw.tensor(shape, cache.dtype), draw.signed(axis, cache.ndim)
    return draw.node(cache, update, starts, axis=axis, mode=mode, slack=0)


@generates("Compress")
def compress(draw):
    x = draw.tensor(draw.shape(1), draw.dtype())
    axis = draw.maybe(draw.axis(x.ndim))
    length = x.size if axis is None else x.shape[axis]
    condition = draw.tensor((draw.choice([length, draw.integer(0, length)]),), bool)
    return draw.node(x, condition, axis=axis, slack=0)


@generates("NonZero")
def non_zero(draw):
    return draw.node(draw.tensor(draw.shape(1), draw.dtype(), scale=1))


@generates("OneHot")
def one_hot(draw):
    indices = draw.tensor(draw.shape(0, 3), draw.dtype(), special=False)
    indices = indices if draw.version >= 11 else abs(indices)
    depth = np.full(draw.choice([(), (1,)]), draw.integer(1, 5), draw.dtype(1))
    values, axis = draw.tensor((2,), draw.dtype(2)), draw.maybe(draw.axis(indices.ndim + 1))
    case = draw.node(indices, depth, values, axis=axis, slack=0)
    return case.distrust(REFERENCE, "does not cast indices to int64", when=is_float(indices.dtype))
