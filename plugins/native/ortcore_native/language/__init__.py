"""A small typed language for kernels. Running a kernel's Python function writes its LLVM IR.

Arithmetic is IEEE's with no fast-math flags, and integers wrap. docs/native.md is the manual.
"""

from ortcore_native.language.builder import Builder, Routine, Variable
from ortcore_native.language.operations import (
    ceil,
    concatenate,
    copysign,
    floor,
    fma,
    maximum,
    minimum,
    rint,
    sqrt,
    trunc,
    where,
)
from ortcore_native.language.pointers import Pointer, Span, rounded_to
from ortcore_native.language.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    DType,
    computed_in,
)
from ortcore_native.language.values import Operand, Value

__all__ = [
    "BF16", "BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64",
    "Builder", "DType", "Operand", "Pointer", "Routine", "Span", "Value", "Variable", "ceil",
    "computed_in", "concatenate", "copysign", "floor", "fma", "maximum", "minimum", "rint",
    "rounded_to", "sqrt", "trunc", "where",
]  # fmt: skip
