"""Views beside NumPy's arrays, whose elements here are their own positions in the buffer."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore.plugin import NeedsCopy, View, merged_axes

INT = np.dtype(np.int32)


def positions(shape, strides, offset=0):
    steps = (index * stride for index, stride in zip(np.indices(shape), strides))
    return sum(steps, np.full(shape, offset))


def assert_same(view, array):
    assert (view.shape, view.ndim, view.size) == (array.shape, array.ndim, array.size)
    assert_array_equal(positions(view.shape, view.strides, view.offset), array)


def random_pairs(seed):
    """A view and an array after the same transpose, slices and broadcast."""
    rng = np.random.default_rng(seed)
    for _ in range(300):
        shape = rng.integers(1, 7, rng.integers(1, 5)).tolist()
        view, array = View.packed(shape, INT), np.arange(math.prod(shape), dtype=INT).reshape(shape)
        if rng.random() < 0.5:
            order = rng.permutation(len(shape)).tolist()
            view, array = view.transpose(order), array.transpose(order)
        choices = [slice(None), slice(1, None), slice(None, None, 2), slice(-2, None, -1)]
        index = tuple(choices[rng.integers(4)] for _ in range(rng.integers(len(shape) + 1)))
        view, array = view[*index, ...], array[*index, ...]
        if rng.random() < 0.3:
            larger = (2, *(3 if size == 1 else size for size in view.shape))
            view, array = view.broadcast_to(larger), np.broadcast_to(array, larger)
        yield rng, view, array


def test_views_address_the_elements_that_numpy_does():
    for _, view, array in random_pairs(0):
        assert_same(view, array)
        assert_same(view.T, array.T)
        assert_same(view.squeeze(), array.squeeze())
        assert view.is_packed == array.flags.c_contiguous


def test_a_reshape_needs_a_copy_exactly_where_numpy_makes_one():
    copies = 0
    for rng, view, array in random_pairs(1):
        if not array.size:
            continue
        first = int(rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0]))
        expected = array.reshape(first, 1, -1)
        if np.shares_memory(expected, array):
            assert_same(view.reshape(first, 1, -1), expected)
            continue
        copies += 1
        with pytest.raises(NeedsCopy):
            view.reshape((first, 1, -1))
    assert copies > 20


def test_merged_axes_walk_each_tensor_in_the_same_order():
    for _, view, array in random_pairs(2):
        packed = View.packed(view.shape, INT)
        sizes, (own, other) = merged_axes(view.shape, view.strides, packed.strides)
        assert_array_equal(positions(sizes[::-1], own[::-1], view.offset).ravel(), array.ravel())
        assert_array_equal(positions(sizes[::-1], other[::-1]).ravel(), np.arange(array.size))
    assert merged_axes((2, 1, 3, 4), (12, 7, 4, 1), (0, 0, 0, 0)) == ([24], [[1], [0]])


def test_channels_last():
    view = View.channels_last((2, 3, 4, 5), INT)
    assert_same(view, np.arange(120).reshape(2, 4, 5, 3).transpose(0, 3, 1, 2))
    assert (view.is_channels_last, view.is_packed, view.buffer.size) == (True, False, 480)


@pytest.mark.parametrize(("start", "alignment"), [(0, 256), (1, 4), (6, 8), (128, 256)])
def test_alignment_follows_the_offset(start, alignment):
    assert View.packed((200,), INT)[start:, ...].alignment == alignment


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda view: view.reshape(4, -1), "cannot reshape"),
        (lambda view: view.broadcast_to((2, 4)), "does not broadcast"),
        (lambda view: view.squeeze([0]), "size 1"),
        (lambda view: View.packed((2, -1), INT), "negative"),
    ],
)
def test_shapes_that_do_not_fit_are_errors(change, message):
    with pytest.raises(ValueError, match=message):
        change(View.packed((2, 3), INT))
