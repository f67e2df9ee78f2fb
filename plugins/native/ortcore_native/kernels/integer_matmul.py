"""Products of 8-bit integers, exact on every CPU. Sums wrap around as int32 does.

The weights are int8, in panels of one tile's width. The left operand is bytes, or int16 where the
CPU's products of bytes would overflow for many of the weights. If they would for only a few, those
are left out of the panels, and their products are added one by one.
"""

from typing import NamedTuple

from ortcore_native.kernels.integer_tiles import TASK_COLUMNS, Task
from ortcore_native.language import I8, I16, I32, Builder, Pointer, Routine, Value, dot
from ortcore_native.target import Target

# The inner axis is padded to a multiple of this.
STEP = 8
# The weights that are left out are listed for each group of so many columns: the narrowest task.
GROUP = TASK_COLUMNS // 2
_PREFETCH_BYTES = 2048


class Form(NamedTuple):
    """How a matrix is multiplied."""

    # As int16.
    is_wide: bool
    # See `dot.ByteSum`.
    run: int = 1

    @property
    def depth(self) -> int:
        """The weights of one column that lie side by side."""
        return 2 if self.is_wide else 4


def panel_columns(target: Target) -> int:
    return min((4 if target.registers >= 32 else 2) * target.lanes, GROUP)


def _step(rows: list[Pointer], b: Pointer, totals: list[list[Value]], form: Form) -> None:
    """Add `STEP` products to each of the totals."""
    vectors, lanes = len(totals[0]), totals[0][0].lanes
    size = lanes * form.depth

    def weights(part: int) -> list[Value]:
        return [(b + (part * vectors + v) * size).load(size) for v in range(vectors)]

    def factor(row: Pointer, part: int) -> Value:
        return row.cast(I32)[part].splat(lanes).bits_as(row.dtype)

    if form.is_wide:
        for part in range(STEP // form.depth):
            wide = [weight.to(I16) for weight in weights(part)]
            for row, sums in zip(rows, totals):
                pair = factor(row, part)
                sums[:] = [dot.add_words(total, pair, w) for total, w in zip(sums, wide)]
        return
    for first in range(0, STEP // form.depth, form.run):
        parts = {part: weights(part) for part in range(first, first + form.run)}
        for row, sums in zip(rows, totals):
            factors = {part: factor(row, part) for part in parts}
            for v in range(vectors):
                total = dot.ByteSum(form.run, sums[v])
                for part, found in parts.items():
                    total.add(factors[part], found[v])
                sums[v] = total.total()


def _add_rest(
    k: Builder, task: Task, a: Pointer, stride: Value, starts: Pointer, entries: Pointer
) -> None:
    end = (task.column + task.columns + GROUP - 1) // GROUP
    for number in k.range(starts[task.column // GROUP], starts[end]):
        position, column, weight = (entries[3 * number + field] for field in range(3))
        factors, results = a + position, task.results + (column - task.column)
        for row in k.range(task.rows):
            results[row * TASK_COLUMNS] += factors[row * stride].to(I32) * weight.to(I32)


def by_weights(
    k: Builder,
    a: Pointer,
    stride: Value,
    depth: Value,
    weights: list[Pointer],
    shape: list[Value],
    finish: Routine,
    *,
    form: Form,
) -> None:
    """`weights` are from `integer_packing.packed`, and `depth` is the padded inner size."""
    panels, starts, entries = weights
    width, lanes = panel_columns(k.target), k.target.lanes
    is_crowded = k.target.registers < 32 and dot.sums_pairs(k.target) and not form.is_wide
    for task in (Task(k, number, shape, I32) for number in k.tasks()):
        first = a + task.row * stride
        for row, height, column in task.tiles(4 if is_crowded else 6, width):
            rows = [first + (row + r) * stride for r in range(height)]
            panel = panels.cast(I8) + (task.column + column) * depth
            zero = k.constant(0, I32, lanes)
            sums = [[k.variable(zero) for _ in range(width // lanes)] for _ in rows]
            for at in k.range(0, depth, STEP):
                for line in range(0, STEP * width, 64):
                    (panel + at * width + (_PREFETCH_BYTES + line)).prefetch()
                totals = [[total.value for total in found] for found in sums]
                _step([start + at for start in rows], panel + at * width, totals, form)
                for variables, values in zip(sums, totals):
                    for variable, value in zip(variables, values):
                        variable.value = value
            for r, variables in enumerate(sums):
                for v, variable in enumerate(variables):
                    (task.at(row, column) + (r * TASK_COLUMNS + v * lanes)).store(variable.value)
        _add_rest(k, task, first, stride, starts, entries)
        task.finish(finish)


def row_sums(k: Builder, a: Pointer, stride: Value, inner: Value, sums: Pointer) -> None:
    for row in k.tasks():
        total = k.variable(k.constant(0, I32, 16))
        for span in k.spans(inner, 16):
            total.value += (a + row * stride)[span].to(I32)
        sums[row] = total.value.sum()
