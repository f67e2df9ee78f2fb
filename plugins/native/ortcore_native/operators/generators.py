"""Operators that make a tensor from a description of it."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_native.kernels.counting import TASK_ELEMENTS, count_up
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I64,
    DType,
    Value,
    ceil,
    computed_in,
    where,
)
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import ANY, FLOATS, SIGNED, lowers
from ortcore_native.lowering.tensors import Constant, Known, Shape, Tensor, View
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.casts import cast, named_type
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.logic import equal

_NO_STEP = "its delta is 0"


def filled(p: Program, shape: Shape, fill: Array) -> View:
    return p.view(Constant.of(fill)).broadcast_to(shape)


def counted(p: Program, start: Dim, count: Dim, step: Dim = 1, dtype: DType = I64) -> View:
    """The vector of `count` integers from `start`. The count must not be negative."""
    result = p.new((count,), dtype)
    tasks = sizes.ceil_div(count, TASK_ELEMENTS)
    p.launch(count_up, result, start, step, count, tasks=tasks, work=count * dtype.itemsize)
    return result


@lowers("ConstantOfShape", types=SIGNED)
def constant_of_shape(p: Program, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), F32) if value is None else value
    if fill.size != 1:
        raise ValueError(f"its value must have one element, not {fill.size}")
    wanted = tuple(p.natural(size, "its shape has a negative size") for size in p.integers(shape))
    return filled(p, wanted, fill.reshape(()))


def whole_number(p: Program, x: Tensor) -> Dim:
    """The one element of a tensor of integers."""
    # Reshaping would move a known size to memory, and hide what it is.
    (number,) = p.integers(x if isinstance(x, Known) and x.size == 1 else p.reshape(x, ()))
    return number


@lowers("Range", types=SIGNED)
def integer_range(p: Program, *terms: Tensor, stash_type: int = 1) -> Tensor:
    start, limit, step = (whole_number(p, x) for x in of_one_type(*terms))
    p.require(1 - sizes.equal(step, 0), _NO_STEP)
    is_falling = sizes.less(step, 0)
    span = sizes.maximum(sizes.select(is_falling, start - limit, limit - start), 0)
    stride = sizes.select(is_falling, -step, step)
    return counted(p, start, sizes.ceil_div(span, stride), step, terms[0].dtype)


def _length(start: Value, limit: Value, step: Value) -> Checked:
    count = ceil((limit.to(F64) - start.to(F64)) / step.to(F64))
    return Checked(where(count > 0, count, 0).to(I64), (step == 0) | ~(count < 2.0**62))


@lowers("Range", types=FLOATS)
def float_range(p: Program, *terms: Tensor, stash_type: int = 1) -> Tensor:
    start, limit, step = (p.view(p.reshape(x, ())) for x in of_one_type(*terms))
    fault = f"{_NO_STEP}, or its length is not finite"
    (count,) = p.integers(p.map(_length, start, limit, step, dtype=I64, fault=fault))
    is_stashed = start.dtype in (F16, BF16) and stash_type == ir.DataType.DOUBLE
    work = F64 if is_stashed else computed_in(start.dtype)
    places = cast(p, counted(p, 0, p.natural(count, fault)), work)
    offsets = p.map(multiply, places, cast(p, step, work))
    return cast(p, p.map(add, offsets, cast(p, start, work)), start.dtype)


@lowers("EyeLike", types=ANY)
def eye_like(p: Program, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ValueError(f"its input must have rank 2, not {x.rank}")
    rows, columns = x.shape
    marked = p.reshape(counted(p, k, rows), (rows, 1))
    diagonal = p.map(equal, marked, counted(p, 0, columns), dtype=BOOL)
    return cast(p, diagonal, x.dtype if dtype is None else named_type(dtype))
