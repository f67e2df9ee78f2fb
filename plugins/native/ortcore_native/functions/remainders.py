"""fmod, by binary long division. Every step is exact, so the result is too."""

import math

from ortcore_native.language import Builder, Value, copysign, where


def fmod(x: Value, y: Value) -> Value:
    """What is left of `x` after whole multiples of `y`, with the sign of `x`."""
    k = Builder.of(x)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    dividend, divisor = where(is_defined, abs(x), 0), where(is_defined, abs(y), 1)
    rest, multiple = k.variable(dividend), k.variable(divisor)
    with k.loop() as doubling:
        doubled = multiple.value * 2
        fits = doubled <= dividend
        doubling.end_if(~fits.any())
        multiple.value = where(fits, doubled, multiple.value)
    with k.loop() as halving:
        left, step = rest.value, multiple.value
        halving.end_if(~(left >= divisor).any())
        rest.value = where(left >= step, left - step, left)
        multiple.value = where(step > divisor, step * 0.5, step)
    return where(is_defined, copysign(rest.value, x), math.nan)
