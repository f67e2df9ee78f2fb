"""The trace, from which operators get tensors and in which they record their launches."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, NeedsCopy, Value, View
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.kernels import WARP, DType, Ints, Source, wide
from ortcore_cuda.planning.expressions import (
    Expression,
    Tensor,
    chain_kernel,
    chain_of,
    stored_or_self,
)
from ortcore_cuda.planning.launches import Launch, kernel_launch

# Threads in a block of a kernel that loops over items, and the most that share a row.
BLOCK_THREADS = 256
MAX_ROW_THREADS = 1024
_MAX_BLOCKS = 2**16


def threads_for_row(items: int) -> int:
    """Whole warps, with about two items for each thread."""
    return min(max(-(-items // (2 * WARP)), 1) * WARP, MAX_ROW_THREADS)


def pack_width(length: int, *views: View | None) -> int:
    """How many elements at a time kernels can move along packed rows of that length."""
    present = [view for view in views if view is not None]
    size = present[0].dtype.itemsize
    room = min(16, *(view.alignment for view in present)) // size
    return math.gcd(length, room)


class Trace:
    """`weights` are the ids of the arrays that outlive the plan. `fault` gives a flag's address."""

    def __init__(self, gpu: SessionGpu, weights: Collection[int], fault: Callable[[], int]) -> None:
        self.gpu = gpu
        self.launches: list[Launch] = []
        self.can_fault = False
        self._weights = weights
        self._fault = fault
        self._uploaded: dict[int, tuple[View, Array]] = {}

    def fault(self) -> int:
        """The address of the flag that a kernel sets when it meets bad data."""
        self.can_fault = True
        return self._fault()

    def is_weight(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._weights

    def weight(self, *arrays: Any, arrange: Callable[..., Array] | None = None) -> View:
        return _constant_view(self.gpu.weight(*arrays, arrange=arrange))

    def empty(self, shape: Sequence[int], dtype: DType, *, channels_last: bool = False) -> View:
        view = (View.channels_last if channels_last else View.packed)(shape, dtype)
        if view.buffer.size > sys.maxsize:
            raise MemoryError(f"no memory can hold a tensor of shape {list(shape)}")
        return view

    def scratch(self, size: int) -> View:
        return self.empty((size,), np.dtype(np.uint8))

    def view(self, tensor: Tensor) -> View:
        """The tensor in device memory, in any layout."""
        tensor = stored_or_self(tensor)
        if isinstance(tensor, View):
            return tensor
        if isinstance(tensor, Expression):
            whole = [view for view in chain_of(tensor).inputs if view.shape == tensor.shape]
            follows = bool(whole) and whole[0].is_channels_last and not whole[0].is_packed
            return self.copy(tensor, channels_last=follows)
        if self.is_weight(tensor):
            return self.weight(tensor)
        if tensor.size <= 1:
            return self.copy(tensor)
        if id(tensor) not in self._uploaded:
            self._uploaded[id(tensor)] = _constant_view(self.gpu.memory.upload(tensor)), tensor
        return self._uploaded[id(tensor)][0]

    def packed(self, tensor: Tensor, *, channels_last: bool = False, alignment: int = 1) -> View:
        """The tensor in row-major order, or with its second axis innermost."""
        if not isinstance(stored_or_self(tensor), Expression):
            tensor = view = self.view(tensor)
            fits = view.is_channels_last if channels_last else view.is_packed
            if fits and view.alignment >= alignment:
                return view
        return self.copy(tensor, channels_last=channels_last)

    def reshaped(self, tensor: Tensor, *shape: int) -> View:
        try:
            return self.view(tensor).reshape(shape)
        except NeedsCopy:
            return self.packed(tensor).reshape(shape)

    def scalar(self, tensor: Tensor) -> Tensor:
        """A tensor of one element with no axes. A constant stays an argument of the kernel."""
        return tensor.reshape(()) if isinstance(tensor, np.ndarray) else self.reshaped(tensor)

    def copy(self, tensor: Tensor, *, channels_last: bool = False) -> View:
        target = self.empty(tensor.shape, tensor.dtype, channels_last=channels_last)
        self.write(target, tensor)
        if isinstance(tensor, Expression):
            tensor.stored = target
        return target

    def write(self, target: View, tensor: Tensor) -> None:
        """Compute `tensor` straight into `target`, to whose shape it broadcasts."""
        if target.size:
            kernel, arguments = chain_kernel(self._operand(tensor, target.size), target, self.fault)
            self.for_each(kernel, **arguments)

    def apply(
        self, formula: str, *operands: Tensor | float, dtype: DType | None = None
    ) -> Expression:
        """An elementwise result, of the first operand's type unless `dtype` says otherwise.

        A Python number is taken in the wide type of the first operand.
        """
        first = operands[0]
        assert not isinstance(first, float | int)
        tensors = [
            np.array(x, wide(first.dtype)) if isinstance(x, float | int) else x for x in operands
        ]
        shape = _broadcast([tensor.shape for tensor in tensors])
        size = math.prod(shape)
        kept = tuple([self._operand(tensor, size) for tensor in tensors])
        result = Expression(formula, kept, first.dtype if dtype is None else dtype, shape)
        if chain_of(result).is_too_large:
            for operand in kept:
                if isinstance(operand, Expression):
                    self.view(operand)
        return result

    def _operand(self, tensor: Tensor, size: int) -> Tensor:
        if isinstance(tensor, np.ndarray):
            return tensor if tensor.size == 1 else self.view(tensor)
        # A broadcast expression would be computed again for every repetition.
        return self.view(tensor) if tensor.size < size else tensor

    def launch(
        self,
        kernel: Source,
        blocks: int,
        threads: int,
        /,
        optional_writes: Sequence[View] = (),
        **arguments: Any,
    ) -> None:
        """Record a launch. `blocks` is the ideal count: a kernel loops if it gets fewer."""
        if blocks:
            function, blocks = self.gpu.function(kernel), min(blocks, _MAX_BLOCKS)
            self.launches.append(
                kernel_launch(function, kernel, blocks, threads, arguments, optional_writes)
            )

    def for_each(self, kernel: Source, /, **arguments: Any) -> None:
        """Launch a kernel that loops over `items`."""
        self.launch(kernel, blocks_for(arguments["items"]), BLOCK_THREADS, **arguments)


def blocks_for(items: int) -> int:
    return -(-items // BLOCK_THREADS)


def _constant_view(array: Value) -> View:
    return View.packed(array.shape, array.dtype, array)


def _broadcast(shapes: list[Ints]) -> Ints:
    distinct = set(shapes) - {()}
    if len(distinct) > 1:
        return np.broadcast_shapes(*shapes)
    return distinct.pop() if distinct else ()
