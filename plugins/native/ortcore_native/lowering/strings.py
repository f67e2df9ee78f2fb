"""Strings, which a program holds as int64 codes, and dicts. See `runtime/conversions.py`."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, attributes, element_type, only_reader
from ortcore_native.language import I64, U8, DType
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ML
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.runtime import memory
from ortcore_native.runtime.conversions import Keys, encoded


@dataclass(eq=False)
class Maps(Tensor):
    """A list of dicts, one for each row. It can only be an output."""

    rows: Tensor
    keys: Keys


def vectorizer_of(value: ir.Value) -> ir.Node | None:
    """The DictVectorizer that alone reads a map. Python computes it before the program starts."""
    node = only_reader(value)
    is_it = node is not None and (node.domain, node.op_type) == (ML, "DictVectorizer")
    return node if is_it and node and node.graph is value.graph else None


def vocabulary(node: ir.Node) -> Keys:
    given = attributes(node)
    words, numbers = given.get("string_vocabulary"), given.get("int64_vocabulary")
    if bool(words) == bool(numbers):
        raise Unsupported("its vocabulary must be given either as strings or as integers")
    return tuple(checked_strings(words)) if words else tuple(numbers or ())


def vectorized_input(p: Program, node: ir.Node) -> View:
    keys, dtype = vocabulary(node), element_type(node.outputs[0])
    p.conversions.map_inputs[len(p.inputs)] = keys, dtype
    return p.input(dtype, (1, len(keys)))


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
