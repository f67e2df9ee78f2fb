"""Steps that slide a window or resample: convolutions, pools, padding and Resize."""

import functools
import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.random_graphs import bounds
from tests.random_graphs.graph import FLOAT, require


def _window(g, x, *, dilates=True):
    count = x.rank - 2
    kernel = [1] * count if g.chance(0.2) else [g.pick([1, 2, 3, 3]) for _ in range(count)]
    return {
        "kernel_shape": kernel,
        "strides": [g.pick([1, 1, 2, 3])] * count,
        "dilations": [g.pick([1, 1, 1, 2]) if dilates else 1] * count,
        "pads": [g.pick([0, size // 2, size - 1]) for size in kernel * 2],
    }


def _patches(x, fill, kernel_shape, strides, dilations, pads):
    """As [batch, channels, *positions, *kernel]."""
    count = len(kernel_shape)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:count], pads[count:])], constant_values=fill)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel_shape, dilations)]
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    return sliding_window_view(x, spans, tuple(range(2, x.ndim)))[*steps]


def _convolve(x, w, group, **window):
    patches = _patches(x, 0, **window)
    positions = patches.shape[2 : x.ndim]
    patches = patches.reshape(len(x), group, w.shape[1], math.prod(positions), -1)
    y = np.einsum("ngcpk,gock->ngop", patches, w.reshape(group, -1, w.shape[1], w[0, 0].size))
    return y.reshape(len(x), len(w), *positions)


def _convolve_transposed(x, w, group, kernel_shape, strides, dilations, pads):
    axes = list(zip(x.shape[2:], kernel_shape, strides, dilations))
    sizes = [(length - 1) * step + (size - 1) * gap + 1 for length, size, step, gap in axes]
    y = np.zeros((len(x), group * w.shape[1], *sizes))
    rows = x.reshape(len(x), group, len(w) // group, -1)
    for tap in np.ndindex(*kernel_shape):
        terms = np.einsum("ngcp,gco->ngop", rows, w[..., *tap].reshape(group, -1, w.shape[1]))
        places = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, (n, _, s, d) in zip(tap, axes))
        y[..., *places] += terms.reshape(*y.shape[:2], *x.shape[2:])
    ends = [size - after for size, after in zip(sizes, pads[len(sizes) :])]
    require(min(ends) > 0)
    return y[..., *map(slice, pads, ends)]


def convolution(g, x=None):
    x = x or g.tensor(least=3)
    require(channels := x.shape[1])
    window, group = _window(g, x), g.pick([1, 1, channels, 2 - channels % 2])
    if g.chance(0.2):  # Some windows then hold only padding.
        window["pads"] = [g.pick([0, 1, 2, 4]) for _ in window["pads"]]
    made = g.pick([channels, channels, group, group * 3, max(group, 32 // group * group)])
    op_type = g.pick(["Conv", "Conv", "ConvTranspose"])
    sides = (made, channels // group) if op_type == "Conv" else (channels, made // group)
    inputs = [x, g.weights(*sides, *window["kernel_shape"]), *[g.weights(made)] * g.pick([0, 1])]
    function = _convolve if op_type == "Conv" else _convolve_transposed

    def compute(x, w, bias=None):
        y = bounds.summed(functools.partial(function, group=group, **window), x, w)
        if bias is None:
            return y
        bias = bounds.moved(lambda v: v.reshape(-1, *[1] * (x.value.ndim - 2)), bias)
        return bounds.widened(bounds.add(y, bias), 8 * bounds.UNIT * np.abs(bias.value))

    return g.add(op_type, inputs, compute, group=group, **window)


def pool(g, x=None):
    x = x or g.tensor(least=3)
    window, taps = _window(g, x, dilates=False), tuple(range(2 - x.rank, 0))
    if g.chance(0.5):
        largest = functools.partial(
            bounds.extreme, lambda v: _patches(v, -np.inf, **window).max(taps)
        )
        return g.add("MaxPool", [x], largest, **window)
    counts_padding = g.pick([0, 1])

    def average(v):
        counts = _patches(np.ones(v.shape), counts_padding, **window).sum(taps)
        return _patches(v, 0, **window).sum(taps) / counts

    compute = functools.partial(bounds.summed, average)
    return g.add("AveragePool", [x], compute, count_include_pad=counts_padding, **window)


def pad(g):
    x, mode = g.tensor(least=1), g.pick(["constant"] * 4 + ["edge", "reflect"])
    first = 2 if x.rank > 2 and g.chance(0.8) else 0
    amounts = [0, 0, 1, 1, 2, *([-1] if mode == "constant" else [])]
    pads = [g.pick(amounts) * (axis % x.rank >= first) for axis in range(2 * x.rank)]
    sides, fill = np.reshape(pads, (2, -1)).T, g.pick([0, 0, 0, 1, -2])

    def padded(v, fill):
        require(mode != "reflect" or (sides.max(1) < v.shape).all())
        require((np.minimum(sides, 0).sum(1) + v.shape > 0).all())
        v = v[*(slice(max(-a, 0), size - max(-b, 0)) for (a, b), size in zip(sides, v.shape))]
        more = {"constant_values": fill} if mode == "constant" else {}
        return np.pad(v, np.maximum(sides, 0), mode, **more)

    def compute(x):
        return bounds.Bounded(padded(x.value, fill), padded(x.error, 0))

    return g.add("Pad", [x, pads, FLOAT(fill) if fill else None], compute, mode=mode)


def padded_window(g):
    x = pad(g)
    require(x.rank > 2)
    return g.pick([convolution, convolution, pool])(g, x)


_HALF = Fraction(1, 2)
_POSITIONS = {
    "half_pixel": lambda at, old, new: (at + _HALF) * old / new - _HALF,
    "asymmetric": lambda at, old, new: Fraction(at * old, new),
    "align_corners": lambda at, old, new: Fraction(at * (old - 1), max(new - 1, 1)),
}
_ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: math.floor(at + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def resize(g):
    x, mode = g.tensor(least=3), g.pick(["nearest", "nearest", "linear"])
    transform, rounding = g.pick(list(_POSITIONS)), g.pick(list(_ROUNDINGS))
    axes, by_scales = list(range(2, x.rank)), g.chance(0.4)
    amounts = [g.pick([1, 2, 2, 3, 4] if by_scales else [1, 2, 3, 6, 7, 12]) for _ in axes]

    def resized(v):
        for axis, amount in zip(axes, amounts):
            old = v.shape[axis]
            new = old * amount if by_scales else amount
            places = [_POSITIONS[transform](at, old, new) for at in range(new)]
            if mode == "nearest":
                v = v.take([_ROUNDINGS[rounding](at) for at in places], axis, mode="clip")
            else:
                distances = np.clip(np.array(places, float), 0, old - 1)[:, None] - np.arange(old)
                v = np.moveaxis(
                    np.tensordot(np.maximum(1 - abs(distances), 0), v, (1, axis)), 0, axis
                )
        return v

    def compute(x):
        if mode == "nearest":
            return bounds.moved(resized, x)
        # The weights come from rounded positions, and one of zero may or may not meet a NaN.
        y, reach = bounds.summed(resized, x), np.abs(x.value).max() + x.error.max()
        return bounds.unjudged(bounds.widened(y, 64 * bounds.UNIT * reach), ~np.isfinite(reach))

    given = [FLOAT(amounts)] if by_scales else [None, amounts]
    settings = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return g.add("Resize", [x, None, *given], compute, mode=mode, axes=axes, **settings)
