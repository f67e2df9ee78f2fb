import itertools

import numpy as np
import pytest

from ortcore.plugin import (
    Unsupported,
    axis_slices,
    broadcasts_to,
    checked_axes,
    checked_axis,
    pad_widths,
    reduced_axes,
)


def test_axes_count_from_the_front():
    assert [checked_axis(axis, 3) for axis in range(-3, 3)] == [0, 1, 2, 0, 1, 2]
    assert (checked_axes([-1, 0], 3), checked_axes(None, 2)) == ((2, 0), (0, 1))


def test_a_reduction_without_axes_folds_all_or_none():
    assert (reduced_axes([], 2, 0), reduced_axes([], 2, 1)) == ((0, 1), ())
    assert reduced_axes([-1, 2, 0], 3, 0) == (0, 2)


def test_slices_clamp_as_the_standard_says():
    bounds = [*range(-7, 8), -(2**63), 2**63 - 1]
    for size, start, end, step in itertools.product([1, 5], bounds, bounds, [-3, -1, 1, 2]):
        first, last = (bound + size * (bound < 0) for bound in (start, end))
        top = size if step > 0 else size - 1
        first, last = min(max(first, 0), top), min(max(last, 0 if step > 0 else -1), top)
        ((axis, part),) = axis_slices((9, size), [start], [end], [-1], [step]).items()
        assert (axis, range(size)[part]) == (1, range(first, last, step))
    assert axis_slices((4, 4, 4), [1, 0], [3, 2]) == {0: slice(1, 3, 1), 1: slice(0, 2, 1)}


def test_pads_list_all_beginnings_and_then_all_ends():
    assert pad_widths([1, 2, 3, -4], None, 2) == [(1, 3), (2, -4)]
    assert pad_widths([1, 2, 3, 4], [-1, 0], 3) == [(2, 4), (0, 0), (1, 3)]


def test_broadcasting_agrees_with_numpy():
    shapes = [shape for rank in range(3) for shape in itertools.product(range(3), repeat=rank)]
    for shape, target in itertools.product(shapes, shapes):
        if broadcasts_to(shape, target):
            assert np.broadcast_shapes(shape, target) == target
        else:
            with pytest.raises(ValueError, match=r"broadcast|dimensions|scalar"):
                np.broadcast_to(np.empty(shape), target)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (checked_axis, (2, 2), "out of range"),
        (checked_axis, (-1, 0), "out of range"),
        (checked_axes, ([1, -1], 2), "twice"),
        (reduced_axes, ([-3], 2, 0), "out of range"),
        (axis_slices, ((4,), [0], [1, 2]), "same length"),
        (axis_slices, ((4,), [0], [1], [0], [0]), "step"),
        (pad_widths, ([1, 2, 3], None, 2), "3 values for 2 axes"),
    ],
)
def test_bad_operands_fail_a_kernel_and_refuse_a_translation(function, arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        function(*arguments)
    assert isinstance(caught.value, Unsupported)
