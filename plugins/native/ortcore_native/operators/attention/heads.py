"""Tensors of [batch, heads, length, size], and the integers that go with them."""

from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_native.kernels.attention.cache import find_extremes
from ortcore_native.kernels.attention.rotary import count_by
from ortcore_native.language import F32, I64, Value, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import FLOATS
from ortcore_native.lowering.tensors import Known, Shape, Tensor, View

# The kernels compute in float32.
TYPES = FLOATS - {ir.DataType.DOUBLE}
SWAP_HEADS_AND_LENGTH = 0, 2, 1, 3


def strided(x: View) -> list[Any]:
    """As a kernel takes a tensor: its address, then its strides."""
    return [x, *x.strides]


def dense(p: Program, x: Tensor) -> View:
    """`x` in memory, with a stride of one along its last axis."""
    view = p.view(x)
    return view if 1 in (view.strides[-1], view.shape[-1]) else p.packed(view)


def check_shape(p: Program, name: str, x: Tensor, *shape: "Dim | None") -> None:
    """None stands for any size."""
    if x.rank != len(shape):
        raise ValueError(f"{name} has rank {x.rank}, and must have {len(shape)}")
    for size, wanted in zip(x.shape, shape):
        if wanted is not None:
            p.same(size, wanted, f"the shape of {name} does not fit the other inputs")


def check_floats(*tensors: Tensor) -> None:
    for x in tensors:
        if computed_in(x.dtype) != F32:
            raise Unsupported(f"it computes in float32, and has an input of {x.dtype}", "type")


def broadcast_to(p: Program, name: str, x: Tensor, shape: Shape) -> View:
    if x.rank > len(shape):
        raise ValueError(f"{name} has more than {len(shape)} axes")
    for size, wanted in zip(reversed(x.shape), reversed(shape)):
        fits = sizes.either(sizes.equal(size, 1), sizes.equal(size, wanted))
        p.require(fits, f"{name} does not broadcast to the other inputs")
    return p.view(x).broadcast_to(shape)


def split_heads(p: Program, name: str, x: Tensor, heads: "Dim | None") -> View:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    check_shape(p, name, x, None, None, None)
    if heads is None:
        raise ValueError(f"it does not say how many heads {name} has")
    p.require(sizes.less(0, heads), f"{name} has no heads")
    view = dense(p, x)
    (batch, length, width), (batch_stride, stride, _) = view.shape, view.strides
    size = width // heads
    p.same(size * heads, width, f"{name} is not a whole number of heads")
    return view.restrided((batch, heads, length, size), (batch_stride, size, stride, 1))


def merge_heads(p: Program, x: View) -> Tensor:
    """`x` must come from `new_heads`."""
    batch, heads, length, size = x.shape
    shape = batch, length, heads * size
    return View(x.dtype, shape, x.buffer, (x.strides[0], x.strides[2], 1), is_whole=True)


def new_heads(p: Program, shape: Shape, like: Tensor) -> View:
    """Laid out as [batch, length, heads, size], so that merging the heads moves nothing."""
    stored = p.new([shape[axis] for axis in SWAP_HEADS_AND_LENGTH], like.dtype)
    return stored.transposed(SWAP_HEADS_AND_LENGTH)


def as_int64(p: Program, x: Tensor) -> View:
    if x.dtype.kind != "i":
        raise ValueError(f"it takes lengths or positions from a tensor of {x.dtype}")
    return p.once(
        (as_int64, x), lambda: p.view(p.map(_to_int64, x, dtype=I64) if x.dtype != I64 else x)
    )


def _to_int64(x: Value) -> Value:
    return x.to(I64)


def for_every_batch(p: Program, number: Dim) -> View:
    """A vector, of any length, that holds `number` throughout."""
    view = p.once((for_every_batch, number), lambda: p.view(Known.of([number], I64)))
    return view.restrided((1,), (0,))


def multiples(p: Program, count: Dim, step: Dim = 1) -> View:
    result = p.new((count,), I64)
    p.launch(count_by, result, count, step, tasks=1, work=0)
    return result


def extremes(p: Program, x: Tensor) -> list[Dim]:
    """The least and the greatest integer, so that the driver can check them before any write."""

    def find() -> list[Dim]:
        result = p.new((2,), I64)
        p.launch(find_extremes, p.packed(x), x.size, result, tasks=1, work=0)
        return p.integers(result)

    return p.once((extremes, x), find)
