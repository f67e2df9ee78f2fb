import math
from fractions import Fraction

import pytest

from ortcore.plugin import ResizedAxis

HALF = Fraction(1, 2)
# The standard's formulas, in exact arithmetic.
TRANSFORMS = {
    "half_pixel": lambda x, old, new: (x + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda x, old, new: (x + HALF) * old / new - HALF if new > 1 else 0,
    "asymmetric": lambda x, old, new: Fraction(x * old, new),
    "align_corners": lambda x, old, new: Fraction(x * (old - 1), max(new - 1, 1)),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_positions_and_ties_match_exact_arithmetic(transform):
    for old in range(1, 15):
        for new in range(1, 15):
            axis = ResizedAxis(old, new, Fraction(new, old))
            exact = [TRANSFORMS[transform](x, old, new) for x in range(new)]
            assert axis.positions(transform).tolist() == pytest.approx(list(map(float, exact)))
            for name, rounded in ROUNDINGS.items():
                expected = [min(max(rounded(x), 0), old - 1) for x in exact]
                assert axis.nearest(transform, name).tolist() == expected


def test_a_crop_spans_its_region():
    axis = ResizedAxis(9, 3, Fraction(1, 3), start=0.25, end=0.75)
    assert axis.positions("tf_crop_and_resize").tolist() == [2, 4, 6]


@pytest.mark.parametrize("modes", [("corners", "floor"), ("asymmetric", "corners")])
def test_an_unknown_mode_is_named(modes):
    with pytest.raises(ValueError, match="'corners'"):
        ResizedAxis.check_modes(*modes)
