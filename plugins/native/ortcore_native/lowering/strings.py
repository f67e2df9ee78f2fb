"""Strings, which a program holds as int64 codes. See `runtime/conversions.py`."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, element_type
from ortcore_native.language import I64, U8, DType
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.runtime import memory
from ortcore_native.runtime.conversions import Keys, encoded


@dataclass(eq=False)
class Maps(Tensor):
    """A list of dicts, one for each row. It can only be an output."""

    rows: Tensor
    keys: Keys


def held_type(value: ir.Value) -> DType:
    dtype = element_type(value)
    return I64 if dtype.hasobject else dtype


def checked_strings(items: Iterable[Any]) -> list[str]:
    strings = list(items)
    if not {str}.issuperset(map(type, strings)):
        raise Unsupported("one of its strings is not UTF-8", "type")
    return strings


def held_constant(p: Program, array: Array) -> Constant:
    if not array.dtype.hasobject:
        return Constant.of(array)
    table = p.conversions.constant_strings
    codes = -1 - len(table) - np.arange(array.size, dtype=I64)
    table += checked_strings(array.flat)
    return Constant.of(codes.reshape(array.shape))


def string_bytes(p: Program) -> list[View]:
    """The bytes and bounds of the call's strings, then those of the constant ones."""
    if not p.conversions.reads_bytes:
        p.conversions.reads_bytes = True
        p.encoded_strings = [p.input(U8, [None]), p.input(I64, [None])]

    def part(index: int) -> Array:
        return memory.contiguous(encoded(p.conversions.constant_strings)[index])

    constants = [
        p.weights([], ("strings", index), dtype, functools.partial(part, index))
        for index, dtype in enumerate((U8, I64))
    ]
    return [*p.encoded_strings, *constants]


def output(p: Program, position: int, value: ir.Value, x: Tensor) -> None:
    """Make `x` an output, and note what Python must do to finish it."""
    if isinstance(x, Maps):
        p.conversions.map_outputs[position] = x.keys
        x = x.rows
    elif value.dtype == ir.DataType.STRING:
        p.conversions.string_outputs.append(position)
    p.output(position, x)
