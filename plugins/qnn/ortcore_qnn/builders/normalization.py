"""Normalization."""

import math
from typing import Any

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_qnn.binding.spec import Tensor
from ortcore_qnn.builders.table import builder, require_known, require_per_channel
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, channels_last, constant
from ortcore_qnn.lowering.quantization import bias_tensor

# A larger one, once scaled, would cancel the digits of the scaled data.
_LARGEST_FOLDED_MEAN = 8


def _affine(
    net: Net, x: Operand, count: int, scale: Operand | None, bias: Operand | None
) -> list[Tensor]:
    """A scale and a bias as vectors of `count`."""
    scale = scale or constant(np.ones(count, FLOAT))
    bias = bias or constant(np.zeros(count, FLOAT))
    if scale.size != count or bias.size != count:
        raise Unsupported("QNN does not broadcast a normalization's scale or bias", "shape")
    weights = net.tensor(net.reshape(scale, [count]))
    return [weights, bias_tensor(net, net.reshape(bias, [count]), x.tensor, weights)]


def _channel_affine(net: Net, x: Operand, scale: Operand, bias: Operand) -> list[Tensor]:
    channels = x.shape[x.axis(1)]
    require_per_channel(channels, scale, bias)
    return _affine(net, x, channels, scale, bias)


def _rows(
    net: Net,
    kind: str,
    x: Operand,
    scale: Operand | None,
    bias: Operand | None,
    axis: int,
    epsilon: float,
) -> Operand:
    """Normalize over all axes from `axis` on, as one."""
    axis = x.axis(axis)
    count, outer = math.prod(x.shape[axis:]), x.shape[:axis]
    for vector in filter(None, (scale, bias)):
        if (1,) * (x.rank - vector.rank) + vector.shape != (1,) * axis + x.shape[axis:]:
            raise Unsupported("QNN does not broadcast a normalization's scale or bias", "shape")
    rows = net.reshape(x, (*outer, count) if 0 < len(outer) < 4 else (-1, count))
    inputs: list[Operand | Tensor] = [rows, *_affine(net, x, count, scale, bias)]
    y = net.op(kind, inputs, rows.shape, epsilon=float(epsilon), axes=[rows.rank - 1])
    return net.reshape(y, x.shape)


@builder("LayerNormalization")
def layer_normalization(
    net: Net,
    x: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    return _rows(net, "LayerNorm", x, scale, bias, axis, epsilon)


@builder("RMSNormalization")
def rms_normalization(
    net: Net, x: Operand, scale: Operand, *, axis: int, epsilon: float, stash_type: int
) -> Operand:
    return _rows(net, "RmsNorm", x, scale, None, axis, epsilon)


def _channelwise(net: Net, kind: str, x: Operand, others: list[Tensor], **params: Any) -> Operand:
    if x.rank < 2:
        raise Unsupported("its input has no axis of channels", "shape")
    image = x if x.rank == 4 else net.reshape(x, (*x.shape[:2], 1, -1))
    y = net.op(kind, [image, *others], image.shape, channels_last(4), **params)
    return net.reshape(y, x.shape)


@builder("InstanceNormalization", since=6)
def instance_normalization(
    net: Net, x: Operand, scale: Operand, bias: Operand, *, epsilon: float
) -> Operand:
    affine = _channel_affine(net, x, scale, bias)
    return _channelwise(net, "InstanceNorm", x, affine, epsilon=float(epsilon))


@builder("GroupNormalization", since=21)
def group_normalization(
    net: Net,
    x: Operand,
    scale: Operand,
    bias: Operand,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int,
) -> Operand:
    affine = _channel_affine(net, x, scale, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise Unsupported("its groups do not divide its channels", "shape")
    return _channelwise(net, "GroupNorm", x, affine, epsilon=float(epsilon), group=num_groups)


@builder("BatchNormalization", since=7)
def batch_normalization(
    net: Net, x: Operand, *statistics: Operand, epsilon: float, **given: Any
) -> Operand:
    if given.get("training_mode") or not given.get("spatial", 1) or x.rank < 2:
        raise Unsupported("QNN normalizes batches only by channel, for inference")
    require_per_channel(x.shape[1], *statistics)
    if all(vector.is_constant for vector in statistics):
        gain, offset, centre, spread = (v.known("it").astype(np.float64) for v in statistics)
        with np.errstate(all="ignore"):
            gain = gain / np.sqrt(spread + epsilon)
        if not x.quant and (np.abs(centre * gain) > _LARGEST_FOLDED_MEAN).any():
            x = a.subtract(net, x, a.along(net, statistics[2], 1, x.rank))
            centre = np.zeros_like(centre)
        folded = constant(gain, FLOAT), constant(offset - centre * gain, FLOAT)
        return _channelwise(net, "Batchnorm", x, _affine(net, x, x.shape[1], *folded))
    scale, bias, mean, variance = (a.along(net, vector, 1, x.rank) for vector in statistics)
    scale = a.divide(net, scale, a.square_root(net, a.add(net, variance, epsilon)))
    return a.add(net, a.multiply(net, a.subtract(net, x, mean), scale), bias)


@builder("LpNormalization")
def lp_normalization(net: Net, x: Operand, *, axis: int, p: int) -> Operand:
    require_known("p", p, 1, 2)
    if p == 2:
        order = a.axis_last(x, axis)
        return net.op("L2Norm", [x], x.shape, order, axis=x.rank - 1, epsilon=1e-12)
    return a.divide(net, x, a.reduce(net, "Sum", a.elementwise(net, "Abs", x), [axis]))


@builder("LRN")
def lrn(net: Net, x: Operand, *, alpha: float, beta: float, bias: float, size: int) -> Operand:
    if size < 1 or size % 2 == 0:  # A negative one hangs the library.
        raise Unsupported("QNN's window of channels has an odd size")
    params = {"alpha": alpha / size, "beta": float(beta), "bias": float(bias)}
    return _channelwise(net, "Lrn", x, [], radius=np.int32(size // 2), **params)
