"""Conversions between element types."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, check_choice, extremes, numpy_dtype
from ortcore_numpy.arrays import NARROW_FLOATS, NARROW_INTEGERS, is_integer, namespace, widened
from ortcore_numpy.table import register

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_NAN = 127, 255
_FNUZ = (np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz))
_FLOAT8 = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2), *_FNUZ)
# Earlier versions turn an infinity into NaN in the FNUZ types, even when saturating.
_FNUZ_INFINITY_SATURATES_SINCE = 24


def convert(
    x: Array, dtype: np.dtype[Any], *, saturate: bool = True, round_mode: str = "up"
) -> Array:
    """`x` as another element type, by the rules of Cast."""
    if x.dtype == dtype and dtype not in _FLOAT8:
        return x
    x = _parsed(x, dtype) if x.dtype == object else _native(x)
    if dtype.kind == "O":
        return _formatted(x)
    if dtype == _E8M0:
        return _power_of_two(x, saturate, round_mode)
    if dtype in NARROW_INTEGERS:
        return _narrow_integers(x, dtype)
    if dtype in NARROW_FLOATS and dtype != np.float16:
        x = _rounded_to_odd(x)
        if saturate and dtype in _FLOAT8:
            x = x.clip(*extremes(dtype))
    return x.astype(dtype, copy=False)


def _native(x: Array) -> Array:
    """The same values in a type that converts to every other."""
    return x.astype(np.int8) if x.dtype in NARROW_INTEGERS else widened(x)


def _narrow_integers(x: Array, dtype: np.dtype[Any]) -> Array:
    """Floats round to nearest, unlike for wider types. Integers keep their low bits."""
    if x.dtype.kind == "f":
        return namespace(x).rint(x).astype(dtype)
    least, most = extremes(dtype)
    return ((x.astype(np.int64) - least) % (most - least + 1) + least).astype(dtype)


def _rounded_to_odd(x: Array) -> Array:
    """As float32, with the last bit set if any was lost, so that rounding again is harmless."""
    near = x.astype(np.float32, copy=False)
    if x.dtype == np.float32 or x.itemsize < 4:
        return near
    exact, xp = x.astype(np.float64), namespace(x)
    is_high, is_low = abs(near) > abs(exact), abs(near) < abs(exact)
    bits = (near.view(np.uint32) - is_high) | (is_high | is_low)
    return xp.asarray(bits).view(np.float32)


def _power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """float8e8m0 is an exponent alone, with no sign, zero or infinity."""
    xp = namespace(x)
    size = abs(x.astype(np.float64))
    least, most = extremes(_E8M0)
    fraction, exponent = xp.frexp(size.clip(least, most))
    goes_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    is_nan = xp.isnan(size) if saturate else ~((size >= least) & (size <= most))
    code = xp.where(is_nan, _E8M0_NAN, exponent - 1 + goes_up + _E8M0_BIAS)
    return code.astype(np.uint8).view(_E8M0)


def _parsed(texts: Array, target: np.dtype[Any]) -> Array:
    """Strings as 64-bit numbers. Integers do not pass through a float, which would round them."""
    if not is_integer(target):
        return np.array([float(text) for text in texts.flat]).reshape(texts.shape)
    wrapped = np.array([_whole_number(text) % 2**64 for text in texts.flat], np.uint64)
    return wrapped.view(np.int64).reshape(texts.shape)


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text!r} has no integer value")
    return int(number)


def _formatted(x: Array) -> Array:
    write = _float_text if x.dtype.kind == "f" else "{:d}".format
    return np.array([write(number) for number in x.ravel().tolist()], object).reshape(x.shape)


def _float_text(number: float) -> str:
    """Eight significant digits, as in the standard's example and in ONNX Runtime."""
    if math.isnan(number):
        return "NaN"
    return f"{number:.8g}" if math.isfinite(number) else str(number).upper()


def _cast(x: Array, dtype: np.dtype[Any], saturate: int, round_mode: str, version: int) -> Array:
    check_choice("round_mode", round_mode, "up", "down", "nearest")
    if version < _FNUZ_INFINITY_SATURATES_SINCE and dtype in _FNUZ and x.dtype != object:
        xp, x = namespace(x), _native(x)
        x = xp.where(xp.isinf(x), np.nan, x)
    return convert(x, dtype, saturate=bool(saturate), round_mode=round_mode)


def element_type(number: int) -> np.dtype[Any]:
    """The type that an attribute names."""
    try:
        return numpy_dtype(number)
    except KeyError:
        raise ValueError(f"{number} is not an element type") from None


@register("Cast", since=6)
def cast(
    x: Array, *, to: int, saturate: int = 1, round_mode: str = "up", version: int = 28
) -> Array:
    return _cast(x, element_type(to), saturate, round_mode, version)


@register("CastLike")
def cast_like(
    x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up", version: int = 28
) -> Array:
    return _cast(x, like.dtype, saturate, round_mode, version)


def _bit_width(dtype: np.dtype[Any]) -> int:
    return ir.DataType.from_numpy(dtype).bitwidth


@register("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = element_type(to)
    if dtype.kind == "O" or _bit_width(dtype) != _bit_width(x.dtype):
        raise ValueError(f"{x.dtype} and {dtype} do not have the same number of bits")
    if _bit_width(dtype) < 8:
        # The unused bits of the byte mean different things to different types.
        x = x.view(np.uint8) & np.uint8(2 ** _bit_width(dtype) - 1)
    return x.view(dtype)
