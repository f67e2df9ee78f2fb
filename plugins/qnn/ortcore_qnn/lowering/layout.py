"""Planning reshapes and transposes, and applying them to constants."""

import math
from dataclasses import replace

from ortcore.plugin import Unsupported
from ortcore_qnn.binding.spec import Shape, Tensor
from ortcore_qnn.lowering.operand import Operand, Order

# Some operators stop at the first, and none goes past the second.
USUAL_RANK, MAX_RANK = 4, 5


def moves_elements(shape: Shape, perm: Order) -> bool:
    """Whether a transpose is more than a reshape."""
    long_axes = [axis for axis in perm if shape[axis] != 1]
    return long_axes != sorted(long_axes)


def merged(shape: Shape, perm: Order) -> tuple[Shape, Order]:
    """The same transpose at the lowest rank: axes that stay neighbours become one."""
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (long_axes.index(axis) for axis in perm if shape[axis] != 1):
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sources = sorted(runs)
    sizes = tuple(math.prod(shape[long_axes[axis]] for axis in run) for run in sources)
    return sizes, tuple(map(sources.index, runs))


def order_after_reshape(x: Operand, shape: Shape) -> Order | None:
    """How the elements of `x`, unmoved, are stored under `shape`. None if they must move."""
    if not moves_elements(x.shape, x.order):
        return tuple(range(len(shape)))
    old, new = ([axis for axis, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    if [x.shape[axis] for axis in old] != [shape[axis] for axis in new]:
        return None
    added = [axis for axis in range(len(shape)) if axis not in new]
    return (*added, *(new[old.index(axis)] for axis in x.order if axis in old))


def reshaped_constant(tensor: Tensor, shape: Shape) -> Tensor:
    assert tensor.data is not None
    quant = tensor.quant
    if quant and quant.axis is not None:
        before, count = math.prod(tensor.shape[: quant.axis]), tensor.shape[quant.axis]
        axes = [
            i for i, size in enumerate(shape) if (math.prod(shape[:i]), size) == (before, count)
        ]
        if not axes:
            raise Unsupported("the axis of per-channel quantization would be split or merged")
        quant = replace(quant, axis=axes[0])
    return Tensor(tensor.dtype, shape, quant, tensor.data.reshape(shape))


def transposed_constant(tensor: Tensor, perm: Order) -> Tensor:
    assert tensor.data is not None
    quant, data = tensor.quant, tensor.data.transpose(perm)
    if quant and quant.axis is not None:
        quant = replace(quant, axis=perm.index(quant.axis))
    return Tensor(tensor.dtype, data.shape, quant, data)
