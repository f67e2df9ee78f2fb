"""The units of a plan: our kernels and the libraries' routines, with the tensors they touch.

A launch's `work(locate, stream)` gives the call for these addresses and that CuPy stream. An
optional output that nothing reads has a null address.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Buffer, Launch, View
from ortcore_cuda.kernels import Source

Locate: TypeAlias = Callable[[View | None], int]
Call: TypeAlias = Callable[[], None]

# The libraries put the batch on a grid's second or third axis, which ends at 65,535. Pieces of this
# size all start as aligned as the first.
MAX_LIBRARY_BATCH = 65535 // Buffer.ALIGNMENT * Buffer.ALIGNMENT


def kernel_launch(
    function: Any,
    source: Source,
    blocks: int,
    threads: int,
    arguments: Mapping[str, Any],
    optional_writes: Sequence[View] = (),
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
        words += [
            *(0 if value is None else value for value in values),
            *[0] * (field.length - len(values)),
        ]
    layout = "".join(f"{field.length}{'d' if field.is_double else 'q'}" for field in source.fields)

    def bind(locate: Locate, stream: Any) -> Call:
        packed = struct.pack(layout, *[locate(w) if type(w) is View else w for w in words])
        # CuPy passes a NumPy array of one element by value, whatever its type.
        by_value = np.frombuffer(packed, f"V{len(packed)}")
        return functools.partial(function, (blocks,), (threads,), (by_value,), 0, stream)

    return Launch(bind, reads, writes, optional_writes)


def library_launch(
    bind: Callable[..., Call], writes: Sequence[View], reads: Sequence[View | None]
) -> Launch:
    """`bind` takes the stream's address, then those of `writes` and of `reads`."""
    return Launch(
        lambda locate, stream: bind(stream.ptr, *map(locate, (*writes, *reads))),
        [view for view in reads if view is not None],
        writes,
    )


def pieces(count: int, most: int) -> list[slice]:
    """Slices that cover `count` items, for a library that takes only so many in one call."""
    return [slice(start, start + most) for start in range(0, count, most)]
