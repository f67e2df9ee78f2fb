"""The input of a kernel that works along an axis, and that can evaluate a formula as it reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortcore_native.kernels.elementwise import TASK_ELEMENTS, Expression, Walk
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Formula, Tiled, expression_of
from ortcore_native.lowering.mapping import walk_of
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.tensors import Shape, Tensor, View, merged_axes


class Source(NamedTuple):
    """A tensor with three axes: those before a run of its own, that run, and those after it."""

    # The expression's inputs, each with its three strides.
    operands: list[tuple[View, list[Dim]]]
    expression: Expression
    # How each input steps along the last axis, or along the run if the last is known to be 1.
    walks: tuple[Walk, ...]


def grouped(shape: Shape, first: int, end: int) -> tuple[Dim, Dim, Dim]:
    """The counts of elements before, within and after a run of axes."""
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def per_task(elements: Dim) -> Dim:
    """How many items of so many elements make a task."""
    return sizes.maximum(TASK_ELEMENTS // sizes.maximum(elements, 1), 1)


def source_of(p: Program, x: Tensor, first: int, end: int) -> Source:
    """`x` around the run of axes from `first` up to `end`."""
    if isinstance(x, Formula) and x.stored is None:
        chain = x.chain()
        steps = [step for step in chain.steps if isinstance(step, Formula)]
        # A matrix multiplication applies the formula to tiles that are still in the cache.
        has_tiles = any(isinstance(y, Tiled) and y.stored is None for y in chain.inputs)
        if not has_tiles and not any(step.fault for step in steps):
            inputs = [p.view(y) for y in chain.inputs]
            if found := _source(x.shape, first, end, inputs, expression_of(chain.inputs, steps)):
                return found
    found = _source(x.shape, first, end, [p.view(x)], ())
    found = found or _source(x.shape, first, end, [p.packed(x)], ())
    assert found is not None
    return found


def _source(
    shape: Shape, first: int, end: int, inputs: Sequence[View], expression: Expression
) -> Source | None:
    """None if an input needs more than three strides."""
    inner = 1 if math.prod(shape[end:]) == 1 else 2
    runs = slice(first), slice(first, end), slice(end, None)
    operands, walks = [], []
    for x in inputs:
        strides = x.broadcast_to(shape).strides
        merged = [merged_axes(shape[run], strides[run])[1][0] for run in runs]
        if any(len(steps) > 1 for steps in merged):
            return None
        steps = [steps[0] if steps else 0 for steps in merged]
        operands.append((x, steps))
        is_last = x.rank > 0 and shape[-1] != 1
        walks.append(walk_of(steps[inner], x.strides[-1] if is_last else 0))
    return Source(operands, expression, tuple(walks))
