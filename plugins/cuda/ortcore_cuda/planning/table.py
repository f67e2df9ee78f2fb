"""The arguments of the kernels whose sizes or caches change from call to call, in device memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, Buffer, View, present, varies
from ortcore_cuda.memory import CudaMemory
from ortcore_cuda.planning.launches import KernelWork, by_value


class ArgumentTable:
    """One copy sets all the arguments, so neither those launches nor a graph of them need change.

    Each word is the sum of a constant, a size and a buffer's address. `buffers` are those that will
    have an address: any other is a constant's, or is an optional output that nothing reads.
    """

    def __init__(
        self, memory: CudaMemory, kernels: Mapping[int, KernelWork], buffers: Mapping[Buffer, Any]
    ) -> None:
        # The first of each stands for none.
        sizes: dict[int, tuple[int, Any]] = {0: (0, 0)}
        bases: dict[Buffer | None, int] = {None: 0}
        terms: list[tuple[int, int, int]] = []
        starts = {}
        for at, kernel in kernels.items():
            starts[at] = 8 * len(terms)
            for word in kernel.words:
                buffer, number = _split(word, buffers) if type(word) is View else (None, word)
                base = bases.setdefault(buffer, len(bases))
                if varies(number):
                    terms.append((0, sizes.setdefault(id(number), (len(sizes), number))[0], base))
                else:
                    terms.append((present(number), 0, base))
        self._constants, self._size_of, self._base_of = np.array(terms, np.int64).T.copy()
        self._sizes = [size for _, size in sizes.values()]
        self._buffers: Sequence[Any] = [*bases][1:]
        self._array = memory.new_array((len(terms),), np.dtype(np.int64))
        self._starts = starts

    def argument(self, launch: int) -> Array:
        """What the launch at that position is given in place of its arguments."""
        return by_value([self._array.data.ptr + self._starts[launch]])

    def upload(self, addresses: Mapping[Buffer, int]) -> None:
        sizes = np.array([*map(present, self._sizes)], np.int64)
        bases = np.array([0, *map(addresses.__getitem__, self._buffers)], np.int64)
        self._array.set(self._constants + sizes[self._size_of] + bases[self._base_of])


def _split(view: View, buffers: Mapping[Buffer, Any]) -> tuple[Buffer | None, Any]:
    offset = view.offset * view.dtype.itemsize
    if view.buffer.array is not None:
        return None, view.buffer.array.data.ptr + offset
    return (view.buffer, offset) if view.buffer in buffers else (None, 0)
