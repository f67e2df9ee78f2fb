"""From a kernel's description to machine code, through a cache in memory and one on disk."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from ortcore.plugin import BlobCache, cache_key, code_digest
from ortcore_native.language import F64, Builder, Pointer, Routine
from ortcore_native.runtime import loader
from ortcore_native.runtime.loader import MachineCode
from ortcore_native.target import Target


class Bound(NamedTuple):
    """In a signature: a routine's address, then this many arguments of its own."""

    arguments: int


# What an argument is: a dtype for a pointer, `int`, `float`, None, `Bound`, or a tuple of these.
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
    if isinstance(kind, Bound):
        for _ in range(kind.arguments):
            next(positions)
        return Routine(k, word, k.arguments + (position + 1))
    if isinstance(kind, np.dtype):
        return Pointer.at(word, kind)
    return word if kind is int else word.bits_as(F64)


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        codemodel="jitdefault",
        jit=True,
    )


def optimized(kernel: Kernel, target: Target) -> Any:
    module, machine = llvm.parse_assembly(kernel.source(target)), _machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels spell out their vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def object_file(kernel: Kernel, target: Target) -> bytes:
    return _machine(target).emit_object(optimized(kernel, target))


def assembly(kernel: Kernel, target: Target) -> str:
    return _machine(target).emit_assembly(optimized(kernel, target))


_compiled: dict[str, MachineCode] = {}


def machine_code(kernel: Kernel, target: Target, cache: BlobCache | None = None) -> MachineCode:
    symbol = kernel.symbol(target)
    with loader.lock:
        if symbol not in _compiled:
            _compiled[symbol] = MachineCode(symbol, _built(kernel, target, symbol, cache))
        return _compiled[symbol]


def _built(kernel: Kernel, target: Target, symbol: str, cache: BlobCache | None) -> bytes:
    if cache is None:
        return object_file(kernel, target)
    key = cache_key(symbol, llvmlite.__version__, code_digest("ortcore_native"))
    if cache.is_private and (stored := cache.get(key)) is not None:
        return bytes(stored)
    cache.put(key, code := object_file(kernel, target))
    return code


def address_of(kernel: Kernel, target: Target) -> int:
    """The kernel's entry in this process."""
    return loader.address_of(machine_code(kernel, target))
