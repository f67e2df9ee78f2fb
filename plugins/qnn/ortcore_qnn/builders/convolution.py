"""Convolution."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, Window
from ortcore_qnn.binding.spec import Shape, Tensor
from ortcore_qnn.builders.movement import pad_with
from ortcore_qnn.builders.table import builder, require_per_channel, result_shape
from ortcore_qnn.builders.windows import image, is_dense, slide, window_over
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, constant
from ortcore_qnn.lowering.quantization import bias_tensor


def _filter(
    net: Net, x: Operand, w: Operand, bias: Operand | None, channels: tuple[int, int]
) -> list[Tensor]:
    """The weights, spatial axes first and then `channels`, and the bias."""
    w = net.reshape(w, image(w.shape))
    weights = net.tensor(w, (*range(2, w.rank), *channels))
    return [weights] if bias is None else [weights, bias_tensor(net, bias, x.tensor, weights)]


@builder("Conv")
def conv(
    net: Net, x: Operand, w: Operand, bias: Operand | None = None, *, node: ir.Node, **given: Any
) -> Operand:
    shape, window = result_shape(node), window_over(x, w.shape[2:], given)
    if x.shape[1] != w.shape[1] * given["group"]:
        raise Unsupported("the weights do not fit the input's channels", "shape")
    require_per_channel(shape[1], bias)
    return convolve(net, x, w, bias, window, shape)


def convolve(
    net: Net, x: Operand, w: Operand, bias: Operand | None, window: Window, shape: Shape
) -> Operand:
    if w.size == x.shape[1] == shape[1]:
        return net.reshape(_scale_channels(net, x, w, bias, window), shape)
    if _is_padded_wrongly(image(x.shape)[2:], window, shape):
        x = pad_with(net, net.reshape(x, image(x.shape)), [(0, 0), (0, 0), *window.pads], 0.0)
        window = window.unpadded()
    params = {"stride": window.strides, "pad_amount": window.pads, "dilation": window.dilations}
    others, group = _filter(net, x, w, bias, (1, 0)), x.shape[1] // max(w.shape[1], 1)
    if 1 < group == x.shape[1] == shape[1] and x.rank < 5:
        if x.quant and not math.prod(window.kernel) % 2:
            raise Unsupported("QNN's quantized depthwise convolution fails with even windows")
        return slide(net, "DepthWiseConv", x, others, shape, **params)
    return slide(net, "Conv", x, others, shape, group=group, **params)


def _is_padded_wrongly(sizes: Shape, window: Window, shape: Shape) -> bool:
    """The forms in which the library's own padding gives wrong results."""
    lies_in_padding = any(max(pair) >= span for pair, span in zip(window.pads, window.spans))
    is_lone = window.kernel == sizes and math.prod(shape[2:]) == 1
    is_dilated_row = sizes[0] == 1 and window.dilations[-1] > 1
    return lies_in_padding or is_lone or is_dilated_row


def _scale_channels(
    net: Net, x: Operand, w: Operand, bias: Operand | None, window: Window
) -> Operand:
    """A depthwise convolution with a window of one element, which the library gets wrong."""
    x = pad_with(net, net.reshape(x, image(x.shape)), [(0, 0), (0, 0), *window.pads], 0.0)
    steps = {2 + i: range(0, x.shape[2 + i], step) for i, step in enumerate(window.strides)}
    y = a.multiply(net, a.sliced(net, x, steps), a.along(net, w, 1, x.rank))
    return y if bias is None else a.add(net, y, a.along(net, bias, 1, x.rank))


@builder("ConvTranspose")
def conv_transpose(
    net: Net, x: Operand, w: Operand, bias: Operand | None = None, *, node: ir.Node, **given: Any
) -> Operand:
    shape, window, group = result_shape(node), window_over(x, w.shape[2:], given), given["group"]
    if x.rank > 4 or x.shape[1] != w.shape[0]:
        raise Unsupported("QNN transposes convolutions of one or two axes, whose channels fit")
    require_per_channel(shape[1], bias)
    if given["auto_pad"].startswith("SAME") or given.get("output_shape"):
        geometry = {name: given.get(name) for name in ("strides", "dilations", "output_padding")}
        lengths, kernel, auto_pad = x.shape[2:], w.shape[2:], given["auto_pad"]
        window = Window.transposed(lengths, kernel, auto_pad, output_shape=shape[2:], **geometry)
        window = window.with_rank(2)
    x, w, sizes = net.reshape(x, image(x.shape)), net.reshape(w, image(w.shape)), image(shape)[2:]
    spare = np.subtract(window.reach(x.shape[2:]), sizes)
    starts = window.before
    # The library's own leaves elements unwritten when it is given anything less regular.
    is_centred = spare.tolist() == [2 * start for start in starts]
    if x.quant and not (group == 1 and window.kernel == window.strides and not spare.any()):
        raise Unsupported("QNN's quantized transposed convolution is sound only without overlap")
    if is_centred and group == 1 and is_dense(window):
        params = {"stride": window.strides, "pad_amount": [(start, start) for start in starts]}
        return slide(net, "TransposeConv", x, _filter(net, x, w, bias, (0, 1)), shape, **params)
    phases = _phase_weights(w, window, group)
    y = _interleaved_phases(net, x, phases, bias, window, np.add(starts, sizes))
    kept = {2 + axis: range(start, start + sizes[axis]) for axis, start in enumerate(starts)}
    return net.reshape(a.sliced(net, y, kept), shape)


def _phase_weights(w: Operand, window: Window, group: int) -> Operand:
    """Ordinary weights with one output channel for each position within a stride."""
    weights = w.known("the weights of an irregular transposed convolution")
    (fed, made), (down, across) = w.shape[:2], window.strides
    taps = -(-np.array(window.spans) // window.strides)
    spread = np.zeros((fed, made, *(taps * window.strides)), FLOAT)
    rows, columns = (slice(0, k * gap, gap) for k, gap in zip(window.kernel, window.dilations))
    spread[:, :, rows, columns] = weights
    split = spread.reshape(group, fed // group, made, taps[0], down, taps[1], across)
    phases = split.transpose(0, 2, 4, 6, 1, 3, 5)[..., ::-1, ::-1].reshape(-1, fed // group, *taps)
    return constant(phases)


def _interleaved_phases(
    net: Net, x: Operand, w: Operand, bias: Operand | None, window: Window, reach: Array
) -> Operand:
    """A transposed convolution, uncropped and at least as large as `reach`."""
    (down, across), taps = window.strides, w.shape[2:]
    counts = np.maximum(-(-reach // window.strides), x.shape[2:]).tolist()
    pads = [(k - 1, count - size) for k, count, size in zip(taps, counts, x.shape[2:])]
    if bias is not None:
        bias = constant(np.repeat(bias.known("the bias"), down * across))
    shape = (x.shape[0], w.shape[0], *counts)
    plain = Window.of(x.shape[2:], taps).with_pads(pads)
    y = convolve(net, x, w, bias, plain, shape).transposed(0, 2, 3, 1)
    y = net.reshape(y, (*y.shape[:3], -1, down, across)).transposed(0, 1, 4, 2, 5, 3)
    y = net.reshape(y, (x.shape[0], counts[0] * down, counts[1] * across, -1))
    return y.transposed(0, 3, 1, 2)
