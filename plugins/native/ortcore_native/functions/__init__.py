"""Elementary functions of float32 and float64 values, within 4 ulp over their whole range.

They use IEEE operations alone, and no lane's result depends on its neighbours, so they give the
same bits at any vector width. Without FMA the bound holds too, but the last bits may differ.
"""

from ortcore_native.functions.error_function import erf
from ortcore_native.functions.exponentials import exp, exp_of_nonpositive, expm1, sigmoid
from ortcore_native.functions.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from ortcore_native.functions.inverse_trigonometric import acos, asin, atan
from ortcore_native.functions.logarithms import log, log1p
from ortcore_native.functions.powers import power
from ortcore_native.functions.remainders import fmod
from ortcore_native.functions.trigonometric import cos, sin, tan

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp",
    "exp_of_nonpositive", "expm1", "fmod", "log", "log1p", "power", "sigmoid", "sin", "sinh", "tan",
    "tanh",
]  # fmt: skip
