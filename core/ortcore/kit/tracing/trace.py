"""The trace, from which operators get tensors and in which they record their launches."""

import dataclasses
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import (
    Callable,
    Collection,
    Sequence,
)
from typing import Any

import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.shapes import broadcast_shape
from ortcore.kit.tracing.arguments import Angles, BlockWeights, NewTokens, RowNormalization, Scoring
from ortcore.kit.tracing.caches import Continuation, Room, new_room
from ortcore.kit.tracing.expressions import (
    HOST_TENSORS,
    DType,
    Expression,
    Tensor,
    chain_of,
    stored_or_self,
    wide,
)
from ortcore.kit.tracing.launches import Launch
from ortcore.kit.tracing.shape_arithmetic import SizeArray, array_of
from ortcore.kit.views import Buffer, Ints, NeedsCopy, View
from ortcore.kit.windows import Window


class Trace(ABC):
    """A device gives the abstract methods. `weights` are the ids of arrays that outlive a plan."""

    # Exceptions that are the device's doing, and so are not blamed on a node.
    device_errors: tuple[type[Exception], ...] = ()

    def __init__(self, weights: Collection[int]) -> None:
        self.launches: list[Launch] = []
        self._weights = weights
        self._uploaded: dict[int, tuple[View, Array]] = {}
        self._sources: dict[Buffer, View] = {}
        # The inputs that may be continued in place, with their positions; and what continues them.
        self.rooms: dict[Buffer, tuple[int, Room]] = {}
        self.continuations: dict[Buffer, Continuation] = {}

    def is_weight(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._weights

    def empty(self, shape: Sequence[int], dtype: DType, *, channels_last: bool = False) -> View:
        view = (View.channels_last if channels_last else View.packed)(shape, dtype)
        if view.buffer.size > sys.maxsize:
            raise MemoryError(f"no memory can hold a tensor of shape {list(shape)}")
        return view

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
        if isinstance(tensor, SizeArray):
            out = self.empty((tensor.size,), tensor.dtype)
            for at, size in enumerate(tensor.ravel().tolist()):
                self.write(out[at : at + 1, ...], array_of([size], (), tensor.dtype))
            return out.reshape(tensor.shape)
        if id(tensor) not in self._uploaded:
            self._uploaded[id(tensor)] = self.upload(tensor), tensor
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
        return tensor.reshape(()) if isinstance(tensor, HOST_TENSORS) else self.reshaped(tensor)

    def copy(self, tensor: Tensor, *, channels_last: bool = False) -> View:
        target = self.empty(tensor.shape, tensor.dtype, channels_last=channels_last)
        self.write(target, tensor)
        if isinstance(tensor, Expression):
            tensor.stored = target
        elif isinstance(tensor, View):
            self._sources[target.buffer] = tensor
        return target

    def source_of(self, buffer: Buffer) -> View | None:
        """The view that `copy` filled the buffer from, if it did."""
        return self._sources.get(buffer)

    def continued(self, past: Tensor, shape: Ints, axis: int) -> tuple[View, bool]:
        """A tensor that is to begin, along `axis`, with `past`; and whether it does so already."""
        if not isinstance(past, View) or past.buffer not in self.rooms:
            return self.empty(shape, past.dtype), False
        position, room = self.rooms[past.buffer]
        whole, after = room.shape, axis + 1
        is_in_place = (
            whole is not None
            and (*whole[:axis], *whole[after:]) == (*shape[:axis], *shape[after:])
            and (shape[axis] == whole[axis] if room.is_shared else shape[axis] <= whole[axis])
        )
        if is_in_place:
            present = Continuation(dataclasses.replace(past, shape=shape), room, axis, position)
        elif room.is_shared:
            return self.empty(shape, past.dtype), False
        else:
            present = new_room(shape, axis, past.dtype)
        self.continuations[present.view.buffer] = present
        return present.view, is_in_place

    def write(self, target: View, tensor: Tensor) -> None:
        """Compute `tensor` straight into `target`, to whose shape it broadcasts."""
        if target.size:
            self.write_chain(target, self._operand(tensor, target.size))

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
        shape = broadcast_shape(*[tensor.shape for tensor in tensors])
        size = math.prod(shape)
        kept = tuple([self._operand(tensor, size) for tensor in tensors])
        result = Expression(formula, kept, first.dtype if dtype is None else dtype, shape)
        if chain_of(result).is_too_large:
            for operand in kept:
                if isinstance(operand, Expression):
                    self.view(operand)
        return result

    def converted(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor if tensor.dtype == dtype else self.apply("{0}", tensor, dtype=dtype)

    def arange(self, start: Array, step: Array, count: int) -> View:
        out = self.empty((count,), start.dtype)
        # The position is the index only if no other expression is fused in, so it is written now.
        terms = self.apply("{0} + W(position()) * {1}", start, step)
        self.write(out, dataclasses.replace(terms, shape=out.shape))
        return out

    def padded(
        self, x: Tensor, widths: Sequence[tuple[int, int]], *, channels_last: bool = False
    ) -> View:
        """`x` with zeros before and after each axis."""
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        out = self.empty(shape, x.dtype, channels_last=channels_last)
        self.write(out, np.zeros((), x.dtype))
        self.write(out[tuple(slice(b, b + size) for size, (b, _) in zip(x.shape, widths))], x)
        return out

    def _operand(self, tensor: Tensor, size: int) -> Tensor:
        if isinstance(tensor, HOST_TENSORS):
            return tensor if tensor.size == 1 else self.view(tensor)
        # A broadcast expression would be computed again for every repetition.
        return self.view(tensor) if tensor.size < size else tensor

    # Constants

    @abstractmethod
    def weight(self, *arrays: Any, arrange: Callable[..., Array] | None = None) -> View:
        """A weight, or `arrange(*arrays)` of weights, uploaded once for all plans."""

    @abstractmethod
    def upload(self, array: Array) -> View:
        """A constant of this plan alone."""

    # Kernels. Their operands have been checked.

    @abstractmethod
    def write_chain(self, target: View, root: Tensor) -> None:
        """One kernel that computes an expression, a view or a one-element array into `target`."""

    @abstractmethod
    def multiply_matrices(
        self, out: View, left: View, right: View, alpha: float, bias: Tensor | None
    ) -> bool:
        """`alpha * left @ right`, each with one batch axis, into a packed `out` of any shape.

        Returns whether it has also added `bias`, which is one row.
        """

    @abstractmethod
    def convolve(self, x: Tensor, w: Tensor, window: Window, group: int) -> View:
        """Conv without its bias."""

    @abstractmethod
    def pool(self, x: View, window: Window, *, is_average: bool, counted: Ints | None) -> View:
        """MaxPool or AveragePool.

        With `counted`, padding is averaged too: all before the image, and so much after it.
        """

    @abstractmethod
    def reduce(
        self,
        x: Tensor,
        axes: Ints,
        combine: str,
        *,
        is_mean: bool = False,
        dtype: DType | None = None,
    ) -> View:
        """`axes` reduced to size 1 by "Sum", "Product", "Max" or "Min"."""

    @abstractmethod
    def softmax(self, x: Tensor, first: int, last: int, *, logarithm: bool = False) -> View:
        """Over the axes from `first` to `last`, taken as one."""

    @abstractmethod
    def normalize_rows(
        self, tensors: RowNormalization, width: int, epsilon: float, *, centred: bool
    ) -> None:
        """There is at least one row. Unless it is `centred`, the mean is taken to be 0."""

    @abstractmethod
    def gather(
        self, out: View, x: Tensor, indices: Tensor, axis: int, depth: int, *, batched: bool
    ) -> None:
        """Each `depth` indices pick a slice of `x` from `axis` on, for a packed `out`.

        If `batched`, each position before `axis` has its own indices. Indices that are not a NumPy
        array are unchecked: a bad one must decline the call.
        """

    @abstractmethod
    def gather_elements(self, out: View, x: View, indices: Tensor, axis: int) -> None:
        """GatherElements, with indices checked as in `gather`."""

    @abstractmethod
    def attend(self, q: View, k: View, v: View, mask: View | None, scoring: Scoring) -> View | None:
        """Attention as one kernel, or None if there is none for these operands.

        Each is [batch, heads, positions, size] and is not empty. Adjacent heads of `q` share one of
        `k` and `v` if those have fewer. `mask` has the scores' shape, and float32 or their type.
        """

    # Kernels of language models. A device that leaves one out must refuse its operators.

    def rotate(self, x: View, angles: Angles) -> View:
        """RotaryEmbedding of [batch, heads, length, size]. `angles` has positions."""
        raise NotImplementedError

    def append_heads(self, new: NewTokens) -> View:
        """Write the keys, turned, and the values into their caches. Gives the queries, turned."""
        raise NotImplementedError

    def dequantize_blocks(self, weights: BlockWeights, picks: View | None) -> View:
        """The matrix in the type of its scales, or the rows that a packed vector picks.

        A pick may count from the end, and gives zeros if it is out of range.
        """
        raise NotImplementedError

    def multiply_blocks(self, x: View, weights: BlockWeights, bias: View | None) -> View | None:
        """`x @ weights.T + bias` for a matrix `x`, or None to have the weights dequantized."""
        return None
