"""Element types, which are NumPy's, and how LLVM spells them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL, F16, F32, F64 = map(np.dtype, ("bool", "float16", "float32", "float64"))
I8, I16, I32, I64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
U8, U16, U32, U64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
BF16: DType = np.dtype(ml_dtypes.bfloat16)


def computed_in(dtype: DType) -> DType:
    """16-bit floats exist only in memory: loading widens them, and storing rounds."""
    return F32 if dtype in (F16, BF16) else dtype


def bits_type(dtype: DType) -> DType:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def spelled(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind in "iu":
        element = f"i{8 * dtype.itemsize}"
    else:
        element = {BOOL: "i1", F16: "half", F32: "float", F64: "double"}[dtype]
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(dtype: DType, lanes: int = 1) -> str:
    """The type as the name of an overloaded intrinsic has it."""
    element = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: Any, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return f"0x{np.float64(dtype.type(number)).view(np.uint64):016X}"
    half = 1 << (8 * dtype.itemsize - 1)
    if number != int(number) or not -half <= int(number) < 2 * half:
        raise TypeError(f"{number} is not a number of type {dtype}")
    return str((int(number) + half) % (2 * half) - half)
