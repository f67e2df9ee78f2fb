"""Where Resize reads its input."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.shapes import InvalidOperand


class ResizedAxis(NamedTuple):
    """How one axis changes. `scale` is exact if it comes from sizes, else a float32."""

    old: int
    new: int
    scale: Fraction | float
    # The region of interest, which only tf_crop_and_resize heeds.
    start: float = 0.0
    end: float = 1.0

    @staticmethod
    def check_modes(transform: str, rounding: str) -> None:
        """Check a coordinate_transformation_mode and a nearest_mode."""
        for mode, known in ((transform, _TRANSFORMS), (rounding, _ROUNDINGS)):
            if mode not in known:
                raise InvalidOperand(f"the mode {mode!r} is unknown; use {', '.join(known)}")

    def positions(self, transform: str) -> Array:
        """Where each new pixel lies in the input, by this coordinate_transformation_mode."""
        return _TRANSFORMS[transform](np.arange(self.new, dtype=np.float64), self)

    def nearest(self, transform: str, rounding: str) -> Array:
        """The input pixel that each new one copies, by this nearest_mode."""
        return _ROUNDINGS[rounding](self.positions(transform)).clip(0, self.old - 1).astype(np.intp)

    @property
    def width(self) -> float:
        """The new size before it is rounded."""
        return float(self.old * self.scale)

    def unscaled(self, x: Array) -> Array:
        """`x / scale`. Whole and half results must be exact, as they decide the nearest pixel."""
        if isinstance(self.scale, Fraction):
            return x * self.scale.denominator / self.scale.numerator
        exact = x / self.scale
        rounded = exact.astype(np.float32)
        return np.where(rounded % 0.5 == 0, rounded, exact)


def _half_pixel(x: Array, axis: ResizedAxis) -> Array:
    return axis.unscaled(x + 0.5) - 0.5


def _crop(x: Array, axis: ResizedAxis) -> Array:
    last = axis.old - 1
    if axis.new == 1:
        return x + (axis.start + axis.end) / 2 * last
    return axis.start * last + x * (axis.end - axis.start) * last / (axis.new - 1)


# From a pixel of the result to its position in the input.
_TRANSFORMS: Mapping[str, Callable[[Array, ResizedAxis], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, a: _half_pixel(x, a) + a.old / 2 * (1 - a.new / a.width),
    "pytorch_half_pixel": lambda x, a: _half_pixel(x, a) if a.new > 1 else x,
    "align_corners": lambda x, a: x * (a.old - 1) / (a.new - 1) if a.new > 1 else x,
    "asymmetric": lambda x, a: a.unscaled(x),
    "tf_half_pixel_for_nn": lambda x, a: a.unscaled(x + 0.5),
    "tf_crop_and_resize": _crop,
}
_ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def linear_filter(distance: Array) -> Array:
    return (1 - abs(distance)).clip(0, None)


def cubic_filter(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel."""
    d = abs(distance).clip(0, 2)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return near * (d <= 1) + far * (d > 1)
