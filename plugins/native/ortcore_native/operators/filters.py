"""The operands that every kind of convolution has: its filters, groups and bias."""

from collections.abc import Sequence

from ortcore.plugin import Unsupported
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.arithmetic import add

MISFIT = "its filters do not fit its input's channels and its groups"


def kernel_of(
    p: Program, x: Tensor, w: Tensor, group: int, given: Sequence[int] | None
) -> list[int]:
    if x.rank < 3 or w.rank != x.rank or (given and len(given) != x.rank - 2):
        raise ValueError("its input and its filters do not have the same spatial axes")
    if group < 1:
        raise ValueError(f"its group is {group}")
    p.require(sizes.less(group - 1, sizes.maximum(w.shape[0], 1)), MISFIT)
    for size, wanted in zip(w.shape[2:], given or ()):
        p.same(size, wanted, "its kernel_shape is not that of its filters")
    kernel = [size for size in given or w.shape[2:] if isinstance(size, int)]
    if len(kernel) != x.rank - 2:
        raise Unsupported("the size of its kernel is not known", "shape")
    return kernel


def per_group(p: Program, total: Dim, group: int) -> Dim:
    each = total // group
    p.same(each * group, total, MISFIT)
    return each


def permuted(p: Program, x: Tensor, order: Sequence[int]) -> Tensor:
    if x.constant is not None:
        return Constant.of(x.constant.transpose(order))
    return p.view(x).transposed(order)


def biased(p: Program, y: Tensor, b: Tensor | None) -> Tensor:
    if b is None:
        return y
    if b.rank != 1:
        raise ValueError("its bias is not a vector")
    p.same(b.shape[0], y.shape[1], "it does not have a bias for each channel")
    bias, spatial = p.view(b), y.rank - 2
    return p.map(
        add, y, bias.restrided([y.shape[1], *[1] * spatial], [*bias.strides, *[0] * spatial])
    )
