"""Loop and Scan, where each carried value keeps its rank.

A carried value is an address and sizes in registers. They show the initial value at first, and then
a buffer that the end of each iteration copies the body's result to.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.plugin import attributes, bodies, dims
from ortcore_native.language import BOOL, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.slots import all_steps
from ortcore_native.lowering.stacks import Stack
from ortcore_native.lowering.steps import Repeat
from ortcore_native.lowering.tensors import Buffer, Constant, Known, Tensor, View, packed_strides

_CHANGED = "a carried value does not have the shape that its body expects"


# Takes the body's inputs, and gives its outputs.
Body: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# From an iteration's number and the carried values: whether to go on, and the body's results.
_Iteration: TypeAlias = Callable[[Size, Sequence[View]], tuple[Dim, Sequence[Tensor]]]


def lower_loop(
    p: Program, node: ir.Node, operands: Sequence[Tensor | None], lower_body: Body
) -> list[View]:
    formals = bodies(node)["body"].inputs
    limit, condition, *given = list(operands) + [None] * (2 - len(operands))
    counter_shape, flag_shape = ((1,) * len(dims(formal) or ()) for formal in formals[:2])

    def iteration(count: Size, carried: Sequence[View]) -> tuple[Dim, Sequence[Tensor]]:
        counter = Known.of(np.full(counter_shape, count, object), I64)
        flag, *results = lower_body([counter, Constant.of(np.ones(flag_shape, BOOL)), *carried])
        return _scalar(p, flag), results

    trips = None if limit is None else _scalar(p, limit)
    starts = 1 if condition is None else _scalar(p, condition)
    return _repeat(p, node, _initial(p, given, formals[2:]), iteration, trips, starts)


def lower_scan(
    p: Program, node: ir.Node, operands: Sequence[Tensor | None], lower_body: Body
) -> list[View]:
    given = attributes(node)
    states = len(operands) - given["num_scan_inputs"]

    def settings(name: str, count: int) -> list[tuple[int, int]]:
        """Each input's or output's axis, and whether it runs backward."""
        lists = (given.get(f"scan_{name}_{what}") or [0] * count for what in ("axes", "directions"))
        return list(zip(*lists, strict=True))

    scanned = []
    inputs = filter(None, operands[states:])
    for x, (axis, is_back) in zip(inputs, settings("input", len(operands) - states), strict=True):
        axis = x.axis(axis)
        order = [axis, *range(axis), *range(axis + 1, x.rank)]
        scanned.append(_directed(p.view(x).transposed(order), is_back))
    length = scanned[0].shape[0]
    for x in scanned:
        p.same(x.shape[0], length, "its inputs' lengths differ")

    def iteration(count: Size, carried: Sequence[View]) -> tuple[Dim, Sequence[Tensor]]:
        rows = [x.restrided(x.shape[1:], x.strides[1:], count * x.strides[0]) for x in scanned]
        return 1, lower_body([*carried, *rows])

    initial = _initial(p, operands[:states], bodies(node)["body"].inputs[:states])
    results = _repeat(p, node, initial, iteration, length, 1, expected=length)
    stacks, results = results[states:], results[:states]
    for x, (axis, is_back) in zip(stacks, settings("output", len(stacks)), strict=True):
        order = [*range(1, x.rank)]
        order.insert(x.axis(axis), 0)
        results.append(_directed(x, is_back).transposed(order))
    return results


def _directed(x: View, is_backward: int) -> View:
    return x.sliced(0, x.shape[0] - 1, x.shape[0], -1) if is_backward else x


def _initial(
    p: Program, given: Sequence[Tensor | None], formals: Sequence[ir.Value]
) -> dict[ir.Value, View]:
    views = [p.packed(x) for x in given if x is not None]
    if len(views) != len(formals):
        raise ValueError("a carried value has no initial value")
    for view, formal in zip(views, formals):
        _require_shape(p, view, dims(formal) or ())
    return dict(zip(formals, views))


def _repeat(
    p: Program,
    node: ir.Node,
    initial: dict[ir.Value, View],
    iteration: _Iteration,
    trips: "Dim | None",
    starts: Dim,
    expected: Dim = 0,
) -> list[View]:
    """The last carried values, then the stacks of the body's other results."""
    with p.branch() as block:
        count, goes_on = sizes.variable(block.start), sizes.variable(block.start)
        carried = [_variable(x, dims(formal) or (), block.start) for formal, x in initial.items()]
        flag, results = iteration(count, carried)
        block.results += [(count, count + 1), (goes_on, flag)]
        items = [*map(p.view, results[len(carried) :])]
        outputs = bodies(node)["body"].outputs
        stacks = [
            Stack(p, item, count, expected, tuple(size or 0 for size in dims(value) or ()))
            for item, value in zip(items, outputs[len(outputs) - len(items) :])
        ]
        kept = _kept(p, carried, results[: len(carried)])
        block.results += [pair for both in zip(carried, kept) for pair in _moves(*both)]

    entry: list[tuple[Size, Dim]] = [(count, 0), (goes_on, starts)]
    for view, first, later in zip(carried, initial.values(), kept):
        entry += _moves(view, first)
        view.buffer.either = (first.buffer,) if later is view else (first.buffer, later.buffer)
    time = p.now()
    # The same registers' values under later names, so that nothing reads them before the loop.
    last = [_variable(view, [_fixed(size) for size in view.shape], time) for view in carried]
    total = sizes.variable(time)
    moves = [(total, count), *(pair for both in zip(last, carried) for pair in _moves(*both))]
    for after, view in zip(last, carried):
        after.buffer.either = (view.buffer,)
    for stack in stacks:
        whole, more = stack.finished(expected if expected != 0 else total, time)
        last, moves, entry = [*last, whole], moves + more, entry + stack.entry
    used = (buffer for step in all_steps(block) for buffer in step.buffers)
    outer = [buffer for buffer in dict.fromkeys(used) if buffer.address.time < block.start]
    held = [view.buffer for view in (*initial.values(), *carried)] + [s.buffer for s in stacks]
    condition = goes_on if trips is None else goes_on * sizes.less(count, trips)
    p.block.steps.append(Repeat(time, node, outer + held, condition, (block,), entry, moves))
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
