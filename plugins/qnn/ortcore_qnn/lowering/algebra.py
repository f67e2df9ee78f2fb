"""The operations that builders compose. Each declines the values that the NPU would get wrong."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_qnn.interface import FLOAT16_MAX, INT32_MAX, LARGEST_RESULT
from ortcore_qnn.lowering.layout import USUAL_RANK
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import BOOL, FLOAT, INT, MASK, Operand, constant

Term: TypeAlias = Operand | float

SMALLEST_NORMAL = 2.0**-14
# The NPU multiplies by a divisor's reciprocal, which must be a normal float16.
_LARGEST_DIVISOR = 2.0**14
# Some integer operators go through float32.
EXACT_IN_FLOAT32 = 2**24
EXACT_IN_FLOAT16 = 2**11
# Exp of this is 0 in float16. Far below it, the library's results are garbage.
LOWEST_EXPONENT = -20.0
_LARGEST_SCORE = 512
# Beyond this, Tanh and Sigmoid are flat in float16.
_FLAT = 20
OVERFLOWS = "might overflow the NPU's 32-bit integers"
# The lowest float16 as an ordinary number, not as a mask.
LOWEST = constant(-FLOAT16_MAX).unmasked()


def elementwise(net: Net, kind: str, *terms: Term, dtype: np.dtype[Any] | None = None) -> Operand:
    """Broadcast `terms`, keeping the storage order of the largest that is not constant."""
    like = next(t.dtype for t in reversed(terms) if isinstance(t, Operand))
    operands = [t if isinstance(t, Operand) else constant(t, like) for t in terms]
    try:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError as error:
        raise Unsupported(str(error), "shape") from None
    operands = [net.reshape(x, (1,) * (len(shape) - x.rank) + x.shape) for x in operands]
    if len(shape) > USUAL_RANK:
        operands = _fewest_axes(net, operands, shape)
    order = max(operands, key=lambda x: (not x.is_constant, x.size)).order
    sizes = np.broadcast_shapes(*(x.shape for x in operands))
    return net.reshape(net.op(f"ElementWise{kind}", operands, sizes, order, dtype), shape)


def _fewest_axes(net: Net, operands: Sequence[Operand], shape: Sequence[int]) -> list[Operand]:
    """Merge the neighbouring axes that all operands broadcast alike."""
    long_axes = (axis for axis, size in enumerate(shape) if size != 1)
    runs = itertools.groupby(long_axes, lambda axis: [x.shape[axis] == 1 for x in operands])
    groups = [list(axes) for _, axes in runs]
    return [net.reshape(x, [math.prod(x.shape[i] for i in g) for g in groups]) for x in operands]


def unary(net: Net, kind: str, x: Operand, dtype: Any = None, **params: Any) -> Operand:
    if x.rank <= USUAL_RANK:
        return net.op(kind, [x], x.shape, x.order, dtype, **params)
    flat = replace(x, shape=(x.size,), order=(0,))
    return replace(unary(net, kind, flat, dtype, **params), shape=x.shape, order=x.order)


def compare(net: Net, kind: str, a: Term, b: Term) -> Operand:
    return elementwise(net, kind, a, b, dtype=BOOL)


def select(net: Net, condition: Operand, a: Term, b: Term) -> Operand:
    like = a.dtype if isinstance(a, Operand) else b.dtype if isinstance(b, Operand) else FLOAT
    a, b = (t if isinstance(t, Operand) else constant(t, like) for t in (a, b))
    return elementwise(net, "Select", condition, a, b, dtype=like)


def add(net: Net, a: Term, b: Term, kind: str = "Add") -> Operand:
    if kind == "Add" and isinstance(a, Operand) and a is b and a.dtype == FLOAT:
        # The library misreads a slice that is added to itself.
        return elementwise(net, "Multiply", a, 2)
    for term in (a, b):
        if isinstance(term, Operand) and term.dtype == INT:
            net.require(term, -(INT32_MAX // 2), INT32_MAX // 2, OVERFLOWS)
    return elementwise(net, kind, a, b)


def subtract(net: Net, a: Term, b: Term) -> Operand:
    return add(net, a, b, "Subtract")


def multiply(net: Net, a: Operand, b: Term) -> Operand:
    b = b if isinstance(b, Operand) else constant(b, a.dtype)
    if a.is_constant:
        a, b = b, a
    data = b.data if b.masked or b.dtype == INT else None
    if b.masked and data is not None and np.isfinite(data).all():
        return _mask_where_one(net, a, b)
    if _is_subnormal(b) and not a.quant:
        # Float16 would keep few of this factor's digits, or none, so it is applied in two steps.
        raised = constant(b.known("it").astype(FLOAT) / SMALLEST_NORMAL)
        if _is_subnormal(raised):
            raise Unsupported("its constant factor is too small for float16", "range")
        scaled = elementwise(net, "Multiply", a, raised)
        return elementwise(net, "Multiply", scaled, SMALLEST_NORMAL)
    if a.dtype == INT:
        root = math.isqrt(INT32_MAX) + 1
        factor = root if data is None else np.abs(data, dtype=float).max(initial=1)
        for term in (a, b) if data is None else (a,):
            net.require(term, -(INT32_MAX // factor), INT32_MAX // factor, OVERFLOWS)
    return elementwise(net, "Multiply", a, b)


def _is_subnormal(x: Operand) -> bool:
    data = x.data if x.dtype == FLOAT else None
    return data is not None and 0 < np.abs(data).max(initial=0) < SMALLEST_NORMAL


def _mask_where_one(net: Net, flags: Operand, lowest: Operand) -> Operand:
    """Transformers make a mask as (1 - attention_mask) * float32's lowest value."""
    off_flags = multiply(net, flags, subtract(net, 1.0, flags))
    net.require(off_flags, 0, 0, "has a factor that does not fit float16")
    mask = elementwise(net, "Multiply", flags, lowest.unmasked())
    net.assume(mask, -FLOAT16_MAX, FLOAT16_MAX)
    return mask.as_mask()


def divide(net: Net, a: Term, b: Operand) -> Operand:
    if b.dtype != INT:
        what = "divides by a value too small or too large for float16"
        net.require(b, SMALLEST_NORMAL, _LARGEST_DIVISOR, what, absolute=True)
        return elementwise(net, "Divide", a, b)
    require_integer_division(net, a, b)
    if not (b.is_constant and isinstance(a, Operand)):
        return elementwise(net, "Divide", a, b)
    # By a constant power of two the library shifts, which rounds a negative quotient down.
    magnitude = elementwise(net, "Divide", elementwise(net, "Abs", a), b)
    return elementwise(net, "Multiply", magnitude, sign(net, a))


def sign(net: Net, x: Operand) -> Operand:
    if x.dtype == INT:
        return elementwise(net, "Minimum", elementwise(net, "Maximum", x, -1), 1)
    return elementwise(net, "Sign", x)


def require_integer_division(net: Net, a: Term, b: Operand) -> None:
    net.require(b, 1, EXACT_IN_FLOAT32, "divides by zero or a large integer", absolute=True)
    if isinstance(a, Operand):
        net.require(a, -EXACT_IN_FLOAT32, EXACT_IN_FLOAT32, "divides a large integer")


def square_root(net: Net, x: Operand) -> Operand:
    net.require(x, 0, LARGEST_RESULT, "takes the root of a negative or overflowed value")
    return elementwise(net, "SquareRoot", x)


def scaled_squares(net: Net, x: Operand, axes: Sequence[int]) -> tuple[Operand, Operand]:
    """Squares that stay within float16, and the unit by which `x` was divided for that."""
    largest = reduce(net, "Max", elementwise(net, "Abs", x), axes)
    unit = clamp(net, largest, SMALLEST_NORMAL, _LARGEST_DIVISOR)
    scaled = elementwise(net, "Divide", x, unit)
    return multiply(net, scaled, scaled), unit


def exp(net: Net, x: Operand) -> Operand:
    net.require(x, -math.inf, math.log(LARGEST_RESULT), "overflows float16")
    return exp_of_small(net, x)


def exp_of_small(net: Net, x: Operand) -> Operand:
    """Exp of values that are known not to overflow."""
    x = x if x.quant else elementwise(net, "Maximum", x, LOWEST_EXPONENT)
    return elementwise(net, "Exp", x.unmasked())


def tanh(net: Net, x: Operand) -> Operand:
    return _unfused(net, "Tanh", x)


def sigmoid(net: Net, x: Operand) -> Operand:
    return _unfused(net, "Sigmoid", x)


def _unfused(net: Net, curve: str, x: Operand) -> Operand:
    """The clamp stops a fusion with Add or Mul, which is coarser and loses Tanh's sign."""
    return unary(net, curve, x if net.target else clamp(net, x, -_FLAT, _FLAT))


def clamp(net: Net, x: Operand, low: float, high: float) -> Operand:
    return unary(net, "ReluMinMax", x, min_value=float(low), max_value=float(high))


def minus_row_maxima(net: Net, x: Operand, maxima: Operand) -> Operand:
    """Scores minus their row's maximum, as input to an Exp, which maps any very low one to 0."""
    # So a score that has overflowed downwards does no harm, and needs no watching.
    x = elementwise(net, "Maximum", x.unmasked(), MASK)
    net.assume(x, MASK, _LARGEST_SCORE)
    return subtract(net, x, maxima.unmasked())


def require_precise_scores(net: Net, maxima: Operand) -> None:
    """`maxima` are the largest scores of the rows of a softmax. A wholly masked row fails too."""
    what = "has scores so far from 0 that float16 cannot tell them apart"
    net.require(maxima, -_LARGEST_SCORE, _LARGEST_SCORE, what)


def log_sum_exp(net: Net, shifted: Operand, axes: Sequence[int]) -> Operand:
    """log(sum(exp(shifted))), where the largest of `shifted` along `axes` is 0."""
    return log(net, reduce(net, "Sum", exp_of_small(net, shifted), axes))


def arg_extreme(net: Net, kind: str, x: Operand, axis: int) -> Operand:
    """The first position of the largest or least value, with the axis kept."""
    shape = resized(x.shape, axis, 1)
    return net.op(kind, [x], shape, x.order, INT, axis=x.position(axis), keep_dims=True)


def positions(net: Net, x: Operand, axis: int) -> Operand:
    return along(net, constant(np.arange(x.shape[axis])), axis, x.rank)


def log(net: Net, x: Operand) -> Operand:
    what = "takes the logarithm of a value that is not a positive, normal float16"
    net.require(x, SMALLEST_NORMAL, LARGEST_RESULT, what)
    return elementwise(net, "Log", x)


def cast(net: Net, x: Operand, dtype: np.dtype[Any]) -> Operand:
    """Convert between the NPU's float, integer and bool types."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        # The library's own cast rounds first, and so makes 0.3 false.
        return compare(net, "NotEqual", x, 0)
    if (x.dtype, dtype) == (FLOAT, INT):
        what = "casts a value whose whole part float16 does not hold exactly"
        net.require(x, 1 - EXACT_IN_FLOAT16, EXACT_IN_FLOAT16 - 1, what)
    elif (x.dtype, dtype) == (INT, FLOAT):
        net.require(x, -FLOAT16_MAX, FLOAT16_MAX, "casts an integer that does not fit float16")
    if (data := x.data) is not None:
        return constant(data.astype(dtype))
    return net.recoded("Cast", x, dtype, None)


def wrapped(net: Net, x: Operand, dtype: np.dtype[Any]) -> Operand:
    """An integer result, wrapped around as the ONNX type `dtype` would have."""
    if dtype.kind == "u" and dtype.itemsize > 2:
        net.require(x, 0, INT32_MAX, "wraps an unsigned integer past 31 bits")
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return x
    lowest, count = np.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
    net.require(x, -EXACT_IN_FLOAT32, EXACT_IN_FLOAT32, OVERFLOWS)
    if not lowest:
        return elementwise(net, "Mod", x, count)
    shifted = elementwise(net, "Mod", elementwise(net, "Subtract", x, lowest), count)
    return elementwise(net, "Add", shifted, lowest)


def reduce(net: Net, kind: str, x: Operand, axes: Sequence[int], keep: bool = True) -> Operand:
    axes = sorted({x.axis(axis) for axis in axes})
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if (count := math.prod(x.shape[axis] for axis in axes)) > 1 and x.rank > USUAL_RANK:
        # With five axes the library is wrong for integers, or crashes.
        rows = x.transposed(*(axis for axis in range(x.rank) if axis not in axes), *axes)
        x = net.reshape(reduce(net, kind, net.reshape(rows, (-1, count)), [1]), shape)
    elif count > 1:
        if kind == "Sum" and x.dtype == INT:
            net.require(x, -(EXACT_IN_FLOAT32 // count), EXACT_IN_FLOAT32 // count, OVERFLOWS)
        stored = sorted(map(x.position, axes))
        x = net.op(f"Reduce{kind}", [x], shape, x.order, axes=stored, keep_dims=True)
    return x if keep else net.reshape(x, [s for axis, s in enumerate(shape) if axis not in axes])


def concat(net: Net, parts: Sequence[Operand], axis: int) -> Operand:
    axis = parts[0].axis(axis)
    parts = [part for part in parts if part.size] or parts
    if len(parts) == 1:
        return parts[0]
    lead = max(parts, key=lambda x: (not x.is_constant, x.size))
    shape = resized(lead.shape, axis, sum(part.shape[axis] for part in parts))
    if lead.rank == 4 and lead.position(axis) == 1:
        # The library misreads rows that were joined as an image's, when it next convolves them.
        outer = lead.shape[lead.order[0]]
        flat = [net.reshape(x.transposed(*lead.order), (outer, -1)) for x in parts]
        joined = net.reshape(concat(net, flat, 1), lead.stored(shape))
        return joined.transposed(*map(lead.position, range(4)))
    return net.op("Concat", parts, shape, lead.order, axis=lead.position(axis))


def sliced(net: Net, x: Operand, ranges: dict[int, range]) -> Operand:
    """`ranges` has the indices to keep, for the axes that are cut."""
    kept = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    if all(indices == range(size) for indices, size in zip(kept, x.shape)):
        return x
    if not all(kept):
        return constant(np.empty(list(map(len, kept)), x.dtype))
    if (data := x.data) is not None and not x.quant:
        return constant(data[np.ix_(*kept)])
    rows = [
        (r[0], r[-1] + np.sign(r.step), r.step if len(r) > 1 else np.sign(r.step)) for r in kept
    ]
    shape = list(map(len, kept))
    return net.op("StridedSlice", [x], shape, x.order, ranges=np.array(x.stored(rows), INT))


def take(net: Net, x: Operand, indices: Sequence[int], axis: int) -> Operand:
    return gather(net, x, constant(indices, INT), axis)


def gather(net: Net, x: Operand, indices: Operand, axis: int) -> Operand:
    """Gather along one axis by a vector of valid indices, keeping the storage order of `x`."""
    if x.quant and x.position(axis):
        raise Unsupported("QNN gathers quantized values rightly only along their first axis")
    shape, stored = resized(x.shape, axis, indices.size), np.int32(x.position(axis))
    return net.op("Gather", [x, net.tensor(indices)], shape, x.order, axis=stored)


def broadcast(net: Net, x: Operand, shape: Sequence[int]) -> Operand:
    x = net.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return tile(net, x, [new if old == 1 else 1 for old, new in zip(x.shape, shape)])


def tile(net: Net, x: Operand, multiples: Sequence[int]) -> Operand:
    if all(multiple == 1 for multiple in multiples):
        return x
    if x.shape[last := x.order[-1]] == 1 < multiples[last]:
        # The library's next multiplication would be wrong.
        others = tile(net, x, resized(multiples, last, 1))
        return take(net, others, [0] * multiples[last], last)
    shape = [size * multiple for size, multiple in zip(x.shape, multiples)]
    return net.op("Tile", [x], shape, x.order, multiples=x.stored(multiples))


def along(net: Net, vector: Operand, axis: int, rank: int) -> Operand:
    """A vector, shaped to broadcast along one axis."""
    return net.reshape(vector, resized((1,) * rank, axis, vector.size))


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def axis_last(x: Operand, axis: int) -> tuple[int, ...]:
    """The order nearest to that of `x` in which `axis` is stored last."""
    return (*(other for other in x.order if other != x.axis(axis)), x.axis(axis))
