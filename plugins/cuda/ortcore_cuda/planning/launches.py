"""The work of a plan's launches: our kernels, and the libraries' routines.

Binding gives the call for some addresses and a CuPy stream. An optional output that nothing reads
has a null address.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortcore.plugin import Array, Buffer, Launch, View, greatest, present
from ortcore_cuda.kernels import Source

Locate: TypeAlias = Callable[[View | None], int]
Call: TypeAlias = Callable[[], None]

_MAX_BLOCKS = 2**16
# The libraries put the batch on a grid's second or third axis, which ends at 65,535. Pieces of this
# size all start as aligned as the first.
MAX_LIBRARY_BATCH = 65535 // Buffer.ALIGNMENT * Buffer.ALIGNMENT


class KernelWork(NamedTuple):
    """`words` are the arguments: a view, or an integer that for a double has its bits."""

    source: Source
    blocks: int
    threads: int
    words: Sequence[Any]
    is_cooperative: bool

    def call(self, function: Any, argument: Array, stream: Any) -> Call:
        grid, block = (min(greatest(self.blocks), _MAX_BLOCKS),), (self.threads,)
        return functools.partial(function, grid, block, (argument,), 0, stream, self.is_cooperative)

    def bind(self, function: Any, locate: Locate, stream: Any) -> Call:
        words = [locate(word) if type(word) is View else present(word) for word in self.words]
        return self.call(function, by_value(words), stream)


class LibraryWork(NamedTuple):
    """`function` takes the stream's address, then those of `operands`, and gives the call.

    That depends on the present value of `sizes`.
    """

    function: Callable[..., Call]
    operands: Sequence[View | None]
    sizes: Sequence[int]

    def bind(self, locate: Locate, stream: Any) -> Call:
        return self.function(stream.ptr, *map(locate, self.operands))


def by_value(words: Sequence[int]) -> Array:
    """CuPy passes a NumPy array of one element by value, whatever its type."""
    return np.frombuffer(struct.pack(f"{len(words)}q", *words), f"V{8 * len(words)}")


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def kernel_launch(
    source: Source,
    blocks: int,
    threads: int,
    arguments: Mapping[str, Any],
    optional_writes: Sequence[View],
    is_cooperative: bool,
) -> Launch:
    """`arguments` has a value for each field of the kernel's `Args`. Short lists get zeros."""
    assert len(arguments) == len(source.fields), f"{source.name}: wrong arguments"
    words: list[Any] = []
    reads: list[View] = []
    writes: list[View] = []
    for field in source.fields:
        given = arguments[field.name]
        values = given if isinstance(given, list | tuple) else [given]
        assert len(values) <= field.length, f"{source.name}: {field.name} is too long"
        for value in values:
            if isinstance(value, View) and value not in optional_writes:
                (writes if field.is_written else reads).append(value)
            words.append(_bits(value) if field.is_double else 0 if value is None else value)
        words += [0] * (field.length - len(values))
    work = KernelWork(source, blocks, int(threads), words, is_cooperative)
    return Launch(work, reads, writes, optional_writes)


def library_launch(
    function: Callable[..., Call],
    writes: Sequence[View],
    reads: Sequence[View | None],
    sizes: Sequence[int] = (),
) -> Launch:
    """`function` takes the stream's address, then those of `writes` and of `reads`."""
    operands = *writes, *reads
    offsets = (view.offset for view in operands if view)
    work = LibraryWork(function, operands, (*sizes, *offsets))
    return Launch(work, [view for view in reads if view is not None], writes)


def pieces(count: int, most: int) -> list[slice]:
    """Slices that cover `count` items, for a library that takes only so many in one call."""
    if count <= most:
        return [slice(None)]
    return [slice(start, start + most) for start in range(0, count, most)]
