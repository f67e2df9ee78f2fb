"""Mathematical functions of one tensor."""

from ortcore_native import functions
from ortcore_native.language import F64, Value, ceil, floor, rint, sqrt, where
from ortcore_native.lowering.table import FLOATS, INTEGERS, NUMBERS
from ortcore_native.operators.elementwise import lower_as_maps


def _negated(x: Value) -> Value:
    return -x


def _magnitude(x: Value) -> Value:
    return abs(x)


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x)))


def reciprocal(x: Value) -> Value:
    return 1 / x


def _integer_erf(x: Value) -> Value:
    return functions.erf(x.to(F64)).to(x.dtype)


_ELEMENTARY = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf", "Exp", "Expm1"),
    *("Log", "Log1p", "Sigmoid", "Sin", "Sinh", "Tan", "Tanh"),
)

lower_as_maps({name: getattr(functions, name.lower()) for name in _ELEMENTARY}, FLOATS)
lower_as_maps({"Ceil": ceil, "Floor": floor, "Round": rint}, FLOATS)
lower_as_maps({"Reciprocal": reciprocal, "Sqrt": sqrt}, FLOATS)
lower_as_maps({"Abs": _magnitude, "Neg": _negated, "Sign": _sign}, NUMBERS)
lower_as_maps({"Erf": _integer_erf}, INTEGERS)
