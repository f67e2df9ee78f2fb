"""How each element type is computed with, loaded and stored. Tensors have NumPy's bytes."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

# The kind of value that each type is computed as. As in C, small integers become int.
_SCALARS: dict[str, list[Any]] = {
    "bool": [np.bool_],
    "i32": [np.int8, np.int16, np.int32, np.uint8, np.uint16],
    "u32": [np.uint32],
    "i64": [np.int64],
    "u64": [np.uint64],
    "f32": [np.float16, ml_dtypes.bfloat16, np.float32],
}
KINDS = {np.dtype(scalar): kind for kind, scalars in _SCALARS.items() for scalar in scalars}


class Binding(NamedTuple):
    """A kernel's tensor. One that is absent has no `dtype`."""

    name: str
    dtype: DType | None
    is_written: bool
    # The kernel changes its words with atomic functions, and has no `store`.
    is_atomic: bool = False


def wgsl_type(kind: str) -> str:
    return "Long" if kind.endswith("64") else kind


def shares_words(dtype: DType, *, has_float16: bool) -> bool:
    """Whether WGSL has no type of this size, so that storing an element changes part of a word."""
    return dtype.itemsize < 4 and not (has_float16 and dtype == np.float16)


def narrowed(value: str, dtype: DType) -> str:
    """A value of the type's kind, as storing and loading it would leave it."""
    unused = 32 - 8 * dtype.itemsize
    if unused <= 0 or KINDS[dtype] == "bool":
        return value
    if KINDS[dtype] == "f32":
        return f"as_{dtype.name}({value})"
    if dtype.kind == "u":
        return f"({value} & {2 ** (32 - unused) - 1})"
    return f"(({value} << {unused}u) >> {unused}u)"


def accessors(tensor: Binding, slot: int, *, has_float16: bool) -> Iterator[str]:
    """The declarations that library/dispatch.wgsl describes."""
    name, dtype, is_written, is_atomic = tensor
    yield f"const HAS_{name.upper()} = {str(dtype is not None).lower()};"
    if dtype is None:
        yield f"fn load_{name}(at: i32) -> f32 {{ return 0.0; }}"
        yield f"fn index_{name}(at: i32) -> i32 {{ return 0; }}"
        yield f"fn store_{name}(at: i32, value: f32) {{}}"
        return
    kind = wgsl_type(KINDS[dtype])
    if shares_words(dtype, has_float16=has_float16):
        element, (load, store, encoded) = "u32", _part_of_word(name, dtype)
        is_atomic = is_written
        yield f"fn encode_{name}(value: {kind}) -> u32 {{ return {encoded}; }}"
    else:
        element, load, store = _whole_element(f"{name}_data[at]", dtype)
    access = "read_write" if is_written else "read"
    element = "atomic<u32>" if is_atomic else element
    yield f"@group(0) @binding({slot}) var<storage, {access}> {name}_data: array<{element}>;"
    start = f"let at = u32(p.{name}_start + offset);"
    index = "saturated" if kind == "Long" else "i32"
    yield f"fn load_{name}(offset: i32) -> {kind} {{ {start} return {load}; }}"
    yield f"fn index_{name}(offset: i32) -> i32 {{ return {index}(load_{name}(offset)); }}"
    yield f"fn store_{name}(offset: i32, value: {kind}) {{ {start} {store} }}"


def _whole_element(place: str, dtype: DType) -> tuple[str, str, str]:
    """The type in memory, the expression that loads it, and the statement that stores it."""
    if dtype.itemsize == 8:
        words = "vec2(low_word(value), high_word(value))"
        return "vec2<u32>", f"long_of({place}.x, {place}.y)", f"{place} = {words};"
    if dtype.itemsize == 2:
        return "f16", f"f32({place})", f"{place} = f16(as_float16(value));"
    return KINDS[dtype], place, f"{place} = value;"


def _part_of_word(name: str, dtype: DType) -> tuple[str, str, str]:
    """The expression that loads an element, the statements that store it, and a value's bits."""
    width = 8 * dtype.itemsize
    word, shift = f"{name}_data[at / {32 // width}u]", f"(at % {32 // width}u * {width}u)"
    mask = f"{2**width - 1}u"
    field = f"(({word} >> {shift}) & {mask})"
    load, encoded = {
        "bool": (f"{field} != 0u", "u32(value)"),
        "i32": (narrowed(f"i32{field}", dtype), f"u32(value) & {mask}"),
        "f32": (f"{dtype.name}_value{field}", f"{dtype.name}_bits(value)"),
    }[KINDS[dtype]]
    # Other threads may be storing the rest of the word.
    store = (
        f"atomicAnd(&{word}, ~({mask} << {shift})); "
        f"atomicOr(&{word}, encode_{name}(value) << {shift});"
    )
    return load, store, encoded
