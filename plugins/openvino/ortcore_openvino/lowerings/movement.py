"""Operators that reshape, cut, join and fill."""

import operator
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, checked_axes, constant, dims, input_at, static_shape
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import forbid, require
from ortcore_openvino.building.numbers import arithmetic, exact, within_32_bits
from ortcore_openvino.building.shapes import drawn_from, rearranged, shape_of
from ortcore_openvino.building.tensor import BOOL, INT, Tensor, equal, maximum, minimum, op, where
from ortcore_openvino.table import INTEGERS, TENSORS, all_of, lowers, only, ranks


def given_axes(operand: Tensor | None, attribute: Sequence[int] | None) -> list[int] | None:
    """Axes, which later versions of an operator take as an input and earlier as an attribute."""
    return operand.integers() if operand else None if attribute is None else list(attribute)


@lowers("Identity", types=TENSORS)
def identity(x: Tensor) -> Tensor:
    return x


def _check_inference(node: ir.Node) -> str | None:
    training = input_at(node, 2)
    if training is None or ((mode := constant(training)) is not None and not mode.any()):
        return None
    return "Dropout may be in training mode"


@lowers("Dropout", since=7, types=TENSORS, check=_check_inference)
def dropout(
    x: Tensor, *_: Tensor | None, version: int, ratio: float = 0.5, seed: int = 0
) -> tuple[Tensor, Tensor]:
    return x, shapes.broadcast(x.constant(1, BOOL if version >= 10 else None), shape_of(x))


@lowers("Shape", types=TENSORS)
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_of(x, range(x.rank)[start:end])


def _product(sizes: Tensor) -> Tensor:
    """The product of a vector of sizes, as a vector of one. ReduceProd would go through float."""
    if sizes.data is not None:
        return sizes.constant([sizes.data.prod()])
    result = shapes.take(sizes, [0])
    for position in range(1, sizes.dims[0] or 0):
        result = arithmetic(operator.mul, result, shapes.take(sizes, [position]))
    return result


@lowers("Size", types=TENSORS)
def size(x: Tensor) -> Tensor:
    return shapes.reshape(_product(shape_of(x)), [])


def _check_target_length(node: ir.Node) -> str | None:
    target = node.inputs[-1]
    if dims(target) is not None and static_shape(target) is None and target and target.producer():
        return "the rank of its output depends on the data"
    return None


@lowers("Reshape", since=5, types=TENSORS, check=_check_target_length)
def reshape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    result = shapes.reshape(x, target, zero_copies=not allowzero)
    if target.dims == (1,) and not target.from_shapes:
        # OpenVINO flattens without a look at the target.
        forbid(~((target < 1) | equal(target, shape_of(result))), "the sizes differ")
    return within_32_bits(result, x) if result.rank < x.rank else result


@lowers("Flatten", types=TENSORS)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axes = range(x.rank)
    sides = [_product(shape_of(x, side)) for side in (axes[:axis], axes[axis:])]
    return shapes.reshape(x, shapes.vector(*sides))


def _check_squeeze(node: ir.Node) -> str | None:
    sizes = dims(node.inputs[0])
    if input_at(node, 1) is None and "axes" not in node.attributes and None in (sizes or ()):
        return "the rank of its output depends on the data"
    return None


@lowers("Squeeze", types=TENSORS, constants=(1,), check=_check_squeeze)
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = given_axes(given, axes)
    if not chosen:
        if None in x.dims or (chosen is not None and 1 in x.dims):
            raise Unsupported("Squeeze names no axes")
        chosen = [axis for axis, size in enumerate(x.dims) if size == 1]
    return shapes.squeeze(x, *checked_axes(chosen, x.rank))


@lowers("Unsqueeze", types=TENSORS, constants=(1,))
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = given_axes(given, axes) or []
    return shapes.unsqueeze(x, *sorted(checked_axes(chosen, x.rank + len(chosen))))


@lowers("Transpose", types=TENSORS)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return shapes.transpose(x, *(range(x.rank)[::-1] if perm is None else perm))


@lowers("Concat", since=4, types=TENSORS)
def concat(*parts: Tensor, axis: int) -> Tensor:
    result = shapes.concat(parts, parts[0].axis(axis))
    return result if result.dims[axis] else within_32_bits(result, *parts)


def _not_negative(counts: Tensor) -> Tensor:
    """OpenVINO would take a negative size for a huge one."""
    if counts.bounds[0] >= 0:
        return counts
    require(counts, (0, shapes.END), "a size is negative")
    return counts if counts.source is not None else drawn_from(maximum(counts, 0), counts)


@lowers("Split", since=2, types={0: TENSORS, 1: INTEGERS})
def split(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int,
    n_outputs: int,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    if split:
        sizes = x.constant(split, INT)
    if sizes is None or sizes.dims == (0,):
        length = shape_of(x, [x.axis(axis)])
        if length.data is not None:
            each = length.constant(-(-length.data // n_outputs))
            last = length.constant(length.data - each.known() * (n_outputs - 1))
        else:
            each = (exact(length) + (n_outputs - 1)) / n_outputs
            last = length - each * (n_outputs - 1)
        sizes = shapes.vector(*[each] * (n_outputs - 1), last if num_outputs else each)
    return tuple(shapes.split(x, axis, _not_negative(sizes)))


@lowers("Slice", until=9, types=TENSORS)
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    operands = (starts, ends) if axes is None else (starts, ends, axes)
    return slice_(x, *(x.constant(operand, np.int64) for operand in operands))


@lowers("Slice", since=10, types=TENSORS, constants=(3, 4), check=ranks(1))
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    if starts.rank != 1 or ends.rank != 1:
        raise Unsupported("its starts and ends are not vectors")
    if (count := starts.dims[0]) is None and not axes:
        raise Unsupported("the number of sliced axes depends on the data")
    chosen = checked_axes(axes.integers() if axes else range(count or 0), x.rank)
    strides = steps.integers() if steps else [1] * len(chosen)
    if 0 in strides:
        raise Unsupported("a step is zero")
    if not chosen:
        return x
    if min(strides) < 0:
        # Going backwards, ONNX clamps a start that is before the front to the first element.
        backwards = x.constant(np.less(strides, 0), BOOL)
        starts = where(backwards, maximum(starts, -maximum(shape_of(x, chosen), 1)), starts)
    strides = [max(-(2**30), min(stride, 2**30)) for stride in strides]
    return drawn_from(op("Slice", x, starts, ends, strides, chosen), x)


@lowers("Expand", types=TENSORS, check=_check_target_length)
def expand(x: Tensor, target: Tensor) -> Tensor:
    if target.dims == (0,):
        return x
    result = shapes.broadcast(x, _not_negative(target))
    if target.data is None and None not in result.dims:
        # Knowing the result's shape, OpenVINO would not look at the target.
        wanted = shape_of(result, range(result.rank)[-(target.dims[0] or 0) :])
        forbid(~(equal(target, wanted) | equal(target, 1)), "the shapes do not broadcast")
    return result


def _check_fill(node: ir.Node) -> str | None:
    value = node.attributes.get_tensor("value")
    if value is not None and value.numpy().dtype.kind in "iu":
        number = value.numpy().item()
        if not -shapes.END <= number <= shapes.END:
            return f"OpenVINO holds integers in 32 bits, and the value is {number}"
    return None


@lowers("ConstantOfShape", check=all_of(_check_target_length, _check_fill))
def constant_of_shape(target: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return expand(target.constant(fill, fill.dtype), target)


@lowers("Tile", since=6, types=TENSORS, check=ranks(1))
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    if repeats.dims != (x.rank,):
        raise Unsupported("Tile needs one count for each axis")
    # OpenVINO's Tile errs with counts that come at run time, and with one channel of free size.
    repeats, sizes = _not_negative(repeats), [shape_of(x, [axis]) for axis in range(x.rank)]
    for axis, size in enumerate(sizes):
        known = None if repeats.data is None else repeats.data[[axis]]
        if known == 1:
            continue
        count = shapes.take(repeats, [axis]) if known is None else size.constant(known, np.int64)
        x = shapes.broadcast(
            shapes.unsqueeze(x, axis), shapes.vector(count, *[1] * (x.rank - axis))
        )
        sizes[axis] = arithmetic(operator.mul, size, count)
        x = shapes.reshape(x, shapes.vector(*sizes))
    return x


@lowers("Range", types=INTEGERS, constants=(2,))
def integer_range(start: Tensor, stop: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    if not step.known().all():
        raise Unsupported("the step is zero")
    start, stop, step = (shapes.reshape(exact(x), []) for x in (start, stop, step))
    end = stop
    if start.bounds[1] > stop.bounds[0] or step.known() < 0:
        # Given an end on the wrong side, OpenVINO counts as many steps the other way.
        end = (maximum if step.known() > 0 else minimum)(stop, start)
    return drawn_from(op("Range", start, end, step, output_type="i32"), start, stop)


@lowers("Range", types={ir.DataType.FLOAT}, constants=(2,))
def float_range(start: Tensor, stop: Tensor, step: Tensor, *, stash_type: int = 1) -> Tensor:
    if not step.known().all():
        raise Unsupported("the step is zero")
    start, stop, step = (shapes.reshape(x, []) for x in (start, stop, step))
    count = op("Ceiling", (stop - start) / step)
    fits = op("Abs", count) < 2**24
    forbid(~fits, "the range is too long")
    steps = shapes.count_to(maximum(where(fits, count, 0), 0).to(INT))
    return steps.to(start.dtype) * step + start


@lowers("Trilu", types=TENSORS, check=ranks(2))
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    above = shapes.positions(x, -1) - shapes.unsqueeze(shapes.positions(x, -2), 1)
    diagonal = shapes.reshape(exact(k), []) if k else 0
    keep = above >= diagonal if upper else above <= diagonal
    if x.dtype == BOOL:
        return keep & x
    x = exact(x)
    return drawn_from(where(keep, x, 0), x, x.constant(0))


@lowers("EyeLike", types=TENSORS)
def eye_like(x: Tensor, *, k: int, node: ir.Node, dtype: int = 0) -> Tensor:
    above = shapes.positions(x, 1) - shapes.unsqueeze(shapes.positions(x, 0), 1)
    return equal(above, max(-shapes.END, min(k, shapes.END)))


_BLOCK_ORDERS = {"DCR": "blocks_first", "CRD": "depth_first"}


@lowers("DepthToSpace", "SpaceToDepth", types=TENSORS, check=only(mode=tuple(_BLOCK_ORDERS)))
def move_blocks(x: Tensor, *, blocksize: int, node: ir.Node, mode: str = "DCR") -> Tensor:
    return rearranged(node.op_type, x, mode=_BLOCK_ORDERS[mode], block_size=blocksize)
