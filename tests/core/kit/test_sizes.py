"""Code that is given a size is right at every length that is still served afterwards."""

import itertools
import math

import numpy as np
import pytest

from ortcore.kit.shapes import broadcast_shape
from ortcore.kit.sizes import Lengths, common_factor, greatest, present, varies
from ortcore.kit.views import View

SPAN = range(40)
# Each with the lengths that it must go on serving when it is traced at 13.
FUNCTIONS = {
    "arithmetic": (lambda n: (3 * n - 1) * n // 7 + abs(5 - n) % 4 - -n, SPAN),
    "a divisor": (lambda n: 100 // n + 100 % n, range(1, 40)),
    "a branch": (lambda n: n + 1 if n > 9 else 0, range(10, 40)),
    "a bound": (lambda n: min(n, 20), range(21)),
    "a remainder": (lambda n: n if n % 4 == 1 else -n, range(1, 40, 4)),
    "a plain part": (lambda n: n + int(n // 8), range(8, 16)),
    "NumPy's scalars": (lambda n: np.int64(2) * n + n, SPAN),
    "a float": (lambda n: math.sqrt(n) + n * 0.5 + n / 2, [13]),
    "a range": (lambda n: len(range(n)), [13]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_holds_at_the_lengths_served(name):
    (function, served), lengths = FUNCTIONS[name], Lengths(SPAN, 13)
    result = function(lengths.length)
    for length in range(-1, 42):
        assert lengths.select(length) == (length in served)
        assert length not in served or present(result) == function(length)


def test_questions_about_all_lengths_rule_none_out():
    lengths = Lengths(SPAN, 13)
    size = 12 * lengths.length
    assert (greatest(size), common_factor(size, 8), varies(size)) == (12 * 39, 4, True)
    assert all(lengths.served) and size - size == 0 and not varies(size % 3)


def test_slices_of_a_view_are_those_of_a_range():
    bounds = [None, -9, -3, -1, 0, 1, 4, 2**63 - 1]
    for start, stop, step in itertools.product(bounds, bounds, [None, 2, -1, -3]):
        lengths, part = Lengths(range(12), 5), slice(start, stop, step)
        view = View.packed((lengths.length,), np.dtype(np.int8))[part, ...]
        for length in filter(lengths.select, range(12)):
            offset, count, stride = map(present, (view.offset, *view.shape, *view.strides))
            assert [offset + at * stride for at in range(count)] == [*range(length)[part]]


def test_shapes_broadcast_as_numpys_do():
    shapes = [(), (0,), (1,), (3,), (2, 1), (2, 3), (1, 0), (-1,)]
    for pair in itertools.product(shapes, repeat=2):
        try:
            expected = np.broadcast_shapes(*pair)
        except ValueError:
            with pytest.raises(ValueError, match="cannot be broadcast"):
                broadcast_shape(*pair)
        else:
            assert broadcast_shape(*pair) == expected
