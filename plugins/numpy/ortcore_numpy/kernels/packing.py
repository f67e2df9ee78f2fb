"""Small codes packed into words, and weights in GGUF's block formats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ortcore.plugin import Array, check_choice, checked_axis
from ortcore_numpy.arrays import scalar
from ortcore_numpy.gguf import FORMATS
from ortcore_numpy.kernels.casts import element_type
from ortcore_numpy.table import register


class _Grouping(NamedTuple):
    """`size` codes are the digits of one number in base `radix`, which takes `width` bits."""

    radix: int
    size: int
    width: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.radix**self.size).newbyteorder("<")

    @property
    def place_values(self) -> Array:
        return np.array([self.radix**place for place in range(self.size)], self.dtype)


def _grouping(bits: int | None, radix: int | None, size: int | None) -> _Grouping:
    if bits is not None and radix is None and size is None:
        check_choice("bits", bits, *range(1, 9))
        return _Grouping(2**bits, 1, bits)
    if bits is not None or radix is None or size is None:
        raise ValueError("give either bits, or radix and group_size")
    if not (2 <= radix <= 256 and 1 <= size < 63 and radix**size < 2**63):
        raise ValueError(f"groups of {size} codes in radix {radix} are not allowed")
    return _Grouping(radix, size, (radix**size - 1).bit_length())


def _in_rows(x: Array, width: int) -> Array:
    """The last axis as rows of `width`, the last row completed with zeros."""
    count = -(-x.shape[-1] // width)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, count * width - x.shape[-1])]
    return np.pad(x, padding).reshape(*x.shape[:-1], count, width)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _to_bits(numbers: Array, width: int) -> Array:
    """The low `width` bits of each number in turn, least significant first."""
    octets = np.ascontiguousarray(numbers[..., None], numbers.dtype.newbyteorder("<"))
    return _joined(np.unpackbits(octets.view(np.uint8), -1, count=width, bitorder="little"))


def _from_bits(bits: Array, width: int, dtype: np.dtype[Any]) -> Array:
    octets = np.packbits(_in_rows(bits, width), -1, bitorder="little")
    whole = np.ascontiguousarray(_joined(_in_rows(octets, dtype.itemsize)))
    return whole.view(dtype.newbyteorder("<"))[..., 0].astype(dtype, copy=False)


@register("Pack")
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = TensorProto.UINT8,
) -> Array:
    check_choice("output_type", output_type, TensorProto.UINT8, TensorProto.UINT32)
    group, word = _grouping(bits, radix, group_size), element_type(output_type)
    axis = checked_axis(axis, x.ndim)
    if x.size and int(x.max()) >= group.radix:
        raise ValueError(f"code {x.max()} is not below {group.radix}")
    numbers = _in_rows(x.swapaxes(axis, -1), group.size) @ group.place_values
    return _from_bits(_to_bits(numbers, group.width), 8 * word.itemsize, word).swapaxes(axis, -1)


@register("Unpack")
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Array:
    group, word_bits = _grouping(bits, radix, group_size), 8 * x.itemsize
    axis, length = checked_axis(axis, x.ndim), scalar(count, "count")
    used_bits = -(-length // group.size) * group.width
    if length < 0 or x.shape[axis] != -(-used_bits // word_bits):
        raise ValueError(f"{x.shape[axis]} words do not hold exactly {length} codes")
    stream = _to_bits(x.swapaxes(axis, -1), word_bits)[..., :used_bits]
    numbers = _from_bits(stream, group.width, group.dtype)
    if numbers.size and int(numbers.max()) >= group.radix**group.size:
        raise ValueError(f"{numbers.max()} is no group of {group.size} codes below {group.radix}")
    codes = (numbers[..., None] // group.place_values % group.radix).astype(np.uint8)
    return _joined(codes)[..., :length].swapaxes(axis, -1)


@register("DequantizePacked")
def dequantize_packed(
    x: Array, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT
) -> Array:
    check_choice("format", format, *FORMATS)
    elements, layout, decode = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ValueError(f"shape {list(shape)} does not end in whole blocks of {elements}")
    size = math.prod(shape) // elements * layout.itemsize
    if x.shape != (size,):
        raise ValueError(f"shape {list(shape)} takes {size} bytes, but the input is {x.shape}")
    y = decode(np.ascontiguousarray(x).view(layout)) if size else np.empty(0)
    return y.reshape(shape).astype(element_type(output_dtype), copy=False)
