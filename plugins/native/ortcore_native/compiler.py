"""From a kernel's description to machine code, through a cache in memory and one on disk."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import llvmlite
import numpy as np

from ortcore.plugin import BlobCache, cache_key, code_digest
from ortcore_native import codegen
from ortcore_native.codegen import Source
from ortcore_native.language import F64, Builder, Pointer, Routine
from ortcore_native.runtime import loader
from ortcore_native.runtime.loader import MachineCode
from ortcore_native.target import Target

# What an argument is: a dtype for a pointer, `int`, `float`, None, `Routine`, or a tuple of these.
Signature: TypeAlias = Any


@dataclass(frozen=True)
class Kernel:
    """`function(k, *arguments, **choices)` writes it. Equal kernels share their machine code."""

    function: Callable[..., None]
    signature: tuple[Signature, ...] = ()
    choices: tuple[tuple[str, Hashable], ...] = ()

    def symbol(self, target: Target) -> str:
        description = _plain((self.function, self.signature, self.choices))
        return f"{self.function.__name__}_{cache_key(description, repr(target))}"

    def source(self, target: Target) -> str:
        """Its LLVM IR."""
        k = Builder(target)
        arguments = _unpacked(k, self.signature, itertools.count())
        self.function(k, *arguments, **dict(self.choices))
        return k.code.module(self.symbol(target))


def _plain(part: Any) -> Any:
    """A description that is the same in every process."""
    if isinstance(part, tuple):
        return [type(part).__name__, *map(_plain, part)]
    if callable(part):
        if "<" in part.__qualname__:
            raise TypeError(f"{part.__qualname__} must be defined at the top of a module")
        return f"{part.__module__}.{part.__qualname__}"
    if isinstance(part, np.dtype | int | float | str | None):
        return repr(part)
    raise TypeError(f"a kernel's choice cannot be a {type(part).__name__}")


def _unpacked(k: Builder, kind: Signature, positions: Iterator[int]) -> Any:
    if kind is None:
        return None
    if type(kind) is tuple:
        return [_unpacked(k, inner, positions) for inner in kind]
    position = next(positions)
    word = k.arguments[position]
    if kind is Routine:  # Its address, and then the position of its own arguments.
        return Routine(k, word, k.arguments + k.arguments[next(positions)])
    if isinstance(kind, np.dtype):
        return Pointer.at(word, kind)
    return word if kind is int else word.bits_as(F64)


def object_file(kernel: Kernel, target: Target) -> bytes:
    return codegen.object_file(Source(kernel.source(target), target))


def assembly(kernel: Kernel, target: Target) -> str:
    return codegen.assembly(Source(kernel.source(target), target))


_compiled: dict[str, MachineCode] = {}


def machine_code(
    wanted: Sequence[tuple[Kernel, Target]], cache: BlobCache | None = None, threads: int = 1
) -> list[MachineCode]:
    symbols = [kernel.symbol(target) for kernel, target in wanted]
    with loader.lock:
        missing = {
            symbol: Source(kernel.source(target), target)
            for symbol, (kernel, target) in dict(zip(symbols, wanted)).items()
            if symbol not in _compiled and not _recall(symbol, cache)
        }
        for symbol, code in zip(missing, codegen.object_files([*missing.values()], threads)):
            _compiled[symbol] = MachineCode(symbol, code)
            if cache:
                cache.put(_key(symbol), code)
        return [_compiled[symbol] for symbol in symbols]


def _recall(symbol: str, cache: BlobCache | None) -> bool:
    if cache and cache.is_private and (stored := cache.get(_key(symbol))) is not None:
        _compiled[symbol] = MachineCode(symbol, bytes(stored))
    return symbol in _compiled


def _key(symbol: str) -> str:
    return cache_key(symbol, llvmlite.__version__, code_digest("ortcore_native"))


def address_of(kernel: Kernel, target: Target) -> int:
    """The kernel's entry in this process."""
    return loader.address_of(*machine_code([(kernel, target)]))
