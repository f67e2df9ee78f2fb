"""Loop, where each carried value keeps its rank and nothing is stacked.

A carried value is an address and sizes in registers. They show the initial value at first, and then
a buffer that the end of each iteration copies the body's result to.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import bodies, dims
from ortcore_native.language import BOOL, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.slots import all_steps
from ortcore_native.lowering.steps import Repeat
from ortcore_native.lowering.tensors import Buffer, Constant, Known, Tensor, View, packed_strides

_CHANGED = "a carried value does not have the shape that its body expects"


def lower_loop(
    p: Program,
    node: ir.Node,
    operands: Sequence[Tensor | None],
    lower_body: Callable[[Sequence[Tensor]], Sequence[Tensor]],
) -> list[View]:
    """The last carried values. `lower_body` takes the body's inputs, and gives its outputs."""
    formals = bodies(node)["body"].inputs
    limit, condition, *given = list(operands) + [None] * (2 - len(operands))
    trips = None if limit is None else _scalar(p, limit)
    initial = [p.packed(x) for x in given if x is not None]
    if len(initial) != len(formals) - 2:
        raise ValueError("a carried value has no initial value")
    for view, formal in zip(initial, formals[2:]):
        _require_shape(p, view, dims(formal) or ())
    starts = 1 if condition is None else _scalar(p, condition)

    with p.branch() as block:
        count, goes_on = sizes.variable(block.start), sizes.variable(block.start)
        carried = [_variable(x, dims(v) or (), block.start) for x, v in zip(initial, formals[2:])]
        counter_shape, flag_shape = ((1,) * len(dims(formal) or ()) for formal in formals[:2])
        counter = Known.of(np.full(counter_shape, count, object), I64)
        flag, *results = lower_body([counter, Constant.of(np.ones(flag_shape, BOOL)), *carried])
        block.results += [(count, count + 1), (goes_on, _scalar(p, flag))]
        kept = _kept(p, carried, results)
        block.results += [pair for both in zip(carried, kept) for pair in _moves(*both)]

    entry: list[tuple[Size, Dim]] = [(count, 0), (goes_on, starts)]
    for view, first, later in zip(carried, initial, kept):
        entry += _moves(view, first)
        view.buffer.either = (first.buffer,) if later is view else (first.buffer, later.buffer)
    time = p.now()
    # The same registers' values under later names, so that nothing reads them before the loop.
    last = [_variable(view, [_fixed(size) for size in view.shape], time) for view in carried]
    for after, view in zip(last, carried):
        after.buffer.either = (view.buffer,)
    used = (buffer for step in all_steps(block) for buffer in step.buffers)
    outer = [buffer for buffer in dict.fromkeys(used) if buffer.address.time < block.start]
    p.block.steps.append(
        Repeat(
            time,
            node,
            buffers=[*outer, *(view.buffer for view in (*initial, *carried))],
            blocks=(block,),
            condition=goes_on if trips is None else goes_on * sizes.less(count, trips),
            entry=entry,
            results=[pair for both in zip(last, carried) for pair in _moves(*both)],
        )
    )
    return last


def _scalar(p: Program, x: Tensor) -> Dim:
    (number,) = p.integers(x if isinstance(x, Known) and x.size == 1 else p.reshape(x, ()))
    return number


def _fixed(size: Dim) -> int | None:
    return None if isinstance(size, Size) else size


def _require_shape(p: Program, x: Tensor, shape: Sequence[int | None]) -> None:
    p.same(x.rank, len(shape), _CHANGED)
    for size, wanted in zip(x.shape, shape):
        if wanted is not None:
            p.same(size, wanted, _CHANGED)


def _variable(like: View, known: Sequence[int | None], time: int) -> View:
    """A packed tensor whose address and unknown sizes the loop sets."""
    shape = tuple(sizes.variable(time) if size is None else size for size in known)
    return View(like.dtype, shape, Buffer(0, sizes.variable(time)), packed_strides(shape))


def _moves(variable: View, value: View) -> list[tuple[Size, Dim]]:
    pairs = zip((variable.buffer.address, *variable.shape), (value.address, *value.shape))
    return [(target, source) for target, source in pairs if isinstance(target, Size)]


def _may_be(buffer: Buffer, others: Collection[Buffer]) -> bool:
    return buffer in others or any(_may_be(inner, others) for inner in buffer.either)


def _kept(p: Program, carried: Sequence[View], results: Sequence[Tensor]) -> list[View]:
    """The results, in the buffers that the next iteration reads."""

    def copied(x: View) -> View:
        p.copy(x, target := p.new(x.shape, x.dtype))
        return target

    # Those buffers also hold this iteration's inputs, so all reading of them must come first.
    inputs, safe = {view.buffer for view in carried}, []
    for view, result in zip(carried, map(p.view, results), strict=True):
        if result.dtype != view.dtype:
            raise ValueError("a carried value changes its type")
        _require_shape(p, result, [_fixed(size) for size in view.shape])
        is_at_risk = result is not view and _may_be(result.buffer, inputs)
        safe.append(copied(result) if is_at_risk else result)
    return [view if result is view else copied(result) for view, result in zip(carried, safe)]
