"""Linear quantization of elements, and the range that dynamic quantization takes its scale from."""

import numpy as np

from ortcore_native.language import (
    F32,
    I32,
    I64,
    U8,
    Builder,
    DType,
    Pointer,
    Value,
    maximum,
    minimum,
    rounded_to,
    where,
)
from ortcore_native.language.bytes import packed_codes, table_reader


class _Codes(Value):
    """Codes with the floats that they come from, so that the same kernel need not widen them."""

    __slots__ = ("origin", "shifted")

    def __init__(self, codes: Value, shifted: Value, origin: Value) -> None:
        """The codes are `shifted` less `origin`, exactly."""
        super().__init__(codes.code, codes.dtype, codes.lanes, codes.name)
        self.shifted, self.origin = shifted, origin


def saturated(x: Value, zero_point: Value) -> Value:
    """`x`, rounded and moved by the zero point. NaN becomes the lowest code."""
    zero, limits = zero_point.to(x.dtype), np.iinfo(zero_point.dtype)
    clipped = minimum(maximum(x, float(limits.min) - zero), float(limits.max) - zero)
    # Floats this large are whole, so the sum is rounded, and its low bits are the integer.
    whole, bits = (1.5 * 2**23, I32) if x.dtype == F32 else (1.5 * 2**52, I64)
    shifted = clipped + whole
    if x.dtype == F32 and zero_point.dtype.itemsize == 1 and x.code.target.has("sse2"):
        codes = packed_codes(x, zero_point)
    else:
        codes = shifted.bits_as(bits).to(zero_point.dtype) + zero_point
    return _Codes(codes, shifted, whole - zero) if x.dtype == F32 else codes


def quantized(x: Value, scale: Value, zero_point: Value, *, precision: DType) -> Value:
    """The quotient is rounded to `precision`. The codes have the zero point's type."""
    wide = precision if precision.itemsize == 8 else F32
    dividend, divisor = (rounded_to(value.to(wide), precision) for value in (x, scale))
    return saturated(rounded_to(dividend / divisor, precision), zero_point)


def dequantized(x: Value, scale: Value, zero_point: Value) -> Value:
    if isinstance(x, _Codes):
        return (x.shifted - (x.origin + zero_point.to(F32))) * scale
    return (x.to(F32) - zero_point.to(F32)) * scale


def look_up(k: Builder, x: Pointer, table: Pointer, y: Pointer, count: Value, piece: Value) -> None:
    """All three are uint8. A task is `piece` elements."""
    read, lanes = table_reader(k, table), k.target.vector_bytes
    first, last = (minimum(task * piece, count) for task in k.task_range)
    whole = last - (last - first) % lanes
    for at in k.range(first, whole, lanes):
        (y + at).store(read((x + at).load(lanes)))
    for at in k.range(whole, last):
        y[at] = table[x[at]]


def ranges(k: Builder, x: Pointer, count: Value, piece: Value, extremes: Pointer) -> None:
    """The least and the greatest of zero and each `piece` of elements. NaN is passed over."""
    lanes = 4 * k.target.lanes
    for task in k.tasks():
        low, high = (k.variable(k.constant(0, F32, lanes)) for _ in range(2))
        for span in k.spans(minimum(count - task * piece, piece), lanes):
            found = (x + task * piece)[span]
            low.value, high.value = minimum(found, low.value), maximum(found, high.value)
        extremes[2 * task] = low.value.reduce(minimum)
        extremes[2 * task + 1] = high.value.reduce(maximum)


def parameters(
    k: Builder, extremes: Pointer, pieces: Value, scale: Pointer, zero_point: Pointer
) -> None:
    """Those that map the range of all pieces to uint8."""
    low, high = (k.variable(k.constant(0, F32)) for _ in range(2))
    for piece in k.range(pieces):
        low.value = minimum(extremes[2 * piece], low.value)
        high.value = maximum(extremes[2 * piece + 1], high.value)
    scale[0], zero_point[0] = range_parameters(low.value, high.value)


def range_parameters(low: Value, high: Value) -> tuple[Value, Value]:
    """The scale and the zero point that map a range around zero to uint8."""
    step = where(high == low, 1.0, (high - low) / 255.0)
    return step, quantized(-low, step, Value.constant(low.code, 0, U8), precision=F32)
