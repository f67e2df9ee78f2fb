"""Making bytes from floats and from tables, in x86's own instructions where it has them."""

from collections.abc import Callable

import numpy as np

from ortcore_native.language.builder import Builder
from ortcore_native.language.dot import instruction
from ortcore_native.language.operations import maximum, minimum
from ortcore_native.language.pointers import Pointer
from ortcore_native.language.types import I8, I16, I32, U8, DType, spelled, suffix
from ortcore_native.language.values import Value

_PSHUFB = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def _narrowed(x: Value, dtype: DType) -> Value:
    limits = np.iinfo(dtype)
    return minimum(maximum(x, int(limits.min)), int(limits.max)).to(dtype)


def packed_codes(x: Value, zero_point: Value) -> Value:
    """On x86 alone: float32 rounded, plus an 8-bit zero point, saturated. NaN gives the lowest."""
    # The instruction gives the lowest int32 for NaN and for all that it cannot hold.
    bounded, kind = minimum(1024.0, x), spelled(I32, x.lanes)
    name = f"llvm.lrint.{suffix(I32, x.lanes)}.{suffix(x.dtype, x.lanes)}"
    whole = Value(x.code, I32, x.lanes, x.code.call(name, kind, [(bounded.type, bounded.name)]))
    moved = _narrowed(whole, I16).intrinsic("sadd.sat", zero_point.to(I16).splat(x.lanes))
    return _narrowed(moved, zero_point.dtype)


def table_reader(k: Builder, table: Pointer) -> Callable[[Value], Value]:
    """A function from a vector of uint8 to those entries of a table of 256 uint8."""
    if not k.target.has("ssse3"):
        return table.gather
    # A shuffle reads 16 entries, or gives zero for a negative index. An index steps down by 16
    # until it is negative, and so collects the changes from each part of its half to the next.
    changes = k.array(U8, 256)
    for start in range(0, 256, 16):
        part = (table + start).load(16)
        (changes + start).store(part ^ (table + (start - 16)).load(16) if start % 128 else part)

    def read(indices: Value) -> Value:
        found = indices.like(0)
        for half in (0, 128):
            index = (indices ^ half).bits_as(I8)
            for start in range(half, half + 128, 16):
                part = (changes + start).load(16).shuffle([n % 16 for n in range(index.lanes)])
                found ^= instruction(_PSHUFB, U8, part, index)
                index = index.intrinsic("ssub.sat", index.like(16))
        return found

    return read
