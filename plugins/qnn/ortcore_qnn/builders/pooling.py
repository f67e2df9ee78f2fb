"""Pooling."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, Window
from ortcore_qnn.binding.spec import Shape
from ortcore_qnn.builders.convolution import convolve
from ortcore_qnn.builders.movement import pad_from_inside
from ortcore_qnn.builders.table import builder, result_shape
from ortcore_qnn.builders.windows import image, is_dense, slide, window_over
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, constant
from ortcore_qnn.lowering.quantization import fractions


@dataclass(frozen=True)
class Pool:
    """Windows over an image of `sizes`, with `counts` of them along each axis."""

    window: Window
    sizes: Shape
    counts: Shape

    @classmethod
    def of(cls, x: Operand, shape: Shape, given: dict[str, Any]) -> Self:
        window = window_over(x, given["kernel_shape"], given)
        sizes, counts = image(x.shape)[2:], image(shape)[2:]
        # With ceil_mode a window may be far larger than the input. What hangs over is not counted.
        axes = zip(window.kernel, sizes, window.pads, window.dilations)
        kernel = tuple(min(k, -(-(size + sum(pads)) // gap)) for k, size, pads, gap in axes)
        if kernel != window.kernel and not given.get("ceil_mode"):
            raise Unsupported("its window is larger than its padded input", "shape")
        pool = cls(replace(window, kernel=kernel), sizes, counts)
        if not pool.counted(with_pads=False).all():
            raise Unsupported("one of its windows lies wholly in the padding")
        return pool

    def needed_pads(self) -> list[tuple[int, int]]:
        """With ceil_mode, the last window may hang over the padding that the node declares."""
        reach = zip(self.window.reach(self.counts), self.sizes, self.window.pads)
        return [(before, max(span - size - before, 0)) for span, size, (before, _) in reach]

    def taps(self, axis: int) -> Array:
        """The index that each element of each window has along an axis."""
        window = self.window
        starts = np.arange(self.counts[axis]) * window.strides[axis] - window.before[axis]
        return starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]

    def counted(self, *, with_pads: bool) -> Array:
        """How many elements of each window lie in the image, or in it and its padding."""
        total = np.ones(())
        for axis, pads in enumerate(self.window.pads):
            taps, (before, after) = self.taps(axis), pads if with_pads else (0, 0)
            inside = (taps >= -before) & (taps < self.sizes[axis] + after)
            total = np.multiply.outer(total, inside.sum(1))
        return total


@builder("MaxPool")
def max_pool(net: Net, x: Operand, *, node: ir.Node, **given: Any) -> Operand:
    shape = result_shape(node)
    pool = Pool.of(x, shape, given)
    x, window = net.reshape(x, image(x.shape)), pool.window
    if is_dense(window) and x.rank == 4 and x.dtype == FLOAT:
        pads = pool.needed_pads()
        if not _takes_zero_padding(x, pads, window.kernel):
            # Repeating the edge changes no maximum.
            x, pads = pad_from_inside(net, x, [(0, 0), (0, 0), *pads], "edge"), [(0, 0)] * 2
        params = {"filter_size": window.kernel, "stride": window.strides, "pad_amount": pads}
        return slide(net, "PoolMax", x, [], shape, **params)
    for axis, size in enumerate(pool.sizes):
        taps = pool.taps(axis)
        inside = (taps >= 0) & (taps < size)
        # An element in the padding is replaced by another of the same window.
        taps = np.where(inside, taps, np.where(inside, taps, 0).max(1, keepdims=True))
        columns = (a.take(net, x, indices, 2 + axis) for indices in taps.T.tolist())
        x = functools.reduce(functools.partial(a.elementwise, net, "Maximum"), columns)
    return net.reshape(x, shape)


def _takes_zero_padding(x: Operand, pads: list[tuple[int, int]], kernel: Shape) -> bool:
    """The library may read its padding as zeros, which is harmless if no value is lower."""
    is_centred = all(max(pair) <= size // 2 for pair, size in zip(pads, kernel))
    return bool(is_centred and x.quant and x.quant.zero_points[0] == np.iinfo(x.tensor.dtype).min)


def _mean_with_zeros(net: Net, x: Operand, pool: Pool, shape: Shape) -> Operand:
    """As a convolution, because the library's average pool is often wrong, or crashes."""
    window = pool.window.with_pads(pool.needed_pads())
    if window.kernel == pool.sizes and math.prod(pool.counts) == 1 and not np.any(window.pads):
        return a.reduce(net, "Mean", x, range(2, x.rank))
    share = 1 / math.prod(window.kernel)
    weights = fractions(np.full((x.shape[1], 1, *window.kernel), share, FLOAT), like=x)
    return convolve(net, x, weights, None, window, shape)


@builder("AveragePool")
def average_pool(net: Net, x: Operand, *, node: ir.Node, **given: Any) -> Operand:
    shape = result_shape(node)
    pool = Pool.of(x, shape, given)
    y = _mean_with_zeros(net, x, pool, shape)
    counted = pool.counted(with_pads=bool(given.get("count_include_pad")))
    factors = math.prod(pool.window.kernel) / counted.reshape(shape[2:])
    return y if (factors == 1).all() else a.multiply(net, y, constant(factors, FLOAT))


@builder("LpPool", since=2)
def lp_pool(net: Net, x: Operand, *, p: int, node: ir.Node, **given: Any) -> Operand:
    if p not in (1, 2):
        raise Unsupported("QNN pools with p of 1 or 2")
    shape = result_shape(node)
    pool = Pool.of(x, shape, given)

    def summed(terms: Operand) -> Operand:
        mean = _mean_with_zeros(net, terms, pool, shape)
        return a.multiply(net, mean, float(math.prod(pool.window.kernel)))

    if p == 1:
        return summed(a.elementwise(net, "Abs", x))
    squares, unit = a.scaled_squares(net, x, range(2, x.rank))
    return a.multiply(net, a.square_root(net, summed(squares)), unit)


@builder("GlobalAveragePool", "GlobalMaxPool")
def global_pool(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    if x.rank < 2:
        raise Unsupported("its input has no axis of channels", "shape")
    return a.reduce(net, "Max" if node.op_type == "GlobalMaxPool" else "Mean", x, range(2, x.rank))
