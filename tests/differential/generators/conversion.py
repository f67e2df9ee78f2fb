"""Casts, quantization and packing."""

import re

import ml_dtypes
import numpy as np
import onnx

from tests.differential.case import REFERENCE
from tests.differential.draw import is_float, is_integer
from tests.differential.registry import generates

_NUMERALS = ["0", "7", "-3", "100", "12"]
_REALS = ["3.14", "1e-5", "1E2", "-0.5", "NaN", "INF", "+inf", "-INF"]


def _bits(dtype):
    if dtype.kind in "bO":
        return 8 * (dtype.kind == "b")
    return (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits


def _castable(draw, source, target):
    """Values whose conversion the specification defines."""
    shape = draw.shape()
    if source.kind == "O":
        texts = _NUMERALS + _REALS * (is_float(target) and _bits(target) >= 16)
        return np.asarray(draw.random.choice(np.array(texts, object), shape), object)
    if "e8m0" in target.name:
        return np.asarray(1 + abs(draw.tensor(shape, float, special=False)) % 1).astype(source)
    if is_float(source) and is_integer(target):
        info = ml_dtypes.iinfo(target)
        values = draw.tensor(shape, float, special=False).clip(info.min, info.max)
        if _bits(target) < 8:  # The oracles differ on how fractions round.
            values = values.round().clip(info.min, min(info.max, 2))
        return np.asarray(values.clip(0.5) if "e8m0" in source.name else values).astype(source)
    has_nan = not is_float(target) or _bits(target) >= 8
    return draw.tensor(shape, source, special=has_nan, scale=draw.choice([0.01, 3.0, 3.0, 400.0]))


@generates("Cast", "CastLike")
def cast(draw):
    source = draw.dtype()
    # Text is read as a number, and no oracle writes the narrowest types as numerals.
    target = draw.dtype(
        output=True,
        where=lambda t: (
            "O" not in (t.kind, source.kind) or min(_bits(t) or 99, _bits(source) or 99) > 8
        ),
    )
    x = _castable(draw, source, target)
    rounding = draw.choice([None, "up", "down", "nearest"])
    like = [draw.tensor(draw.shape(), target)] if draw.op_type == "CastLike" else []
    to = {} if like else {"to": target}
    case = draw.node(x, *like, **to, saturate=draw.flag(), round_mode=rounding, slack=0)
    case.distrust(REFERENCE, "writes numbers as Python does", when=target.kind == "O")
    return case.distrust(
        REFERENCE,
        "applies version 24's rule for infinities to every version",
        when=draw.version < 24 and "fnuz" in target.name and np.isinf(x.astype(float)).any(),
    )


@generates("BitCast")
def bit_cast(draw):
    source = draw.dtype()
    target = draw.dtype(output=True, where=lambda t: _bits(t) == _bits(source) and t.kind != "b")
    return draw.node(draw.tensor(draw.shape(), source), to=target, slack=0)


def _granularity(draw, shape):
    """The shape of the scale, and the attributes that go with it."""
    if not shape or draw.version < 13 or draw.chance(0.3):
        return (), {}
    axis = draw.axis(len(shape))
    if draw.version < 21 or draw.chance():
        return (shape[axis],), {"axis": axis}
    block, blocks = draw.integer(2, 3), list(shape)
    blocks[axis] = -(-shape[axis] // block)
    return tuple(blocks), {"axis": axis, "block_size": block}


def _scales(draw, shape, dtype):
    """Powers of two divide exactly, so ties stay ties in any precision."""
    exact = dtype != np.float32 or draw.chance()
    exponents = draw.random.integers(-3, 2, shape) if exact else draw.random.uniform(-5, 1, shape)
    return np.asarray(2.0**exponents).astype(dtype)


def _zero_points(draw, shape, dtype):
    if is_float(dtype) or dtype == np.int32:
        return np.zeros(shape, dtype)
    return draw.tensor(shape, dtype)


@generates("QuantizeLinear")
def quantize(draw):
    shape, dtype, target = draw.shape(), draw.dtype(where=is_float), draw.dtype(2)
    scales, layout = _granularity(draw, shape)
    x = draw.tensor(shape, dtype, special=False, scale=draw.choice([3.0, 300.0]))
    zero_point = draw.maybe(_zero_points(draw, scales, target), 0.8)
    return draw.node(
        x,
        _scales(draw, scales, dtype),
        zero_point,
        **layout,
        output_dtype=draw.maybe(target),
        saturate=draw.flag(),
        slack=0,
    )


@generates("DequantizeLinear")
def dequantize(draw):
    shape, dtype = draw.shape(), draw.dtype()
    scales, layout = _granularity(draw, shape)
    scale = _scales(draw, scales, draw.dtype(1, where=lambda t: t.itemsize > 1))
    zero_point = draw.maybe(_zero_points(draw, scales, dtype), 0.8)
    output = draw.maybe(draw.dtype(output=True), 0.2)
    return draw.node(draw.tensor(shape, dtype), scale, zero_point, **layout, output_dtype=output)


@generates("DynamicQuantizeLinear")
def dynamic_quantize(draw):
    x = draw.tensor(draw.shape(empty=False), special=False)
    x = draw.choice([x, x, abs(x), -abs(x), x * 0])
    return draw.node(x, outputs=3)


def _grouping(draw):
    """Attributes for Pack and Unpack, the radix, and the codes in a group."""
    if draw.chance():
        bits = draw.integer(1, 8)
        return {"bits": bits}, 2**bits, 1
    radix, size = draw.choice([(3, 5), (2, 62), (5, 3), (256, 7), (7, 1), (11, 9), (16, 2)])
    return {"radix": radix, "group_size": size}, radix, size


@generates("Pack")
def pack(draw):
    attributes, radix, _ = _grouping(draw)
    codes = draw.random.integers(0, radix, draw.shape(1, 3)).astype(np.uint8)
    word = draw.maybe(draw.dtype(output=True))
    return draw.node(codes, **attributes, axis=draw.maybe(draw.axis(codes.ndim)), output_type=word)


@generates("Unpack")
def unpack(draw):
    attributes, radix, size = _grouping(draw)
    dtype, count, rows = draw.dtype(), draw.integer(0, 20), draw.size()
    width, groups, word = (radix**size - 1).bit_length(), -(-count // size), 8 * dtype.itemsize
    words = np.zeros((rows, -(-groups * width // word)), dtype)
    for row in words:
        stream = sum(draw.integer(0, radix**size - 1) << n * width for n in range(groups))
        row[:] = [(stream >> n * word) % 2**word for n in range(len(row))]
    if draw.chance():
        return draw.node(words.T.copy(), np.int64(count), **attributes, axis=0)
    return draw.node(words, np.int64(count), **attributes)


def packed_formats():
    """Each format's name, elements and bytes, from the table in the operator's documentation."""
    text = onnx.defs.get_schema("DequantizePacked").doc
    rows = re.findall(r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", text)
    return [(name, int(elements), int(size)) for name, elements, size in rows]


@generates("DequantizePacked")
def dequantize_packed(draw):
    name, elements, size = draw.choice(packed_formats())
    rows, blocks = draw.size(most=3), draw.integer(1, 2)
    payload = draw.random.integers(0, 256, rows * blocks * size).astype(np.uint8)
    output = draw.maybe(draw.dtype(output=True))
    shape = [rows, blocks * elements]
    return draw.node(payload, format=name, shape=shape, output_dtype=output, slack=0)
