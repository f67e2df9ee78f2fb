"""Products of 8-bit integers, exact on every CPU. Sums wrap around as int32 does.

The weights are int8, in panels of one tile's width. The left operand is bytes, or int16 where the
CPU's products of bytes would overflow for many of the weights. If they would for only a few, those
are left out of the panels, and their products are added afterwards.
"""

from typing import NamedTuple

from ortcore_native.kernels.integer_rest import add_rest
from ortcore_native.kernels.integer_tiles import (
    GROUP,
    SCRATCH_BYTES,
    TASK_COLUMNS,
    TASK_ROWS,
    Product,
    Task,
    task_count,
    tiles,
)
from ortcore_native.language import (
    I16,
    I32,
    Builder,
    DType,
    Pointer,
    Routine,
    Value,
    Variable,
    dot,
    minimum,
    where,
)
from ortcore_native.target import Target

# Scratch memory has a task's results, then its rows' sums, and from here any gathered rows.
GATHERED_OFFSET = SCRATCH_BYTES + 4 * TASK_ROWS
_PREFETCH_BYTES = 2048
_TILE_ROWS, _ROW_VECTORS = 6, 8
# So much of the inner axis, for a task's columns, fills half of a first cache.
_BLOCK = 256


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

    @property
    def step(self) -> int:
        """The inner axis is padded to a multiple of this."""
        return max(8, self.depth * self.run)


def panel_columns(target: Target) -> int:
    return min((4 if target.registers >= 32 else 2) * target.lanes, GROUP)


def _factor(row: Pointer, part: int) -> Value:
    """The elements of a row that meet one word of weights, in every lane."""
    return row.cast(I32)[part].splat(row.code.target.lanes).bits_as(row.dtype)


def _tile_step(rows: list[Pointer], b: Pointer, sums: list[list[Variable]], form: Form) -> None:
    """Add `form.step` products to each of the sums."""
    vectors, size = len(sums[0]), b.code.target.lanes * form.depth
    totals = [[dot.ByteSum(form.run, total.value) for total in found] for found in sums]
    for part in range(form.step // form.depth):
        weights = [(b + (part * vectors + v) * size).load(size) for v in range(vectors)]
        weights = [weight.to(I16) for weight in weights] if form.is_wide else weights
        for row, found in zip(rows, totals):
            factor = _factor(row, part)
            for total, weight in zip(found, weights):
                total.add(factor, weight)
    for variables, found in zip(sums, totals):
        for variable, total in zip(variables, found):
            variable.value = total.total()


def _by_tiles(k: Builder, task: Product, depth: Value, form: Form) -> None:
    width, lanes = panel_columns(k.target), k.target.lanes
    for row, height, column in tiles(k, (task.rows, task.columns), _TILE_ROWS, width):
        rows = [task.a + (row + r) * task.stride for r in range(height)]
        panel, zero = task.panels + column * depth, k.constant(0, I32, lanes)
        sums = [[k.variable(zero) for _ in range(width // lanes)] for _ in rows]
        for at in k.range(0, depth, form.step):
            for line in range(0, form.step * width, 64):
                (panel + at * width + (_PREFETCH_BYTES + line)).prefetch()
            _tile_step([start + at for start in rows], panel + at * width, sums, form)
        tile = task.results + (row * TASK_COLUMNS + column)
        for r, variables in enumerate(sums):
            for v, variable in enumerate(variables):
                (tile + (r * TASK_COLUMNS + v * lanes)).store(variable.value)


def _row_step(row: Pointer, weights: list[Pointer], sums: list[Variable], form: Form) -> None:
    """Add `form.step` products to each of the sums, whose first weights these are."""
    target = row.code.target
    factors = [_factor(row, part) for part in range(form.step // form.depth)]
    for b, variable in zip(weights, sums):
        total = dot.ByteSum(form.run, variable.value)
        for part, factor in enumerate(factors):
            total.add(factor, (b + part * 4 * panel_columns(target)).load(4 * target.lanes))
        variable.value = total.total()


def _block_by_rows(
    k: Builder, task: Product, depth: Value, column: Value, vectors: int, start: Value, form: Form
) -> None:
    width, lanes = panel_columns(k.target), k.target.lanes
    end = minimum(start + _BLOCK, depth)
    places = [divmod(v * lanes, width) for v in range(vectors)]
    panels = [task.panels + (column + n * width) * depth for n in range(places[-1][0] + 1)]
    # Each row fetches its share of the next block, or of the next columns' first.
    ahead = where(end == depth, vectors * lanes * depth, end * width)
    share = ((end - start) * width // 64 + task.rows - 1) // task.rows * 64
    for row in k.range(task.rows):
        results = task.results + (row * TASK_COLUMNS + column)
        sums = [k.variable(k.constant(0, I32, lanes)) for _ in places]
        with k.when(start > 0):
            for v, variable in enumerate(sums):
                variable.value = (results + v * lanes).load(lanes)
        for line in k.range(row * share, (row + 1) * share, 64):
            for panel in panels:
                (panel + (ahead + line)).prefetch()
        for at in k.range(start, end, form.step):
            weights = [panels[n] + (at * width + 4 * offset) for n, offset in places]
            _row_step(task.a + (row * task.stride + at), weights, sums, form)
        for v, variable in enumerate(sums):
            (results + v * lanes).store(variable.value)


def _by_rows(k: Builder, task: Product, depth: Value, form: Form) -> None:
    """One row at a time, on a block of weights that stays in the first cache.

    Sums in 16 bits leave no registers for a large tile. Here weights are operands in memory, which
    takes the fewest instructions, and that decides when two threads share a core.
    """
    width, lanes = panel_columns(k.target), k.target.lanes
    most = min(_ROW_VECTORS * lanes, TASK_COLUMNS)
    for column in k.range(0, task.columns, most):
        count = (minimum(task.columns - column, most) + width - 1) // width
        for start in k.range(0, depth, _BLOCK):
            for panels in k.switch(count, range(1, most // width + 1)):
                _block_by_rows(k, task, depth, column, panels * width // lanes, start, form)


def rows_by_panels(k: Builder, depth: Value, *, form: Form, left: DType, right: DType) -> None:
    """A routine to call with a `Product`. `depth` is the padded inner size."""
    a, stride, panels, results, *shape = k.parameters
    task = Product(
        Pointer.at(a, left), stride, Pointer.at(panels, right), Pointer.at(results, I32), *shape
    )
    multiply = _by_rows if dot.sums_pairs(k.target) and not form.is_wide else _by_tiles
    multiply(k, task, depth, form)


def _sum_rows(
    k: Builder, a: Pointer, stride: Value, rows: Value, depth: Value, sums: Pointer
) -> None:
    for row in k.range(rows):
        total = k.variable(k.constant(0, I32, 8))
        for at in k.range(0, depth, 8):
            total.value += (a + (row * stride + at)).load(8).to(I32)
        sums[row] = total.value.sum()


def _subtract_zeros(k: Builder, task: Task, row_sums: Pointer, zeros: Pointer) -> None:
    for span in k.spans(task.columns, k.target.lanes):
        zero, whole = zeros[span], span._replace(present=None)
        for row in k.range(task.rows):
            (task.results + row * TASK_COLUMNS)[whole] -= zero * row_sums[row]


def by_weights(
    k: Builder,
    left: tuple[Pointer, Value, Routine | None],
    depth: Value,
    weights: tuple[Pointer, list[Pointer] | None, Pointer | None],
    shape: list[Value],
    spare: Value,
    multiply: Routine,
    finish: Routine,
) -> None:
    """The products of one or more groups, whose results lie side by side.

    Args:
        left: the rows and their stride, or with `integer_windows.gather`, the stride to give them.
        weights: the panels of `integer_packing.packed`, the weights that are left out of them, and
            a number for each column that is still to be taken from its weights.
        shape: that of one group, as a `Task` takes it.
        spare: where the scratch memory for `integer_rest` begins.
    """
    (a, stride, gather), (panels, rest, zeros) = left, weights
    columns, each = shape[1], task_count(shape)
    padded = (columns + GROUP - 1) // GROUP * GROUP
    row_sums, held = (k.scratch() + SCRATCH_BYTES).cast(I32), k.variable(-1)
    for number in k.tasks():
        group, task = number // each, Task(k, number % each, shape, I32)
        rows = (k.scratch() + GATHERED_OFFSET).cast(a.dtype) if gather else a + task.row * stride
        with k.when(held.value != group * shape[0] + task.row):
            held.value = group * shape[0] + task.row
            if gather:
                gather(rows, stride, task.row, task.rows, group)
            if zeros:
                _sum_rows(k, rows, stride, task.rows, depth, row_sums)
        first, column = group * padded + task.column, group * columns + task.column
        product = Product(
            rows, stride, panels + first * depth, task.results, task.rows, task.columns
        )
        multiply(*product)
        if rest:
            add_rest(k, product, depth, first, rest, (k.scratch() + spare).cast(I32))
        if zeros:
            _subtract_zeros(k, task, row_sums, zeros + column)
        task.finish(finish, group * columns)
