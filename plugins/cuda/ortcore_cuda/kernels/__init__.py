"""The `.cu` files beside this one, as complete sources for given types and constants."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from ortcore.plugin import Declined, merged_axes

DType: TypeAlias = np.dtype[Any]
Ints: TypeAlias = tuple[int, ...]

MAX_RANK = 8
WARP = 32

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)

C_TYPES: dict[DType, str] = {
    FLOAT16: "__half",
    BFLOAT16: "__nv_bfloat16",
    FLOAT32: "float",
    FLOAT64: "double",
    np.dtype(np.bool_): "bool",
    np.dtype(np.int8): "signed char",
    np.dtype(np.int16): "short",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "i64",
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.uint32): "unsigned",
    np.dtype(np.uint64): "u64",
}

_ARGS = re.compile(r"struct Args \{(.*?)\};", re.DOTALL)
_FIELD = re.compile(r"(const )?(\w+)(\*)? (\w+)(?:\[(\w+)\])?;")
_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')


def kernel_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """As `merged_axes`, but no more axes than a kernel's arguments hold."""
    sizes, steps = merged_axes(shape, *strides)
    if len(sizes) > MAX_RANK:
        raise Declined(f"the kernels take at most {MAX_RANK} axes that do not merge")
    return sizes, steps


class Field(NamedTuple):
    """A member of a kernel's `Args`: `length` words of eight bytes."""

    name: str
    length: int
    is_pointer: bool
    is_written: bool
    is_double: bool


@dataclass(frozen=True)
class Source:
    """One kernel with its macros set. No text of a model ever becomes part of it."""

    name: str
    macros: tuple[tuple[str, str], ...]

    @functools.cached_property
    def text(self) -> str:
        values = " ".join(value for _, value in self.macros)
        types = {name: value for name, value in self.macros if name.istitle()}
        return "".join(
            [
                f"#define WITH_HALF {int(C_TYPES[FLOAT16] in values)}\n",
                f"#define WITH_BFLOAT16 {int(C_TYPES[BFLOAT16] in values)}\n",
                *(f"#define {name} {value}\n" for name, value in self.macros if name not in types),
                _read("common.cuh"),
                *(f"using {name} = {value};\n" for name, value in types.items()),
                _read(f"{self.name}.cu"),
            ]
        )

    @functools.cached_property
    def with_args_in_memory(self) -> "Source":
        return Source(self.name, (*self.macros, ("ARGS_IN_MEMORY", "1")))

    @functools.cached_property
    def fields(self) -> tuple[Field, ...]:
        macros = dict(self.macros)
        return tuple(
            Field(
                name, int(macros.get(length, length or 1)), bool(star), not const, kind == "double"
            )
            for const, kind, star, name, length in _FIELD.findall(_ARGS.findall(self.text)[0])
        )


def source(name: str, **macros: DType | int | str) -> Source:
    """The kernel in `name`.cu. Names like `T` and `Out` are types; those like `WIDTH`, macros."""
    given = {"MAX_RANK": MAX_RANK, **macros}
    return _interned(name, tuple((key, _as_text(value)) for key, value in given.items()))


_interned = functools.lru_cache(maxsize=4096)(Source)


def _as_text(value: DType | int | str) -> str:
    if isinstance(value, np.dtype):
        return C_TYPES[value]
    return value if isinstance(value, str) else str(int(value))


@functools.cache
def _read(name: str) -> str:
    text = resources.files(__name__).joinpath(name).read_text("utf-8")
    return _LOCAL_INCLUDE.sub(lambda match: _read(match[1]), text)
