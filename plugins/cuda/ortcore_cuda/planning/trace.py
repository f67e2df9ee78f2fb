"""The kit's trace, with CUDA's constants and launches. `primitives.py` adds the kernels."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import (
    Array,
    Tensor,
    View,
)
from ortcore.plugin import Trace as KitTrace
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.kernels import WARP, Source
from ortcore_cuda.native.library import LibraryOutOfMemory
from ortcore_cuda.planning.expressions import chain_kernel
from ortcore_cuda.planning.launches import kernel_launch

# Threads in a block of a kernel that loops over items, and the most that share a row.
BLOCK_THREADS = 256
MAX_ROW_THREADS = 1024


def threads_for_row(items: int) -> int:
    """Whole warps, with about two items for each thread."""
    return min(max(-(-items // (2 * WARP)), 1) * WARP, MAX_ROW_THREADS)


def pack_width(length: int, *views: View | None) -> int:
    """How many elements at a time kernels can move along packed rows of that length."""
    present = [view for view in views if view is not None]
    size = present[0].dtype.itemsize
    room = min(16, *(view.alignment for view in present)) // size
    return math.gcd(int(length % room), room)


class Trace(KitTrace):
    """`fault` gives a flag's address."""

    def __init__(self, gpu: SessionGpu, weights: Collection[int], fault: Callable[[], int]) -> None:
        super().__init__(weights)
        self.gpu = gpu
        self.device_errors = (LibraryOutOfMemory, *gpu.memory.device_errors)
        self.can_fault = False
        self._fault = fault

    def weight(self, *arrays: Any, arrange: Callable[..., Array] | None = None) -> View:
        array = self.gpu.weight(*arrays, arrange=arrange)
        return View.packed(array.shape, array.dtype, array)

    def upload(self, array: Array) -> View:
        return View.packed(array.shape, array.dtype, self.gpu.memory.upload(array))

    def write_chain(self, target: View, root: Tensor) -> None:
        kernel, arguments = chain_kernel(root, target, self.fault)
        self.for_each(kernel, **arguments)

    def fault(self) -> int:
        """The address of the flag that a kernel sets when it meets bad data."""
        self.can_fault = True
        return self._fault()

    def scratch(self, size: int) -> View:
        return self.empty((size,), np.dtype(np.uint8))

    def launch(
        self,
        kernel: Source,
        blocks: int,
        threads: int,
        /,
        optional_writes: Sequence[View] = (),
        is_cooperative: bool = False,
        **arguments: Any,
    ) -> None:
        """Record a launch. `blocks` is the ideal count: a kernel loops if it gets fewer."""
        if blocks:
            self.launches.append(
                kernel_launch(kernel, blocks, threads, arguments, optional_writes, is_cooperative)
            )

    def for_each(self, kernel: Source, /, **arguments: Any) -> None:
        """Launch a kernel that loops over `items`."""
        self.launch(kernel, blocks_for(arguments["items"]), BLOCK_THREADS, **arguments)


def blocks_for(items: int) -> int:
    return -(-items // BLOCK_THREADS)
