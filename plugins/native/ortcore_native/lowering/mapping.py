"""Choosing the kernel, and its tasks, that takes tensors in memory through an expression."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ortcore_native.kernels.elementwise import (
    TASK_ELEMENTS,
    Expression,
    Walk,
    elementwise,
    lanes_for,
)
from ortcore_native.kernels.transposing import MAX_CHANNELS, TILE_BYTES, TILE_SIDE, transposing
from ortcore_native.language.types import bits_type
from ortcore_native.lowering import sizes
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Call, Pointwise, Steps
from ortcore_native.lowering.tensors import View, merged_axes


class _Layout(NamedTuple):
    """Two axes or more. The views and their strides are the target's and then the inputs'."""

    shape: list[Dim]
    views: list[View]
    strides: list[list[Dim]]
    # Of the inputs.
    walks: tuple[Walk, ...]


class _Plan(NamedTuple):
    call: Call
    tasks: Dim
    scratch: int = 0


def walk_of(step: Dim, unbroadcast: Dim) -> Walk:
    if not isinstance(step, Size) and step in (0, 1):
        return "dense" if step else "fixed"
    return "either" if unbroadcast == 1 else "strided"


def launch_map(
    p: Steps,
    expression: Expression,
    inputs: Sequence[View],
    target: View,
    fault: str,
    when: Dim = 1,
) -> None:
    """With no expression, it copies the one input."""
    if not expression and inputs[0].dtype == target.dtype:
        # A copy moves bits, so types of one size share its kernel.
        target, *inputs = (replace(x, dtype=bits_type(x.dtype)) for x in (target, *inputs))
    if target.is_channels_last:
        target, *inputs = (_with_rank(x, target.rank).channels_to_end() for x in (target, *inputs))
    layout = _layout(inputs, target)
    lanes = lanes_for(p.target, expression, tuple(x.dtype for x in inputs))
    call, tasks, scratch = _by_tiles(layout, expression, lanes) or _by_rows(p, layout, lanes)
    call = call._replace(choices={"expression": expression, **call.choices})
    step = p.launch(
        call.function,
        *call.arguments,
        tasks=tasks * when,
        work=target.size * (len(layout.views) + len(expression)),
        scratch=scratch,
        fault=fault,
        **call.choices,
    )
    if call.function is elementwise and when == 1 and not fault:
        step.pointwise = Pointwise(call, target, layout.views[1:])


def _with_rank(x: View, rank: int) -> View:
    added = rank - x.rank
    return x.restrided([*[1] * added, *x.shape], [*[0] * added, *x.strides])


def _layout(inputs: Sequence[View], target: View) -> _Layout:
    views = [target, *(x.broadcast_to(target.shape) for x in inputs)]
    shape, strides = merged_axes(target.shape, *(view.strides for view in views))
    while len(shape) < 2:
        shape, strides = [1, *shape], [[0 if shape else 1, *steps] for steps in strides]
    # Where an operand may or may not be broadcast along the inner axis, its step there is 0 or 1.
    inner = max((axis for axis in range(-target.rank, 0) if target.shape[axis] != 1), default=-1)
    walks = tuple(
        walk_of(steps[-1], x.strides[inner] if x.rank >= -inner else 0)
        for x, steps in zip(inputs, strides[1:])
    )
    return _Layout(shape, views, strides, walks)


def _by_rows(p: Steps, layout: _Layout, lanes: int) -> _Plan:
    shape, views, strides, walks = layout
    if strides[0][-1] != 1 or _is_narrow(shape[-1], strides):
        lanes = 1
    elif "strided" in walks:
        lanes = min(lanes, p.target.lanes)
    call = Call(elementwise, [shape, list(zip(views, strides))], {"walks": walks, "lanes": lanes})
    return _Plan(call, sizes.ceil_div(views[0].size, TASK_ELEMENTS))


def _is_narrow(columns: Dim, strides: Sequence[Sequence[Dim]]) -> bool:
    """Whether rows are too short for vectors, and no call can join them into longer ones."""
    if isinstance(columns, Size) or columns >= 4:
        return False
    return any(sizes.equal(steps[-2], steps[-1] * columns) == 0 for steps in strides)


def _by_tiles(layout: _Layout, expression: Expression, lanes: int) -> _Plan | None:
    """If some input is dense along another axis than the target."""
    axis, turned = _turned(layout)
    only_converts = not expression and layout.views[0].dtype != layout.views[1].dtype
    if not turned or layout.strides[0][-1] != 1 or only_converts:
        return None
    order = [*range(axis), *range(axis + 1, len(layout.shape) - 1), axis, -1]
    shape, *strides = ([axes[n] for n in order] for axes in (layout.shape, *layout.strides))
    *batch, rows, columns = shape
    # A tile is longer where the matrices are narrow.
    height, width = (
        TILE_SIDE * sizes.maximum(TILE_SIDE // sizes.maximum(other, 1), 1)
        for other in (columns, rows)
    )
    walks = tuple("dense" if n in turned else walk for n, walk in enumerate(layout.walks, 1))
    arguments = [shape, [height, width], list(zip(layout.views, strides))]
    splits = _channels(rows, [strides[n][-1] for n in turned])
    joins = _channels(columns, [strides[0][-2]])
    choices = {"walks": walks, "turned": turned, "lanes": lanes, "splits": splits, "joins": joins}
    return _Plan(
        Call(transposing, arguments, choices),
        tasks=math.prod(batch) * sizes.ceil_div(rows, height) * sizes.ceil_div(columns, width),
        scratch=len(turned) * TILE_BYTES if expression else 0,
    )


def _channels(count: Dim, steps: Sequence[Dim]) -> int:
    """`count`, if pixels of so few channels follow each other at these steps, or else zero."""
    if isinstance(count, int) and 1 < count <= MAX_CHANNELS:
        return count if all(step == count for step in steps) else 0
    return 0


def _turned(layout: _Layout) -> tuple[int, tuple[int, ...]]:
    """An outer axis along which strided inputs are dense, and their positions among the views."""
    strided = [n for n, walk in enumerate(layout.walks, 1) if walk == "strided"]
    for axis in range(len(layout.shape) - 1):
        if found := tuple(n for n in strided if layout.strides[n][axis] == 1):
            return axis, found
    return 0, ()
