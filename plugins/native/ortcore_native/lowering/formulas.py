"""Tensors that wait to be computed, so that one kernel can do the work of several nodes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ortcore.plugin import Chain
from ortcore_native.kernels.elementwise import (
    Expression,
    Operation,
)
from ortcore_native.lowering import lookups
from ortcore_native.lowering.epilogues import epilogue_for
from ortcore_native.lowering.mapping import launch_map
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call, Steps
from ortcore_native.lowering.tensors import Lazy, Shape, Tensor, View, merged_axes


@dataclass(eq=False)
class Tiled(Lazy):
    """The result of a kernel that works in tiles, seen as a matrix whose rows are the last axis.

    `launch(epilogue)` adds that kernel, which passes each finished tile to the routine
    `kernels.elementwise.epilogue` and stores nothing itself. Elementwise readers then cost no pass.
    An image's matrix has a row for each pixel and a column for each channel.
    """

    launch: Callable[[Call], None]

    def write(self, p: Steps, target: View) -> None:
        if not _fuse(p, self, (), [], target):
            copy(p, p.view(self), target)


@dataclass(eq=False)
class Placed(Lazy):
    """An image whose kernel can write its pixels any distance apart, as into part of a Concat.

    `launch(target, step)` adds that kernel. A pixel's channels are dense.
    """

    launch: Callable[[View, Dim], None]

    def write(self, p: Steps, target: View) -> None:
        pixels = target.channels_to_end()
        _, (steps,) = merged_axes(pixels.shape[:-1], pixels.strides[:-1])
        if len(steps) <= 1 and 1 in (pixels.shape[-1], pixels.strides[-1]):
            self.launch(target, steps[0] if steps else pixels.shape[-1])
        else:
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
        if table := _as_table(p, self):
            lookups.look_up(p, table, target)
            return
        while codes := _worth_storing(p, self):
            p.view(codes)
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
            launch_map(p, expression_of(chain.inputs, steps), inputs, target, failing.fault)


@dataclass(eq=False)
class Reshaped(Lazy):
    """A view in a shape that strides cannot express. Its reader may get by without the copy."""

    source: View

    @classmethod
    def of(cls, source: View, shape: Shape, node: Any) -> "Reshaped":
        """An image whose channels are shuffled stays channels-last."""
        spatial = len(shape) - 2
        is_shuffled = 0 < spatial < source.rank - 2 and source.shape[-spatial:] == shape[2:]
        is_image = is_shuffled and source.shape[0] == shape[0] and 1 in source.strides[1:-spatial]
        return cls(source.dtype, shape, node, source, is_image=is_image)

    def write(self, p: Steps, target: View) -> None:
        if (place := target.reshaped(self.source.shape)) is None:
            # Not in channels-last memory, which may be the very target that does not fit.
            self.is_image = False
            copy(p, p.view(self), target)
            return
        order, first = list(range(place.rank)), place.rank - self.rank + 2
        if self.is_image and target.is_channels_last:
            order = [0, *order[first:], *order[1:first]]
        copy(p, self.source.transposed(order), place.transposed(order))

    def transposed(self, order: Sequence[int]) -> "Reshaped | None":
        """Still lazy, if only the last axes move and the source has the same ones."""
        moved = self.rank - next((n for n, axis in enumerate(order) if axis != n), self.rank - 1)
        source, added = self.source, self.source.rank - self.rank
        if self.stored is not None or source.shape[-moved:] != self.shape[-moved:]:
            return None
        inner = [*range(source.rank - moved), *(axis + added for axis in order[-moved:])]
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, source=source.transposed(inner), is_image=False)


@dataclass(eq=False)
class Regrouped(Lazy):
    """A lazy tensor in another shape, which is likely to be changed back."""

    source: Tensor

    def write(self, p: Steps, target: View) -> None:
        Reshaped(self.dtype, self.shape, self.node, p.view(self.source)).write(p, target)


@dataclass(eq=False)
class Turned(Lazy):
    """The transpose of a lazy matrix, which is likely to be changed back."""

    source: Tensor

    def write(self, p: Steps, target: View) -> None:
        copy(p, p.view(self.source).transposed((1, 0)), target)


def regrouped_matrices(x: Tensor) -> View | None:
    """The view that `x` regroups the matrices of, if it has not been copied yet."""
    if isinstance(x, Reshaped) and x.stored is None and x.source.shape[-2:] == x.shape[-2:]:
        return x.source
    return None


def expression_of(inputs: Sequence[Tensor], steps: Sequence[Formula]) -> Expression:
    positions = {x: position for position, x in enumerate([*inputs, *steps])}
    return tuple(
        Operation(s.function, tuple(positions[x] for x in s.operands), s.choices, s.dtype)
        for s in steps
    )


def _as_table(p: Steps, x: Formula) -> lookups.Table | None:
    """`x` as a long formula of one tensor of bytes and of single numbers."""
    if not x.rank or not lookups.is_bytes(x):
        return None
    whole = x.chain()
    operands: dict[Tensor, Sequence[Tensor] | None]
    operands = {y: y.operands for y in whole.steps if isinstance(y, Formula)}
    for source in filter(lookups.is_bytes, [*whole.inputs, *whole.steps[:-1]]):
        chain = Chain[Tensor](x, {**operands, source: None}.get)
        numbers = [y for y in chain.inputs if y is not source]
        steps = [y for y in chain.steps if isinstance(y, Formula)]
        if source.rank and not any(y.rank for y in numbers) and not any(y.fault for y in steps):
            table = lookups.Table(expression_of([source, *numbers], steps), source, numbers)
            return table if table.is_worthwhile(p) else None
    return None


def _worth_storing(p: Steps, x: Formula) -> Formula | None:
    """A step of bytes that is quicker to store than to keep in the chain."""
    chain = x.chain()
    tiled = [y for y in chain.inputs if isinstance(y, Tiled) and y.stored is None]
    for y in reversed(chain.steps[:-1]):
        if isinstance(y, Formula) and lookups.is_bytes(y):
            # Only the last product takes the chain as its epilogue. Others would store their sums.
            own = set(tiled) & set(y.chain().inputs)
            if (own and tiled[-1] not in own) or _as_table(p, y):
                return y
    return None


def copy(p: Steps, x: Tensor, target: View, *, when: Dim = 1) -> None:
    """Write `x` to `target`, broadcasting it. A lazy tensor is computed straight into it."""
    if isinstance(x, Lazy) and x.stored is None and x.shape == target.shape and when == 1:
        with p.at(x.node):
            x.write(p, target)
    else:
        launch_map(p, (), [p.view(x)], target, "", when)


def _fuse(p: Steps, x: Tiled, expression: Expression, inputs: Sequence[View], target: View) -> bool:
    """Launch `x` with the expression as its epilogue, if every operand steps as a matrix does."""
    if (call := epilogue_for(p, x, expression, inputs, target)) is None:
        return False
    with p.at(x.node):
        x.launch(call)
    if expression:
        kind = "image operators" if x.is_image else "matrix multiplications"
        p.fused[f"{kind} with an elementwise epilogue"] += 1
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
        if isinstance(y, Lazy) and y.is_image:
            return None
        if isinstance(y, Formula):
            operands = [found for operand in y.operands if (found := visit(operand)) is not None]
            is_whole = len(operands) == len(y.operands)
            return replace(y, shape=shape, operands=operands) if is_whole else None
        if isinstance(y, Tiled):
            return replace(y, shape=shape)
        return y.reshaped(shape) if isinstance(y, View) else None

    return visit(x) if x.rank and shape[-1:] == x.shape[-1:] else None
