"""Operators that repeat, reorder or choose elements by their positions."""

import math

from ortcore.plugin import Unsupported
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import I64, U64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import ANY, NUMBERS, lowers
from ortcore_native.lowering.tensors import Constant, Known, Tensor
from ortcore_native.operators.casts import cast
from ortcore_native.operators.gathering import counting, gather, gather_nd


@lowers("Tile", since=6, types=ANY)
def tile(p: Program, x: Tensor, repeats: Tensor) -> Tensor:
    counts = [p.natural(count, "a repeat is negative") for count in p.integers(repeats)]
    if len(counts) != x.rank:
        raise ValueError(f"it has {len(counts)} repeats for {x.rank} axes")
    view, shape, strides = p.view(x), list[Dim](), list[Dim]()
    for count, size, stride in zip(counts, x.shape, view.strides):
        shape += [size] if count == 1 else [count, size]
        strides += [stride] if count == 1 else [0, stride]
    return p.reshape(view.restrided(shape, strides), [*map(math.prod, zip(counts, x.shape))])


def _triangle(x: Value, row: Value, column: Value, offset: Value, *, is_upper: bool) -> Value:
    diagonal = column - row
    return where(diagonal >= offset if is_upper else diagonal <= offset, x, 0)


@lowers("Trilu", types=ANY)
def trilu(p: Program, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ValueError("its input has fewer than two axes")
    offset = Constant.of(0, I64) if k is None else p.reshape(k, ())
    rows, columns = counting(p, x.shape[-2], 1), counting(p, x.shape[-1])
    return p.map(_triangle, x, rows, columns, offset, is_upper=bool(upper))


def _hot(off: Value, on: Value, index: Value, position: Value, depth: Value) -> Value:
    return where(where(index < 0, index + depth, index) == position, on, off)


@lowers("OneHot", types={0: NUMBERS, 2: ANY})
def one_hot(
    p: Program, indices: Tensor, depth: Tensor, values: Tensor, *, version: int, axis: int = -1
) -> Tensor:
    if depth.constant is not None and math.isfinite(depth.constant.item()):
        depth = Constant.of(min(max(int(depth.constant.item()), 0), 2**62), I64)
    (count,) = p.integers(cast(p, depth, I64))
    p.require(sizes.less(0, count), "its depth is not positive")
    count = p.natural(count, "its depth is not positive")
    if values.rank != 1:
        raise ValueError("its values are not a vector")
    p.same(values.size, 2, "its values are not two")
    axis = Tensor(I64, (*indices.shape, count)).axis(axis)
    chosen = p.reshape(indices, [*indices.shape[:axis], 1, *indices.shape[axis:]])
    off, on = (gather(p, values, Constant.of(position, I64)) for position in (0, 1))
    positions = counting(p, count, indices.rank - axis)
    wrap = Known.of(count if version >= 11 and indices.dtype != U64 else 0, I64)
    return p.map(_hot, off, on, cast(p, chosen, I64), positions, wrap)


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    if x.rank != 4 or blocksize < 1:
        raise ValueError("its input is not of rank 4, or its blocksize is not positive")
    if mode not in ("DCR", "CRD"):
        raise Unsupported(f"its mode is {mode!r}")


@lowers("DepthToSpace", types=ANY)
def depth_to_space(p: Program, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (n, depth, h, w), b = x.shape, blocksize
    c = depth // (b * b)
    p.same(c * b * b, depth, "its channels do not divide into blocks")
    split = [n, b, b, c, h, w] if mode == "DCR" else [n, c, b, b, h, w]
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = p.view(p.reshape(x, split)).transposed(order)
    if not x.is_channels_last:
        return p.reshape(blocks, [n, c, h * b, w * b])
    pixels = p.reshape(p.packed(blocks.channels_to_end()), [n, h * b, w * b, c])
    return p.view(pixels).channels_from_end()


@lowers("SpaceToDepth", types=ANY)
def space_to_depth(p: Program, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (n, c, height, width), b = x.shape, blocksize
    h, w = height // b, width // b
    p.same(h * b + w * b, height + width, "its image does not divide into blocks")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = p.view(p.reshape(x, [n, c, h, b, w, b])).transposed(order)
    if not x.is_channels_last:
        return p.reshape(blocks, [n, c * b * b, h, w])
    pixels = p.reshape(p.packed(blocks.transposed((0, 4, 5, 1, 2, 3))), [n, h, w, c * b * b])
    return p.view(pixels).channels_from_end()


def _reversed_step(step: Value, length: Value, steps: Value) -> Checked:
    return Checked(where(step < length, length - 1 - step, step), (length < 0) | (length > steps))


@lowers("ReverseSequence", types=ANY)
def reverse_sequence(
    p: Program, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2 or lengths.rank != 1:
        raise ValueError("its axes are not 0 and 1, or an input has the wrong rank")
    order = [batch_axis, time_axis, *range(2, x.rank)]
    sequences = p.view(x).transposed(order)
    batch, steps = sequences.shape[:2]
    sources = p.map(
        _reversed_step,
        counting(p, steps),
        p.reshape(lengths, [batch, 1]),
        Known.of(steps, I64),
        fault="a sequence length is out of range",
    )
    result = gather_nd(p, sequences, p.reshape(sources, [batch, steps, 1]), batch_dims=1)
    return p.view(result).transposed(order)
