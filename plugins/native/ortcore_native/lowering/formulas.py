"""Tensors that wait to be computed, so that one kernel can do the work of several nodes."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ortcore.plugin import Chain
from ortcore_native.kernels.elementwise import (
    TASK_ELEMENTS,
    Expression,
    Operation,
    Walk,
    elementwise,
    epilogue,
    lanes_for,
)
from ortcore_native.kernels.transposing import TILE_BYTES, TILE_SIDE, transposing
from ortcore_native.language.types import bits_type
from ortcore_native.lowering import sizes
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Call, Steps
from ortcore_native.lowering.tensors import Lazy, Shape, Tensor, View, merged_axes


@dataclass(eq=False)
class Tiled(Lazy):
    """The result of a kernel that works in tiles, seen as a matrix whose rows are the last axis.

    `launch(epilogue)` adds that kernel, which passes each finished tile to the routine
    `kernels.elementwise.epilogue` and stores nothing itself. Elementwise readers then cost no pass.
    """

    launch: Callable[[Call], None]

    def write(self, p: Steps, target: View) -> None:
        if not _fuse(p, self, (), [], target):
            copy(p, p.view(self), target)


@dataclass(eq=False)
class Formula(Lazy):
    """`function(*operands, **choices)`, element by element, with the operands broadcast."""

    function: Callable[..., Any]
    operands: Sequence[Tensor]
    choices: tuple[tuple[str, Hashable], ...]
    # Why the call is declined, for a function that returns `Checked`.
    fault: str = ""

    def chain(self) -> Chain[Tensor]:
        def operands(x: Tensor) -> Sequence[Tensor] | None:
            # One that is broadcast would be computed many times over.
            is_inline = isinstance(x, Formula) and x.stored is None and x.shape == self.shape
            return x.operands if is_inline else None  # type: ignore[attr-defined]

        return Chain(self, operands)

    def write(self, p: Steps, target: View) -> None:
        chain = self.chain()
        steps = [step for step in chain.steps if isinstance(step, Formula)]
        failing = next((step for step in steps if step.fault), self)
        tiled = [x for x in chain.inputs if isinstance(x, Tiled) and x.stored is None]
        if tiled and tiled[-1].shape == self.shape and not failing.fault:
            others = [x for x in chain.inputs if x is not tiled[-1]]
            expression = expression_of([tiled[-1], *others], steps)
            if _fuse(p, tiled[-1], expression, [p.view(x) for x in others], target):
                return
        inputs = [p.view(x) for x in chain.inputs]
        with p.at(failing.node):
            _launch(p, expression_of(chain.inputs, steps), inputs, target, failing.fault)


@dataclass(eq=False)
class Reshaped(Lazy):
    """A view in a shape that strides cannot express. Its reader may get by without the copy."""

    source: View

    def write(self, p: Steps, target: View) -> None:
        if (place := target.reshaped(self.source.shape)) is not None:
            copy(p, self.source, place)
        else:
            copy(p, p.view(self), target)

    def transposed(self, order: Sequence[int]) -> "Reshaped | None":
        """Still lazy, if only the last axes move and the source has the same ones."""
        moved = self.rank - next((n for n, axis in enumerate(order) if axis != n), self.rank - 1)
        source, added = self.source, self.source.rank - self.rank
        if self.stored is not None or source.shape[-moved:] != self.shape[-moved:]:
            return None
        inner = [*range(source.rank - moved), *(axis + added for axis in order[-moved:])]
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, source=source.transposed(inner))


def expression_of(inputs: Sequence[Tensor], steps: Sequence[Formula]) -> Expression:
    positions = {x: position for position, x in enumerate([*inputs, *steps])}
    return tuple(
        Operation(s.function, tuple(positions[x] for x in s.operands), s.choices, s.dtype)
        for s in steps
    )


def copy(p: Steps, x: Tensor, target: View, *, when: Dim = 1) -> None:
    """Write `x` to `target`, broadcasting it. A lazy tensor is computed straight into it."""
    if isinstance(x, Lazy) and x.stored is None and x.shape == target.shape and when == 1:
        with p.at(x.node):
            x.write(p, target)
    else:
        _launch(p, (), [p.view(x)], target, "", when)


def walk_of(step: Dim, unbroadcast: Dim) -> Walk:
    if not isinstance(step, Size) and step in (0, 1):
        return "dense" if step else "fixed"
    return "either" if unbroadcast == 1 else "strided"


def _launch(
    p: Steps,
    expression: Expression,
    inputs: Sequence[View],
    target: View,
    fault: str,
    when: Dim = 1,
) -> None:
    if not expression and inputs[0].dtype == target.dtype:
        # A copy moves bits, so types of one size share its kernel.
        target, *inputs = (replace(x, dtype=bits_type(x.dtype)) for x in (target, *inputs))
    views = [target, *(x.broadcast_to(target.shape) for x in inputs)]
    shape, strides = merged_axes(target.shape, *(view.strides for view in views))
    while len(shape) < 2:
        shape, strides = [1, *shape], [[0 if shape else 1, *steps] for steps in strides]
    # Where an operand may or may not be broadcast along the inner axis, its step there is 0 or 1.
    inner = next(
        (n for n, size in enumerate(reversed(target.shape), 1) if size != 1), target.rank + 1
    )
    walks = [
        walk_of(steps[-1], x.strides[-inner] if inner <= x.rank else 0)
        for x, steps in zip(inputs, strides[1:])
    ]
    lanes = lanes_for(p.target, expression, tuple(x.dtype for x in inputs))
    work = target.size * (len(views) + len(expression))
    launch = functools.partial(p.launch, work=work, fault=fault, expression=expression)
    axis, turned = _turned(strides, walks)
    if turned and strides[0][-1] == 1 and (expression or inputs[0].dtype == target.dtype):
        for axes in (shape, *strides):
            axes.insert(-1, axes.pop(axis))
        walks = ["dense" if n in turned else walk for n, walk in enumerate(walks, 1)]
        tile, tasks = _tiling(shape)
        launch(
            transposing,
            shape,
            tile,
            list(zip(views, strides)),
            tasks=tasks * when,
            scratch=len(turned) * TILE_BYTES if expression else 0,
            walks=tuple(walks),
            turned=turned,
            lanes=lanes,
        )
        return
    if strides[0][-1] != 1 or _is_narrow(shape[-1], strides):
        lanes = 1
    elif "strided" in walks:
        lanes = min(lanes, p.target.lanes)
    launch(
        elementwise,
        shape,
        list(zip(views, strides)),
        tasks=sizes.ceil_div(target.size, TASK_ELEMENTS) * when,
        walks=tuple(walks),
        lanes=lanes,
    )


def _is_narrow(columns: Dim, strides: Sequence[Sequence[Dim]]) -> bool:
    """Whether rows are too short for vectors, and no call can join them into longer ones."""
    if isinstance(columns, Size) or columns >= 4:
        return False
    return any(sizes.equal(steps[-2], steps[-1] * columns) == 0 for steps in strides)


def _turned(strides: Sequence[Sequence[Dim]], walks: Sequence[Walk]) -> tuple[int, tuple[int, ...]]:
    """An outer axis along which strided inputs are dense, and their positions in `strides`."""
    for axis in range(len(strides[0]) - 1):
        strided = (n for n, walk in enumerate(walks, 1) if walk == "strided")
        if found := tuple(n for n in strided if strides[n][axis] == 1):
            return axis, found
    return 0, ()


def _tiling(shape: Sequence[Dim]) -> tuple[list[Dim], Dim]:
    """The largest tile, which is longer where the matrices are narrow, and the count of tiles."""
    *batch, rows, columns = shape
    height, width = (
        TILE_SIDE * sizes.maximum(TILE_SIDE // sizes.maximum(other, 1), 1)
        for other in (columns, rows)
    )
    count = math.prod(batch) * sizes.ceil_div(rows, height) * sizes.ceil_div(columns, width)
    return [height, width], count


def _fuse(p: Steps, x: Tiled, expression: Expression, inputs: Sequence[View], target: View) -> bool:
    """Launch `x` with the expression as its epilogue, if every operand steps as a matrix does."""
    views = [target, *(view.broadcast_to(target.shape) for view in inputs)]
    rows, row_strides = merged_axes(target.shape[:-1], *(view.strides[:-1] for view in views))
    steps = [1 if target.shape[-1] == 1 else view.strides[-1] for view in views]
    if len(rows) > 1 or steps[0] != 1 or not all(step in (0, 1) for step in steps):
        return False
    tensors = [(view, stride[0] if rows else 0) for view, stride in zip(views, row_strides)]
    walks = tuple(walk_of(step, 0) for step in steps[1:])
    choices = {"expression": expression, "walks": walks, "dtype": x.dtype}
    lanes = lanes_for(p.target, expression, (x.dtype, *(view.dtype for view in inputs)))
    with p.at(x.node):
        x.launch(Call(epilogue, [tensors], {**choices, "lanes": lanes}))
    if expression:
        p.fused["matrix multiplications with an elementwise epilogue"] += 1
    return True


def regrouped(x: Lazy, shape: Shape) -> Tensor | None:
    """`x`, still lazy, with the same last axis and other leading ones."""
    done: dict[Tensor, Tensor | None] = {}

    def visit(y: Tensor) -> Tensor | None:
        if y not in done:
            done[y] = rebuilt(y.stored if isinstance(y, Lazy) and y.stored else y)
        return done[y]

    def rebuilt(y: Tensor) -> Tensor | None:
        if y.shape != x.shape:
            return y if y.rank <= 1 else None
        if isinstance(y, Formula):
            operands = [found for operand in y.operands if (found := visit(operand)) is not None]
            is_whole = len(operands) == len(y.operands)
            return replace(y, shape=shape, operands=operands) if is_whole else None
        if isinstance(y, Tiled):
            return replace(y, shape=shape)
        return y.reshaped(shape) if isinstance(y, View) else None

    return visit(x) if x.rank and shape[-1:] == x.shape[-1:] else None
