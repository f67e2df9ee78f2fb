"""A program under construction: the steps that the driver will take, and the checks before them."""

import contextlib
import functools
import itertools
import math
import operator
import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, release_pages
from ortcore_native.compiler import Kernel, Signature
from ortcore_native.language import DType, Routine
from ortcore_native.lowering import sizes
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.tensors import (
    Buffer,
    Constant,
    Known,
    Lazy,
    Shape,
    Tensor,
    View,
    packed_strides,
)
from ortcore_native.runtime import memory
from ortcore_native.runtime.layout import Op
from ortcore_native.target import Target

_MAX_INTEGERS = 1024

_Result = TypeVar("_Result")


class Call(NamedTuple):
    """A kernel function with its arguments. A kernel that is passed one gets a `Routine`."""

    function: Callable[..., None]
    arguments: Sequence[Any]
    choices: dict[str, Hashable]


class Check(NamedTuple):
    condition: Size
    node: ir.Node | None
    reason: str


@dataclass
class Step:
    time: int
    node: ir.Node | None
    buffers: list[Buffer]


class Pointwise(NamedTuple):
    """What a launch of `kernels.elementwise.elementwise` that cannot fail does."""

    call: Call
    target: View
    # In the target's shape.
    inputs: Sequence[View]


@dataclass
class Launch(Step):
    kernel: Kernel
    arguments: list["Dim | Kernel"]
    tasks: Dim
    work: Dim
    scratch: Dim
    fault: str
    pointwise: Pointwise | None = None


@dataclass
class Access(Step):
    """One integer between a register and memory: `Op.LOAD` or `Op.STORE`."""

    op: Op
    address: Dim
    value: Dim
    dtype: DType


class Output(NamedTuple):
    position: int
    view: View


@dataclass
class Block:
    steps: list[Step] = field(default_factory=list)
    checks: dict[Size, Check] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    # At the end of a branch or an iteration: the variables for its results, and their values.
    results: list[tuple[Size, Dim]] = field(default_factory=list)
    start: int = 0
    shared: dict[Hashable, Any] = field(default_factory=dict)


@dataclass
class Nested(Step):
    """Its time is after that of every step in its blocks."""

    condition: Dim
    blocks: tuple[Block, ...]


@dataclass
class Branch(Nested):
    """The first block if the condition holds, or else the second."""


@dataclass
class Repeat(Nested):
    """Its one block while the condition holds. Its buffers live through every iteration."""

    # Variables with their values: before the first iteration, and after the last.
    entry: list[tuple[Size, Dim]]
    results: list[tuple[Size, Dim]]


Words: TypeAlias = list["Dim | Kernel"]


class Steps:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.block = Block()
        # The node being lowered, which faults and timings are reported under.
        self.node: ir.Node | None = None
        # How often each fusion was made, for `explain()`.
        self.fused = Counter[str]()
        self._clock = itertools.count(1)
        self._weights: dict[Hashable, tuple[Any, View]] = {}

    def now(self) -> int:
        return next(self._clock)

    @contextlib.contextmanager
    def at(self, node: ir.Node | None) -> Iterator[None]:
        outer, self.node = self.node, node
        yield
        self.node = outer

    def once(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        """What `make` gives, with its steps added only for the first node that asks."""
        if key not in self.block.shared:
            self.block.shared[key] = make()
        result: _Result = self.block.shared[key]
        return result

    def require(self, condition: Dim, reason: str) -> None:
        """Decline the calls for which `condition` is zero, as early as it is known."""
        if isinstance(condition, Size):
            self.block.checks.setdefault(condition, Check(condition, self.node, reason))
        elif not condition:
            raise Unsupported(reason, "shape")

    def same(self, a: Dim, b: Dim, reason: str) -> Dim:
        """Require two sizes to be equal, and give the simpler."""
        self.require(sizes.equal(a, b), reason)
        return sizes.oldest(a, b)

    def natural(self, size: Dim, reason: str) -> Dim:
        """Require a size from the model not to be negative. Use the result in its place."""
        self.require(sizes.less(-1, size), reason)
        return size if sizes.at_most(0, size) else sizes.sealed(size, is_natural=True)

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that these broadcast to. Calls for which they do not are declined."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, b in enumerate(shape, len(result) - len(shape)):
                a = result[axis]
                if a in (1, b) or b == 1:
                    result[axis] = a if b == 1 else b
                    continue
                is_one = sizes.either(sizes.equal(a, 1), sizes.equal(b, 1))
                self.require(sizes.either(is_one, sizes.equal(a, b)), "its shapes do not broadcast")
                both = isinstance(a, Size) and isinstance(b, Size)
                result[axis] = sizes.broadcast(a, b) if both else sizes.oldest(a, b)  # type: ignore[arg-type]
        return tuple(result)

    def new(self, shape: Sequence[Dim], dtype: DType, *, channels_last: bool = False) -> View:
        """A tensor for a kernel to fill, packed by default. It lasts until its last reader."""
        if channels_last:
            return self.new([shape[0], *shape[2:], shape[1]], dtype).channels_from_end()
        size = math.prod(shape) * dtype.itemsize
        buffer = Buffer(size, sizes.variable(self.now()))
        return View(dtype, tuple(shape), buffer, packed_strides(shape), is_whole=True)

    def weights(
        self, sources: Sequence[Array], form: Hashable, dtype: DType, make: Callable[[], Array]
    ) -> View:
        """The array that `make` will derive from the constants `sources`, for a kernel to read.

        It is made once for each `form`, and only in a program that will run, so its view has no
        shape. Use `memory.aligned_empty` for it.
        """
        key = form, *map(id, sources)
        if key not in self._weights:
            buffer = Buffer(0, sizes.variable(0), contents=functools.partial(_made, make, sources))
            self._weights[key] = sources, View(dtype, (), buffer, ())
        return self._weights[key][1]

    def view(self, x: Tensor) -> View:
        """`x` in memory, with any strides."""
        if isinstance(x, Constant):
            flat = self.weights([x.array], None, x.dtype, lambda: memory.contiguous(x.array))
            return flat.restrided(x.shape, packed_strides(x.shape))
        if isinstance(x, Known):
            view = self.new(x.shape, x.dtype)
            for position, item in enumerate(x.items.flat):
                address = view.address + position * x.dtype.itemsize
                self._add(
                    Access(self.now(), self.node, [view.buffer], Op.STORE, address, item, x.dtype)
                )
            return view
        if isinstance(x, Lazy):
            if x.stored is None:
                view = self.new(x.shape, x.dtype, channels_last=x.is_image)
                with self.at(x.node):
                    x.write(self, view)
                x.stored = view
            return x.stored
        assert isinstance(x, View)
        return x

    def integers(self, x: Tensor) -> list[Dim]:
        """The elements of a small tensor of integers or booleans, as sizes."""
        if x.dtype.kind not in "iub" or x.dtype == np.uint64:
            raise Unsupported(f"it takes a size from a tensor of {x.dtype}", "type")
        if x.constant is not None or isinstance(x, Known):
            items = x.items if isinstance(x, Known) else x.constant
            return [item if isinstance(item, Size) else int(item) for item in np.ravel(items)]  # type: ignore[arg-type]
        if not isinstance(x.size, int) or x.size > _MAX_INTEGERS:
            raise Unsupported("the length of an operand that gives sizes is not known", "shape")
        view = self.view(x)
        offsets = itertools.product(*(range(n) for n in x.shape))  # type: ignore[arg-type]
        loaded = [self._load(view, sum(i * s for i, s in zip(at, view.strides))) for at in offsets]
        return [sizes.less(0, item) for item in loaded] if x.dtype == bool else loaded

    def _load(self, view: View, offset: Dim) -> Dim:
        buffer, dtype = view.buffer, view.dtype
        start = (view.offset + offset) * dtype.itemsize
        is_natural = dtype.kind != "i"
        if buffer.input is not None and isinstance(buffer.size, int) and isinstance(start, int):
            # Safe at any time, so the sizes that follow from it are known before any kernel runs.
            width = -dtype.itemsize if dtype.kind == "i" else dtype.itemsize
            if 0 <= start < buffer.size:
                return sizes.operation(
                    Op.LOAD, buffer.address + start, width, is_natural=is_natural
                )
        value = sizes.variable(time := self.now(), is_natural=is_natural)
        self._add(Access(time, self.node, [buffer], Op.LOAD, buffer.address + start, value, dtype))
        return value

    def launch(
        self,
        function: Callable[..., None],
        *arguments: Any,
        tasks: Dim,
        work: Dim,
        scratch: Dim = 0,
        fault: str = "an index is out of range",
        **choices: Hashable,
    ) -> Launch:
        """Run `function(k, *arguments, **choices)` for each task, on several threads if it pays.

        A view reaches the kernel as a pointer to its first element, a size as an int64, a float as
        a float64, a `Call` as a routine, and a list as a list. Each set of choices and of
        arguments' types is compiled once.

        Args:
            work: about how many bytes all tasks move, plus an eighth of their arithmetic.
            scratch: the bytes that each thread needs, at `k.scratch()`.
            fault: why the call is declined if the kernel's `fail_if` holds.
        """
        words: Words = []
        buffers: list[Buffer] = []
        kernel = _flattened(Call(function, arguments, choices), words, buffers)
        step = Launch(self.now(), self.node, buffers, kernel, words, tasks, work, scratch, fault)
        self._add(step)
        return step

    def _add(self, step: Step) -> None:
        self.block.steps.append(step)


def _flattened(call: Call, words: Words, buffers: list[Buffer]) -> Kernel:
    """Routines' arguments come last, so that one kernel serves routines with any number of them."""
    routines: list[tuple[int, Words]] = []

    def signature(argument: Any) -> Signature:
        if argument is None:
            return None
        if isinstance(argument, Call):
            inner: Words = []
            words.extend([_flattened(argument, inner, buffers), 0])
            routines.append((len(words) - 1, inner))
            return Routine
        if isinstance(argument, list | tuple):
            return tuple([signature(item) for item in argument])
        if isinstance(argument, View):
            words.append(argument.address)
            buffers.append(argument.buffer)
            return argument.dtype
        if isinstance(argument, float):
            words.append(struct.unpack("q", struct.pack("d", argument))[0])
            return float
        words.append(argument if isinstance(argument, Size) else operator.index(argument))
        return int

    kernel = Kernel(call.function, signature(call.arguments), tuple(sorted(call.choices.items())))
    for position, inner in routines:
        words[position] = len(words)
        words.extend(inner)
    return kernel


def _made(make: Callable[[], Array], sources: Sequence[Array]) -> Array:
    """Releasing mapped sources at once keeps a model from being in memory twice."""
    packed = make()
    release_pages(sources)
    return packed
