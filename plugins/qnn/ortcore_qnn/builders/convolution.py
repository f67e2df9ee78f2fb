"""Convolution and pooling. QNN's are channels-last, in two or three dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_qnn.binding.network import Shape, Tensor
from ortcore_qnn.builders.movement import pad_with_constant
from ortcore_qnn.builders.table import builder, result_shape
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, Unsupported, channels_last, constant
from ortcore_qnn.lowering.quantization import bias_tensor


@dataclass(frozen=True)
class Window:
    """A sliding window, with one spatial axis made into two."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    # Before and after each axis.
    pads: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, kernel: Sequence[int], given: dict[str, Any]) -> Self:
        count = len(kernel)
        pads = given.get("pads") or (0,) * 2 * count
        if not 1 <= count <= 3 or len(pads) != 2 * count:
            raise Unsupported("QNN slides windows over one to three axes", "shape")
        strides, dilations = (given.get(name) or (1,) * count for name in ("strides", "dilations"))
        pairs = [(0, 0)] * (count == 1) + list(zip(pads[:count], pads[count:]))
        return cls(_at_least_two(kernel), _at_least_two(strides), _at_least_two(dilations), pairs)

    def spans(self, counts: Sequence[int]) -> list[int]:
        """How far that many windows reach along each axis."""
        steps = zip(counts, self.kernel, self.strides, self.dilations)
        return [(n - 1) * stride + (size - 1) * gap + 1 for n, size, stride, gap in steps]

    def padding(self, sizes: Shape, counts: Shape, auto_pad: str) -> Sequence[tuple[int, int]]:
        if not auto_pad.startswith("SAME"):
            return self.pads
        totals = [max(span - size, 0) for span, size in zip(self.spans(counts), sizes)]
        return [_shared_out(total, auto_pad) for total in totals]


def _at_least_two(sizes: Sequence[int], filler: int = 1) -> Shape:
    return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)


def _shared_out(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _image(shape: Shape) -> Shape:
    return (*shape[:2], *_at_least_two(shape[2:]))


def _slide(
    net: Net, kind: str, x: Operand, others: Sequence[Tensor], shape: Shape, **params: Any
) -> Operand:
    x = net.reshape(x, _image(x.shape))
    y = net.op(f"{kind}{x.rank - 2}d", [x, *others], _image(shape), channels_last(x.rank), **params)
    return net.reshape(y, shape)


def _filter(
    net: Net, x: Operand, w: Operand, bias: Operand | None, channels: tuple[int, int]
) -> list[Tensor]:
    """The weights, spatial axes first and then `channels`, and the bias."""
    if w.masked:
        net.require_unmasked(w)
    w = net.reshape(w, _image(w.shape))
    weights = net.tensor(w, (*range(2, w.rank), *channels))
    return [weights] if bias is None else [weights, bias_tensor(net, bias, x.tensor, weights)]


@builder("Conv")
def conv(
    net: Net, x: Operand, w: Operand, bias: Operand | None = None, *, node: ir.Node, **given: Any
) -> Operand:
    shape, group, window = result_shape(node), given["group"], Window.of(w.shape[2:], given)
    if x.shape[1] != w.shape[1] * group:
        raise Unsupported("the weights do not fit the input's channels", "shape")
    pads = window.padding(_image(x.shape)[2:], _image(shape)[2:], given["auto_pad"])
    params = {"stride": window.strides, "pad_amount": pads, "dilation": window.dilations}
    others = _filter(net, x, w, bias, (1, 0))
    if 1 < group == x.shape[1] == shape[1] and x.rank < 5:
        return _slide(net, "DepthWiseConv", x, others, shape, **params)
    return _slide(net, "Conv", x, others, shape, group=group, **params)


@builder("ConvTranspose")
def conv_transpose(
    net: Net, x: Operand, w: Operand, bias: Operand | None = None, *, node: ir.Node, **given: Any
) -> Operand:
    shape, window = result_shape(node), Window.of(w.shape[2:], given)
    if max(window.dilations) > 1:
        raise Unsupported("QNN does not dilate a transposed convolution")
    x, sizes = net.reshape(x, _image(x.shape)), _image(shape)[2:]
    starts = [before for before, _ in window.pads]
    if given["auto_pad"].startswith("SAME") or given.get("output_shape"):
        extra = _at_least_two(given.get("output_padding") or (0,) * (len(shape) - 2), 0)
        spare = zip(window.spans(x.shape[2:]), extra, sizes)
        starts = [_shared_out(max(a + b - c, 0), given["auto_pad"])[0] for a, b, c in spare]
    # The library leaves output_padding unwritten, so zeros are added to the input instead.
    missing = np.add(starts, sizes) - window.spans(x.shape[2:])
    added = np.maximum(-(-missing // window.strides), 0).tolist()
    x = pad_with_constant(net, x, [(0, 0), (0, 0), *((0, count) for count in added)], 0.0)
    ends = (window.spans(x.shape[2:]) - np.add(starts, sizes)).tolist()
    pads = list(zip(starts, ends))
    params = {"stride": window.strides, "pad_amount": pads, "group": given["group"]}
    return _slide(net, "TransposeConv", x, _filter(net, x, w, bias, (0, 1)), shape, **params)


def _pool(
    net: Net, kind: str, x: Operand, shape: Shape, given: dict[str, Any], count_pads: bool = False
) -> Operand:
    window = Window.of(given["kernel_shape"], given)
    if max(window.dilations) > 1:
        raise Unsupported("QNN does not dilate a pooling window")
    x, counts = net.reshape(x, _image(x.shape)), _image(shape)[2:]
    sizes, declared = x.shape[2:], window.padding(x.shape[2:], counts, given["auto_pad"])
    # With ceil_mode, the last window hangs over the padding.
    reach = zip(window.spans(counts), sizes, declared)
    pads = [(before, max(span - size - before, 0)) for span, size, (before, _) in reach]
    params = {"filter_size": window.kernel, "stride": window.strides}
    if kind == "PoolMax":
        return _slide(net, kind, x, [], shape, pad_amount=pads, **params)
    # Given padding, the library's average is wrong or crashes.
    x = pad_with_constant(net, x, [(0, 0), (0, 0), *pads], 0.0)
    y = _slide(net, kind, x, [], shape, pad_amount=[(0, 0)] * len(pads), **params)
    shares = _counted_shares(window, sizes, counts, declared, count_pads)
    if not shares.all():
        raise Unsupported("one of its windows lies wholly in the padding")
    return (
        y
        if (shares == 1).all()
        else a.multiply(net, y, constant(1 / shares.reshape(shape[2:]), FLOAT))
    )


def _counted_shares(
    window: Window, sizes: Shape, counts: Shape, pads: Sequence[tuple[int, int]], count_pads: bool
) -> Array:
    """For each position of the window, the part of it that an average counts."""
    shares = np.ones(())
    for axis, (before, after) in enumerate(pads):
        starts = np.arange(counts[axis]) * window.strides[axis] - before
        bounds = (-before, sizes[axis] + after) if count_pads else (0, sizes[axis])
        covered = np.clip(starts + window.kernel[axis], *bounds) - np.clip(starts, *bounds)
        shares = np.multiply.outer(shares, covered / window.kernel[axis])
    return shares


@builder("MaxPool")
def max_pool(net: Net, x: Operand, *, node: ir.Node, **given: Any) -> Operand:
    return _pool(net, "PoolMax", x, result_shape(node), given)


@builder("AveragePool")
def average_pool(net: Net, x: Operand, *, node: ir.Node, **given: Any) -> Operand:
    return _pool(net, "PoolAvg", x, result_shape(node), given, bool(given.get("count_include_pad")))


@builder("LpPool", since=2)
def lp_pool(net: Net, x: Operand, *, p: int, node: ir.Node, **given: Any) -> Operand:
    if p not in (1, 2) or given.get("ceil_mode"):
        raise Unsupported("QNN pools whole windows, with p of 1 or 2")
    terms = a.multiply(net, x, x) if p == 2 else a.elementwise(net, "Abs", x)
    mean = _pool(net, "PoolAvg", terms, result_shape(node), given, count_pads=True)
    total = a.multiply(net, mean, float(math.prod(given["kernel_shape"])))
    return a.square_root(net, total) if p == 2 else total


@builder("GlobalAveragePool", "GlobalMaxPool")
def global_pool(net: Net, x: Operand, *, node: ir.Node) -> Operand:
    return a.reduce(net, "Max" if node.op_type == "GlobalMaxPool" else "Mean", x, range(2, x.rank))
