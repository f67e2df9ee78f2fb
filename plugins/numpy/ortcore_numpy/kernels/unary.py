"""Mathematical functions of one tensor, element by element."""

from collections.abc import Callable

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy import special
from ortcore_numpy.arrays import namespace, real_valued, widened
from ortcore_numpy.table import register

_REAL_FUNCTIONS = {
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Log": "log",
    "Log1p": "log1p",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_EXACT_FUNCTIONS = {
    "Abs": "absolute",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Floor": "floor",
    "Neg": "negative",
    "Not": "logical_not",
    "Sign": "sign",
}


def _ufunc(name: str) -> Callable[[Array], Array]:
    def kernel(x: Array) -> Array:
        return getattr(namespace(x), name)(x)

    return kernel


for _op_type, _name in _REAL_FUNCTIONS.items():
    register(_op_type)(real_valued(_ufunc(_name)))
for _op_type, _name in _EXACT_FUNCTIONS.items():
    register(_op_type)(_ufunc(_name))
register("Erf")(real_valued(special.erf))


@register("IsNaN")
def is_nan(x: Array) -> Array:
    return namespace(x).isnan(widened(x))


@register("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widened(x)
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))
