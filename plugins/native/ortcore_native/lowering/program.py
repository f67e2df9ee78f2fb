"""The `p` that every operator's lowering takes first."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ortcore_native.language import DType
from ortcore_native.lowering import formulas, sizes
from ortcore_native.lowering.formulas import Formula, Regrouped, Reshaped, Tiled
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Block, Call, Output, Steps
from ortcore_native.lowering.tensors import (
    Buffer,
    Constant,
    Growth,
    Lazy,
    Shape,
    Tensor,
    View,
    packed_strides,
)
from ortcore_native.runtime.conversions import Conversions
from ortcore_native.runtime.layout import Header
from ortcore_native.target import Target


class Input(NamedTuple):
    dtype: DType
    # The variables that take the array's address and its sizes.
    address: Size
    shape: Sequence[Size]
    # For a cache: its axis, and the variable for the array's spare length along that.
    axis: int | None
    spare: Size | None


class Program(Steps):
    def __init__(self, target: Target, *, is_trial: bool = False) -> None:
        super().__init__(target)
        # It will be thrown away, so a lowering may skip work that decides no claim.
        self.is_trial = is_trial
        self.inputs: list[Input] = []
        self.conversions = Conversions()
        self.header_variables: dict[Header, Size] = {}
        self.encoded_strings: list[View] = []
        # For each random node: fresh entropy, and the count of its runs.
        self.chance: tuple[View, View] | None = None

    def header(self, field: Header) -> Size:
        """A setting of the call, such as its threads. No result may depend on it."""
        return self.header_variables.setdefault(field, sizes.variable(0))

    def map(
        self,
        function: Callable[..., Any],
        *operands: Tensor | float,
        dtype: DType | None = None,
        fault: str = "",
        **choices: Hashable,
    ) -> Tensor:
        """`function(*values, **choices)` of the operands' elements, broadcast. It is lazy.

        A plain number, and by default the result, has the type of the first tensor. A function that
        returns `Checked` needs a `fault`.
        """
        first = next(x for x in operands if isinstance(x, Tensor))
        tensors = [x if isinstance(x, Tensor) else Constant.of(x, first.dtype) for x in operands]
        shape = self.broadcast(*(x.shape for x in tensors))
        dtype = first.dtype if dtype is None else dtype
        fixed = tuple(sorted(choices.items()))
        result = Formula(dtype, shape, self.node, function, tensors, fixed, fault)
        result.is_image = any(x.rank == len(shape) and x.is_channels_last for x in tensors)
        chain = result.chain()
        # Single numbers, of which quantization has many, cost a kernel next to nothing.
        chain.inputs = [x for x in chain.inputs if x.rank]
        if chain.is_too_large:
            result.operands = [self.view(x) for x in tensors]
        return result

    def tiled(
        self, shape: Shape, dtype: DType, launch: Callable[[Call], None], *, is_image: bool = False
    ) -> Tensor:
        """The result of a kernel that hands its tiles to an epilogue. See `Tiled`."""
        return Tiled(dtype, shape, self.node, launch, is_image=is_image)

    def copy(self, x: Tensor, target: View, *, when: Dim = 1) -> None:
        formulas.copy(self, x, target, when=when)

    def packed(self, x: Tensor) -> View:
        """`x` in memory, in row-major order."""
        if isinstance(x, Lazy) and x.is_image and x.stored is None:
            x.stored = self._copied(x)
        view = self.view(x)
        return view if view.is_packed else self._copied(view)

    def rows(self, x: Tensor) -> View:
        """`x` in memory as a matrix whose rows, the last axis, are dense. They may lie apart."""
        view = self.packed(x) if x.is_channels_last else self.view(x)
        *leading, columns = x.shape
        shape = Tensor(x.dtype, tuple(leading)).size, columns
        matrix = view.reshaped(shape) if columns == 1 or view.strides[-1] == 1 else None
        return matrix or self._copied(view).restrided(shape, (columns, 1))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """The sizes must not be negative."""
        shape = tuple(shape)
        self.same(x.size, Tensor(x.dtype, shape).size, "the shapes' counts of elements differ")
        if shape == x.shape:
            return x
        if x.constant is not None and all(isinstance(size, int) for size in shape):
            return Constant.of(x.constant.reshape(shape))
        if isinstance(x, Regrouped) and x.stored is None:
            return self.reshape(x.source, shape)
        if isinstance(x, Lazy) and (lazy := formulas.regrouped(x, shape)):
            return lazy
        view = x.source if isinstance(x, Reshaped) and x.stored is None else self.view(x)
        if shape == view.shape:
            return view
        return view.reshaped(shape) or Reshaped.of(view, shape, self.node)

    def _copied(self, x: Tensor) -> View:
        self.copy(x, target := self.new(x.shape, x.dtype))
        return target

    def grown(
        self,
        past: Tensor,
        shape: Shape,
        axis: int,
        *,
        appends: Dim = 1,
        may_overwrite: bool = False,
    ) -> View:
        """A new tensor that continues `past` along `axis`. It is dense from that axis on.

        If both are the partition's own, it may turn out to be the memory of `past`, which
        `in_place` tells. Otherwise the caller copies `past` into it.

        Args:
            appends: whether the call writes only past the end of `past`.
            may_overwrite: nothing else reads `past`, so a binding may give one buffer for both.
        """
        view = self.new(shape, past.dtype)
        if not (isinstance(past, View) and past.is_whole and past.buffer.axis == axis):
            return view
        if past.buffer.input is None:
            return view
        buffer = view.buffer
        buffer.axis, buffer.capacity = axis, sizes.variable(buffer.address.time)
        buffer.growth = Growth(past.buffer.input, axis, shape[axis], appends, may_overwrite)
        view.strides = packed_strides((*shape[:axis], buffer.capacity, *shape[axis + 1 :]))
        return view

    def in_place(self, past: Tensor, present: View) -> Dim:
        """Whether `present`, from `grown`, already holds `past`."""
        if not isinstance(past, View) or present.buffer.growth is None:
            return 0
        return sizes.equal(past.address, present.address)

    def input(
        self, dtype: DType, dims: Sequence[int | None], cache_axis: int | None = None
    ) -> View:
        """The next input. Along `cache_axis`, its array may be longer than the tensor."""
        bound = [sizes.variable(0) for _ in dims]
        shape: list[Dim] = list(bound)
        spare = None
        if cache_axis is not None:
            spare = sizes.variable(0)
            shape[cache_axis] = sizes.sealed(bound[cache_axis] - spare, is_natural=True)
        for axis, size in enumerate(dims):
            if size is not None:
                shape[axis] = self.same(size, shape[axis], "an input has an unexpected shape")
        stored = [bound[axis] if axis == cache_axis else size for axis, size in enumerate(shape)]
        total = Tensor(dtype, tuple(stored)).size * dtype.itemsize
        buffer = Buffer(total, sizes.variable(0), input=len(self.inputs), axis=cache_axis)
        self.inputs.append(Input(dtype, buffer.address, bound, cache_axis, spare))
        return View(dtype, tuple(shape), buffer, packed_strides(stored), is_whole=True)

    def output(self, position: int, x: Tensor) -> None:
        """Compute `x` straight into the caller's array if possible, or else copy it there."""
        view = self.view(x)
        buffer = view.buffer
        made = buffer.address.time
        # A view that was transposed and transposed back is whole too.
        is_all = (view.offset, view.size * view.dtype.itemsize, buffer.axis) == (
            0,
            buffer.size,
            None,
        )
        is_whole = view.is_whole or (is_all and view.is_packed)
        is_own = buffer.is_slot and is_whole and made > self.block.start
        if not is_own or sizes.time_of(view.shape) > made:
            view = self._copied(view)
        view.buffer.is_output = True
        # Reshapes have checked this too, but perhaps only after the buffer is written.
        self.same(view.size * view.dtype.itemsize, view.buffer.size, "a reshape is impossible")
        self.block.outputs.append(Output(position, view))

    @contextlib.contextmanager
    def branch(self) -> Iterator[Block]:
        """Collects the steps of a branch or a body, which must read no outer lazy tensor."""
        outer, self.block = self.block, Block(start=self.now())
        yield self.block
        self.block = outer
