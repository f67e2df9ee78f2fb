"""16-bit floats, as their bits in uint16, to and from float32. Rounding is to nearest even."""

from ortcore_native.language.operations import where
from ortcore_native.language.types import BF16, F16, F32, U16, U32, DType, spelled
from ortcore_native.language.values import Value

_INFINITY = 0x7F800000


def _converts_halves(value: Value) -> bool:
    # Otherwise LLVM would call helpers that the process may lack.
    return value.code.target.has("f16c") or value.code.target.has("neon")


def widened(bits: Value, dtype: DType) -> Value:
    if dtype == BF16:
        return (bits.to(U32) << 16).bits_as(F32)
    if _converts_halves(bits):
        half = bits.bits_as(F16)
        return half.derived(f"fpext {half} to {spelled(F32, bits.lanes)}", F32)
    wide = bits.to(U32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, wide.like(224 << 23), 112 << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).bits_as(U32)
    return (where(magnitude < 0x400, subnormal, normal) | (wide & 0x8000) << 16).bits_as(F32)


def narrowed(x: Value, dtype: DType) -> Value:
    bits = x.bits_as(U32)
    if dtype == BF16:
        nearest = bits + 0x7FFF + (bits >> 16 & 1)
        return (where(x != x, bits | 0x400000, nearest) >> 16).to(U16)
    if _converts_halves(x):
        return x.derived(f"fptrunc {x} to {spelled(F16, x.lanes)}", F16).bits_as(U16)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Adding a half shifts a subnormal's bits to the bottom, and rounds them.
    subnormal = (abs(x) + 0.5).bits_as(U32) - (126 << 23)
    result = where(abs(x) < 2.0**-14, subnormal, where(abs(x) < 65520.0, normal, 0x7C00))
    return (where(magnitude > _INFINITY, 0x7E00, result) | bits >> 16 & 0x8000).to(U16)
