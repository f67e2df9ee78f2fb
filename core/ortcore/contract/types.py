"""Types as ONNX spells them, such as "seq(tensor(float))", and the NumPy types that hold them."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# A tensor (a NumPy array on the host, the device's own array type elsewhere), a sequence (list),
# a map (dict) or an absent optional (None). Strings are object arrays of str.
Value: TypeAlias = Any

# ONNX's element types in the order of their numbers, from 1. NumPy's name follows where it differs.
_ELEMENTS = """
    float=float32 uint8 int8 uint16 int16 int32 int64 string=object bool float16 double=float64
    uint32 uint64 complex64 complex128 bfloat16 float8e4m3fn=float8_e4m3fn
    float8e4m3fnuz=float8_e4m3fnuz float8e5m2=float8_e5m2 float8e5m2fnuz=float8_e5m2fnuz uint4 int4
    float4e2m1=float4_e2m1fn float8e8m0=float8_e8m0fnu uint2 int2 float6e2m3=float6_e2m3fn
    float6e3m2=float6_e3m2fn
"""
_NUMPY_NAMES = {entry.split("=")[0]: entry.split("=")[-1] for entry in _ELEMENTS.split()}
_ONNX_NAMES = {numpy: onnx for onnx, numpy in _NUMPY_NAMES.items()}
ELEMENT_NUMBERS = {name: number for number, name in enumerate(_NUMPY_NAMES, 1)}


def split_type(name: str) -> tuple[str, str]:
    """The outer kind and its argument: "seq" and "tensor(float)"."""
    outer, _, inner = name.removesuffix(")").partition("(")
    return outer, inner


@functools.cache
def dtype_of(name: str) -> np.dtype[Any] | None:
    """The NumPy type for a tensor's type; None for any other."""
    outer, element = split_type(name)
    if outer != "tensor":
        return None
    element = _NUMPY_NAMES.get(element, element)
    if element in np.sctypeDict:
        return np.dtype(element)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, element))


@functools.cache
def element_name(dtype: np.dtype[Any]) -> str:
    """ONNX's name for a NumPy type, or NumPy's own for one that ONNX lacks."""
    return _ONNX_NAMES.get(str(dtype), str(dtype))
