"""Launching `kernels.products`: how a product by packed weights is split into tasks."""

from typing import NamedTuple

from ortcore_native.kernels import blocks, products
from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, TASK_ROWS, Density, Tile
from ortcore_native.language import DType, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.epilogues import epilogue_rows
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.tensors import View

# With many rows and one block, a task is as wide as so many weights, which fit a second cache.
_TASK_WEIGHTS, _WIDEST_TASK, _MANY_ROWS = 2**15, 512, 4 * TASK_ROWS
# The epilogue takes about so many results at once, while they are in the first cache.
_PIECE = 1024
# A task's rows of more bytes than this would crowd the second cache if they were fetched early.
_LONGEST_FETCHED = 2048
# Fewer rows than this are not worth a task more.
_FEW_ROWS = 24


class Left(NamedTuple):
    """The left operand, as `products.by_panels` finds it."""

    locate: Call
    dtype: DType
    rows: Dim
    # The runs of a row, and the elements of each.
    runs: Dim
    run: Dim
    # The elements between two rows, mostly.
    step: Dim = 0
    # The elements between two groups' rows.
    channels: Dim = 0
    # The bytes that `locate` needs after the table.
    scratch: Dim = 0
    # Whether that starts with the padding's zeros, and the weights are known to be finite.
    skips: bool = False

    @classmethod
    def of(cls, matrix: View) -> "Left":
        locate = Call(products.matrix_rows, [matrix, matrix.strides[0]], {})
        return cls(locate, matrix.dtype, matrix.shape[0], 1, matrix.shape[1], matrix.strides[0])


def work_of(rows: Dim, inner: Dim, columns: Dim) -> Dim:
    return (sizes.sealed(rows) + 8) * inner * columns // 4


def multipliers(
    run: "Dim | None", stride: Dim, columns: Dim, dtype: DType, stored: DType, tile: Tile
) -> list[Call]:
    """For `blocks.Block.multiply`, in a product of so many columns."""
    rest = sizes.ceil_div(columns, tile.lanes) % tile.vectors
    if tile.vectors == 2 and rest == 1 and sizes.at_most(tile.columns + 1, columns % TASK_COLUMNS):
        rest = 3  # A tile of one vector would wait on its loads.
    rests = tuple(n for n in ([rest] if isinstance(rest, int) else range(tile.vectors)) if n)
    arguments, choices = [run, stride, rest], {"dtype": dtype, "stored": stored, "tile": tile}
    last = Call(blocks.last_vectors, arguments, {**choices, "rests": rests})
    return [Call(blocks.whole_panels, arguments, choices), last]


def row_parts(rows: Dim, most: Dim, across: Dim) -> Dim:
    """Parts of at `most` so many rows. An even count of tasks keeps two threads equally busy."""
    parts = sizes.ceil_div(rows, most)
    is_uneven = parts % 2 * sizes.either(sizes.less(1, parts), across % 2)
    return sizes.sealed(parts + is_uneven * sizes.less(_FEW_ROWS - 1, rows), is_natural=True)


def _even_width(columns: int, widest: int) -> int:
    units = -(-columns // TASK_COLUMNS)
    parts = -(-units // max(widest // TASK_COLUMNS, 1))
    return -(-units // parts) * TASK_COLUMNS


def _task_shape(rows: Dim, inner: Dim, columns: Dim, groups: int) -> tuple[int, Dim, int, int]:
    """A task's groups and columns, the most columns that it has in all, and a piece's rows."""
    if isinstance(inner, Size) or isinstance(columns, Size) or not inner * columns:
        return 1, TASK_COLUMNS, TASK_COLUMNS, TASK_ROWS
    if groups > 1 and columns <= TASK_COLUMNS:
        members = min(groups, TASK_COLUMNS // columns)
        return members, TASK_COLUMNS, members * columns, TASK_ROWS
    if inner > DEPTH:
        return 1, TASK_COLUMNS, TASK_COLUMNS, TASK_ROWS
    wide = _even_width(columns, min(_TASK_WEIGHTS // inner, _WIDEST_TASK))
    piece = min(max(_PIECE // min(wide, columns) // 12, 1) * 12, TASK_ROWS)
    width = sizes.select(sizes.less(rows, _MANY_ROWS), TASK_COLUMNS, wide)
    return 1, width, min(wide, columns), piece


def _streams(left: Left, weights: Dim, epilogue: Call) -> list[list[Dim]]:
    """What `by_panels` is to fetch. A shallow product waits on its rows, not on its `weights`."""
    found: list[tuple[Dim, Dim]] = [(0, left.step * left.dtype.itemsize)]
    found += [(view.address, step * view.dtype.itemsize) for view, step in epilogue_rows(epilogue)]
    short = [(at, n) for at, n in found if isinstance(n, int) and 0 < n <= _LONGEST_FETCHED]
    first, second, *_ = *sorted(short, key=lambda pair: -pair[1]), (0, 0), (0, 0)
    is_long = 1 - sizes.less(left.rows, _MANY_ROWS)
    stay = sizes.less(weights, 2 * _TASK_WEIGHTS)
    return [[second[0], second[1] * is_long * stay], [first[0], first[1] * is_long]]


def density_of(matrices: View) -> Density:
    if matrices.strides[-1] == 1:
        return "rows"
    return "columns" if matrices.strides[-2] == 1 and matrices.dtype.itemsize == 4 else "neither"


def packed_panels(p: Program, matrices: View, tile: Tile, *, when: Dim = 1) -> View:
    """Right operands, [groups, inner, columns], that are not constants, for `launch_product`."""
    groups, inner, columns = matrices.shape
    panels = groups * sizes.ceil_div(columns, tile.columns) * when
    packed = p.new([panels, inner, tile.columns], computed_in(matrices.dtype))
    height, width = products.patch_shape(density_of(matrices))
    p.launch(
        products.pack_panels,
        matrices,
        matrices.strides,
        packed,
        [inner, columns],
        tasks=groups * sizes.ceil_div(inner, height) * sizes.ceil_div(columns, width) * when,
        work=8 * packed.size,
        tile=tile,
        dense_along=density_of(matrices),
    )
    return packed


def launch_product(
    p: Program,
    left: Left,
    weights: View,
    tile: Tile,
    groups: int,
    columns: Dim,
    epilogue: Call,
    *,
    when: Dim = 1,
) -> None:
    """`columns` are one group's."""
    rows, inner = left.rows, left.runs * left.run
    task_groups, task_columns, widest, piece = _task_shape(rows, inner, columns, groups)
    across = -(-groups // task_groups) * sizes.ceil_div(columns, task_columns)
    down = row_parts(rows, TASK_ROWS, across)
    # A group's last vector may overrun it.
    stride = -(-(widest + (task_groups > 1) * tile.lanes) // tile.lanes) * tile.lanes
    room = (piece + tile.rows) * stride
    run = None if left.runs == 1 else sizes.maximum(left.run, 1)
    p.launch(
        products.by_panels,
        weights,
        [groups, rows, inner, columns],
        [down, task_groups, task_columns, piece, stride, room],
        left.runs,
        left.channels,
        left.skips,
        _streams(left, groups * inner * columns, epilogue),
        left.locate,
        multipliers(run, stride, columns, left.dtype, weights.dtype, tile),
        epilogue,
        tasks=down * across * when,
        work=groups * (work_of(rows, inner, columns) + 4 * sizes.sealed(rows) * columns),
        scratch=room * left.dtype.itemsize + 8 * blocks.TABLE_ROWS * left.runs + left.scratch,
        dtype=left.dtype,
        tile=tile,
    )
