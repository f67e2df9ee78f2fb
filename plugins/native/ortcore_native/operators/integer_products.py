"""Rows of codes times a matrix of codes: what integer matrix products and convolutions share."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, release_pages
from ortcore_native.kernels import integer_matmul, integer_packing, integer_rest, integer_windows
from ortcore_native.kernels.integer_matmul import GATHERED_OFFSET, Form, panel_columns
from ortcore_native.kernels.integer_tiles import GROUP, SCRATCH_BYTES, TASK_ROWS
from ortcore_native.kernels.integer_windows import COPIED_BYTES
from ortcore_native.language import I8, I16, I32, I64, U8, U32, DType, Value, dot
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.block_weights import tile_tasks
from ortcore_native.operators.padding import copy_with_border
from ortcore_native.operators.reductions import reduced


class Weights(NamedTuple):
    """A matrix for each group, as `integer_matmul.by_weights` reads them."""

    groups: int
    inner: Dim
    # Of one group.
    columns: Dim
    form: Form
    panels: View
    rest: list[View] | None
    zeros: View | None
    # For each column, the sum of its weights less their zero point.
    totals: Tensor

    @property
    def depth(self) -> Dim:
        return sizes.ceil_div(self.inner, self.form.step) * self.form.step

    def left_type(self, p: Program) -> DType:
        return I16 if self.form.is_wide else dot.left_type(p.target)

    def multiplier(self, p: Program) -> Call:
        types = {"left": self.left_type(p), "right": self.panels.dtype}
        return Call(integer_matmul.rows_by_panels, [self.depth], {"form": self.form, **types})


class Grid(NamedTuple):
    """Evenly spaced points in memory."""

    counts: Sequence[Dim]
    steps: Sequence[Dim]


def _moved(x: Value, *, by: int, to: DType) -> Value:
    return x.to(to) + by


def converted_codes(p: Program, x: Tensor, dtype: DType) -> Tensor:
    """Codes, or their zero point, as another type. Between uint8 and int8, all move by 128."""
    by = {(I8, U8): 128, (U8, I8): -128}.get((x.dtype, dtype), 0)
    if x.constant is not None:
        return Constant.of((x.constant.astype(I16) + by).astype(dtype))
    return x if x.dtype == dtype else p.map(_moved, x, dtype=dtype, by=by, to=dtype)


def _difference(x: Value, zero_point: Value, *, to: DType) -> Value:
    return x.to(to) - zero_point.to(to)


def centred(p: Program, x: Tensor, zero_point: Tensor, dtype: DType) -> Tensor:
    return p.map(_difference, x, zero_point, dtype=dtype, to=dtype)


def column_totals(p: Program, x: Tensor) -> Tensor:
    """Of a matrix of int16."""
    return p.reshape(reduced(p, converted_codes(p, x, I32), [0]), x.shape[1:])


def _centre(weights: Array, zero_point: Array) -> int:
    """A number near the zero point that can be taken from every weight to leave an int8."""
    if weights.dtype == I8:
        return 0
    return min(max(int(zero_point.mean()), int(weights.max()) - 127), int(weights.min()) + 128)


def _in_whole_groups(matrix: Array, groups: int, fill: int) -> Array:
    if groups == 1:
        return matrix
    parts = matrix.reshape(len(matrix), groups, -1)
    widths = (0, 0), (0, 0), (0, -parts.shape[2] % GROUP)
    return np.pad(parts, widths, constant_values=fill).reshape(len(matrix), -1)


def _chance_of_few(rows: Dim) -> float:
    if isinstance(rows, int):
        return float(rows < integer_rest.FEW_ROWS)
    # Calls with few rows are seldom those that take long.
    return 0.1


def constant_weights(
    p: Program,
    sources: Sequence[Array],
    layout: Hashable,
    arrange: Callable[[], Array],
    zero_point: Array,
    groups: int = 1,
    *,
    rows: Dim,
) -> Weights:
    """`arrange` makes the groups' matrices, side by side, from the constants `sources`.

    `layout` names what it does. The matrix must not be empty, and is not kept until it is packed.
    `rows`, the left operand's, only help to choose the form.
    """
    matrix = arrange()
    (inner, columns), centre = matrix.shape, _centre(matrix, zero_point)
    zeros = np.broadcast_to(zero_point.astype(I32).ravel(), columns)
    form, totals = Form(is_wide=True), zeros
    if not p.is_trial:
        form = integer_packing.fastest_form(matrix, centre, p.target, _chance_of_few(rows))
        totals = matrix.sum(0, I32) - np.int64(inner).astype(I32) * zeros

    @functools.cache
    def pack() -> integer_packing.Packed:
        padded = _in_whole_groups(arrange(), groups, centre)
        packed = integer_packing.packed(padded, centre, form, p.target)
        release_pages(sources)
        return packed

    def part(index: int, dtype: DType) -> View:
        key = "int8", layout, groups, centre, form, index
        return p.weights(sources, key, dtype, lambda: pack()[index])

    has_rest = dot.sums_pairs(p.target) and not form.is_wide
    panels, rest = part(0, I8), [part(1, I64), part(2, U32)] if has_rest else None
    excess = p.view(Constant.of(zeros - centre)) if (zeros != centre).any() else None
    return Weights(
        groups, inner, columns // groups, form, panels, rest, excess, Constant.of(totals)
    )


def fed_weights(p: Program, matrix: Tensor, zero_point: Tensor, groups: int = 1) -> Weights:
    """Packed on every call, as int16. The groups must divide the matrix's columns."""
    form, width = Form(is_wide=True), panel_columns(p.target)
    inner, columns = matrix.shape[0], matrix.shape[1] // groups
    depth, padded = (sizes.ceil_div(n, m) * m for n, m in ((inner, form.step), (columns, GROUP)))
    values = p.packed(centred(p, matrix, zero_point, I16))
    whole = p.new((groups, padded, depth), I16)
    split = values.restrided((groups, columns, inner), (columns, 1, matrix.shape[1]))
    copy_with_border(p, split, (0, 0, 0), Constant.of(0, I16), whole)
    # A pair of weights moves as one int32.
    pairs = depth // 2
    shape, steps = (groups * padded // width, pairs, width), (width * pairs, 1, pairs)
    panels = replace(p.packed(replace(whole, dtype=I32).restrided(shape, steps)), dtype=I16)
    return Weights(groups, inner, columns, form, panels, None, None, column_totals(p, values))


def _launcher(
    p: Program, left: View, rows: Dim, stride: Dim, gather: Call | None, w: Weights
) -> Callable[[Call], None]:
    shape, tasks = tile_tasks(rows, w.columns)
    gathered = sizes.minimum(rows, TASK_ROWS) * stride * left.dtype.itemsize if gather else 0
    spare = GATHERED_OFFSET + gathered

    def launch(epilogue: Call) -> None:
        p.launch(
            integer_matmul.by_weights,
            [left, stride, gather],
            w.depth,
            [w.panels, w.rest, w.zeros],
            shape,
            spare,
            w.multiplier(p),
            epilogue,
            tasks=w.groups * tasks,
            work=w.groups * (sizes.sealed(rows) + 8) * (w.inner + 32) * w.columns // 8,
            scratch=spare + (SCRATCH_BYTES + TASK_ROWS * w.depth if w.rest else 0),
        )

    return launch


def by_windows(
    p: Program, image: View, windows: Grid, taps: Grid, w: Weights
) -> Callable[[Call], None]:
    """The launch for a `Tiled`. `image` is packed, channels last, and of the weights' left type."""
    run = channels = image.shape[-1] // w.groups
    counts = list(taps.counts)
    for axis in reversed(range(len(counts))):
        if counts[axis] != 1 and taps.steps[axis] != run:
            break
        run, counts[axis] = run * counts[axis], 1
    arguments = [image, image.size, windows, Grid(counts, taps.steps), run, channels]
    # An odd count of cache lines, so that rows do not compete for the same sets.
    lines = sizes.ceil_div(w.depth * image.dtype.itemsize + COPIED_BYTES, 64) // 2 * 2 + 1
    stride = lines * (64 // image.dtype.itemsize)
    gather = Call(integer_windows.gather, arguments, {})
    return _launcher(p, image, math.prod(windows.counts), stride, gather, w)


def by_rows(p: Program, a: Tensor, w: Weights) -> Callable[[Call], None]:
    """The launch for a `Tiled`, for one group. `a` has the weights' left type."""
    if w.depth == w.inner:
        rows = p.rows(a)
        return _launcher(p, rows, rows.shape[0], rows.strides[0], None, w)
    windows = Grid([math.prod(a.shape[:-1])], [w.inner])
    return by_windows(p, p.packed(a), windows, Grid([1], [0]), w)


def _plus(sums: Value, offsets: Value) -> Value:
    return sums + offsets


def _less_zero(sums: Value, zero_point: Value, totals: Value) -> Value:
    return sums - zero_point.to(I32) * totals


def offset_sums(
    p: Program, sums: Tensor, zero_point: Tensor, totals: Tensor, bias: Tensor | None = None
) -> Tensor:
    """What `sums` would be with the zero point taken from the left operand, plus a bias.

    The operands broadcast to `sums`.
    """
    zero, known = zero_point.constant, totals.constant
    if zero is None or known is None or zero_point.rank:
        sums = p.map(_less_zero, sums, zero_point, totals)
    elif bias is not None and bias.constant is not None and bias.shape == totals.shape:
        bias = Constant.of(bias.constant - zero.astype(I32) * known)
    elif zero:
        sums = p.map(_plus, sums, Constant.of(-zero.astype(I32) * known))
    return sums if bias is None else p.map(_plus, sums, bias)
