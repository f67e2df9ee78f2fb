"""Operations that make, move or select elements."""

import math

import numpy as np

from tests.plugins.coreml.evaluator.rules import B, F, I, axis_of, need, operation

ANY = F + I + B


@operation(x=ANY)
def identity(x):
    return x


@operation(x=ANY)
def shape(x):
    return np.array(x.shape, np.int32)


@operation(shape=I, value=ANY)
def fill(shape, *, value):
    need(shape.ndim == 1 and (shape > 0).all() and not value.ndim, "sizes must be positive")
    return np.full(shape, value)


@operation(ref_tensor=ANY, value=ANY)
def fill_like(ref_tensor, *, value):
    need(not value.ndim, "the value must be a scalar")
    return np.full(ref_tensor.shape, value)


@operation(start=F + I, end=F + I, step=F + I, same="start end step")
def range_1d(start, end, step):
    need(not (start.ndim or end.ndim or step.ndim), "its operands must be scalars")
    return np.arange(start.item(), end.item(), step.item()).astype(start.dtype)


@operation(x=ANY, shape=I)
def reshape(x, shape):
    need(shape.ndim == 1 and shape.min() >= -1 and (shape == -1).sum() <= 1, "a bad target")
    aligned = ([1] * shape.size + list(x.shape))[-shape.size :]
    sizes = [size or old for size, old in zip(shape.tolist(), aligned)]
    volume = abs(math.prod(sizes))
    need(x.size % volume == 0 if -1 in sizes else x.size == volume, "the volume changes")
    return x.reshape(sizes)


@operation(x=ANY)
def expand_dims(x, *, axes):
    return np.expand_dims(x, [axis_of(axis, x.ndim + len(axes)) for axis in axes])


@operation(x=ANY)
def squeeze(x, *, axes):
    need(all(x.shape[axis_of(axis, x.ndim)] == 1 for axis in axes), "an axis is longer than 1")
    return x.squeeze(tuple(axes))


@operation(x=ANY)
def transpose(x, *, perm):
    need(sorted(axis_of(axis, x.ndim) for axis in perm) == list(range(x.ndim)), "a bad perm")
    return x.transpose(perm)


@operation(x=ANY, reps=I)
def tile(x, reps):
    need(reps.shape == (x.ndim,) and (reps > 0).all(), "each axis needs a positive count")
    return np.tile(x, reps)


@operation(values=ANY)
def concat(values, *, axis, interleave=False):
    axis = axis_of(axis, values[0].ndim)
    kinds = {(x.dtype, x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in values}
    need(len(kinds) == 1 and not interleave, "the parts must agree on all other axes")
    return np.concatenate(values, axis)


@operation(x=ANY)
def split(x, *, split_sizes, axis):
    need(sum(split_sizes) == x.shape[axis_of(axis, x.ndim)], "the sizes must add up")
    return np.split(x, np.cumsum(split_sizes)[:-1], axis)


@operation(x=ANY, begin=I, end=I)
def slice_by_index(x, begin, end, *, stride, begin_mask, end_mask, squeeze_mask=()):
    lengths = {len(operand) for operand in (begin, end, stride, begin_mask, end_mask)}
    need(lengths == {x.ndim} and not any(squeeze_mask), "each operand needs an entry for each axis")
    cuts = []
    for size, a, b, step, no_a, no_b in zip(x.shape, begin, end, stride, begin_mask, end_mask):
        need(step and (no_a or -size <= a < size) and (no_b or abs(b) <= size), "out of bounds")
        cuts.append(slice(None if no_a else a, None if no_b else b, step))
    return x[tuple(cuts)]


@operation(x=F, pad=I, constant_val=F, same="x constant_val")
def pad(x, pad, *, mode="constant", constant_val=0):
    pairs = pad.reshape(-1, 2).tolist()
    need(len(pairs) <= x.ndim and pad.min() >= 0, "pads must fit the rank, and not be negative")
    pairs = [[0, 0]] * (x.ndim - len(pairs)) + pairs
    if mode == "constant":
        return np.pad(x, pairs, constant_values=constant_val)
    need(not np.any(pairs[:-2]), "only the last two axes are padded from within")
    room = np.array(x.shape) - (mode == "reflect")
    need((np.max(pairs, 1) <= room).all(), "a pad is wider than its axis")
    return np.pad(x, pairs, {"reflect": "reflect", "replicate": "edge"}[mode])


def _check_indices(indices, sizes):
    need(((indices >= 0) & (indices < sizes)).all(), "an index is negative or out of bounds")


@operation(x=F + I, indices=I)
def gather(x, indices, *, axis=0, batch_dims=0, validate_indices=False):
    need(not batch_dims, "batch_dims is not known here")
    _check_indices(indices, x.shape[axis_of(axis, x.ndim)])
    return np.take(x, indices, axis)


@operation(x=F + I, indices=I)
def gather_along_axis(x, indices, *, axis=0, validate_indices=False):
    axis = axis_of(axis, x.ndim)
    need(np.array_equal(np.delete(x.shape, axis), np.delete(indices.shape, axis)), "shapes differ")
    _check_indices(indices, x.shape[axis])
    return np.take_along_axis(x, indices, axis)


@operation(x=F + I, indices=I)
def gather_nd(x, indices, *, batch_dims=0, validate_indices=False):
    if batch_dims:
        need(len(x) == len(indices), "the batches differ")
        return np.stack([gather_nd(*pair, batch_dims=batch_dims - 1) for pair in zip(x, indices)])
    _check_indices(indices, x.shape[: indices.shape[-1]])
    return x[tuple(np.moveaxis(indices, -1, 0))]


@operation(data=F + I, indices=I, updates=F + I, same="data updates")
def scatter_nd(data, indices, updates, *, mode="add", validate_indices=False):
    depth = indices.shape[-1]
    need(updates.shape == indices.shape[:-1] + data.shape[depth:], "the updates do not fit")
    _check_indices(indices, data.shape[:depth])
    combine = {"add": np.add, "mul": np.multiply, "max": np.fmax, "min": np.fmin}
    result = data.copy()
    for at in np.ndindex(indices.shape[:-1]):
        place, new = tuple(indices[at]), updates[at]
        result[place] = new if mode == "update" else combine[mode](result[place], new)
    return result


def _to_space(x, size, channels_first):
    need(x.ndim == 4 and size > 1 and x.shape[1] % size**2 == 0, "the blocks must fit an image")
    n, c, h, w = x.shape
    result = np.empty((n, c // size**2, h * size, w * size), x.dtype)
    for block, (i, j) in enumerate(np.ndindex(size, size)):
        planes = x[:, block :: size**2] if channels_first else np.split(x, size**2, 1)[block]
        result[:, :, i::size, j::size] = planes
    return result


def _to_depth(x, size, channels_first):
    need(x.ndim == 4 and not x.shape[2] % size and not x.shape[3] % size, "the blocks must fit")
    planes = [x[:, :, i::size, j::size] for i, j in np.ndindex(size, size)]
    return np.stack(planes, 2 if channels_first else 1).reshape(len(x), -1, *planes[0].shape[2:])


operation("depth_to_space", x=F)(lambda x, *, block_size: _to_space(x, block_size, False))
operation("pixel_shuffle", x=F)(lambda x, *, upscale_factor: _to_space(x, upscale_factor, True))
operation("space_to_depth", x=F)(lambda x, *, block_size: _to_depth(x, block_size, False))
operation("pixel_unshuffle", x=F)(
    lambda x, *, downscale_factor: _to_depth(x, downscale_factor, True)
)
