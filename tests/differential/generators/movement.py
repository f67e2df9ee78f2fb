"""Operators that reshape, cut, join, pad and make tensors."""

import math

import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.draw import is_float
from tests.differential.registry import generates

_INT64 = np.iinfo(np.int64)


def _data(draw, *ranks, **options):
    return draw.tensor(draw.shape(*ranks, **options), draw.dtype())


def _resized(shape, axis, size):
    return tuple(size if n == axis % len(shape) else old for n, old in enumerate(shape))


def _filled(case):
    is_text = case.inputs["x0"].dtype == object
    return case.distrust(REFERENCE, "fills text with '0', not the empty string", when=is_text)


@generates("Identity", "Size")
def whole(draw):
    return draw.node(_data(draw), slack=0)


@generates("Shape")
def shape(draw):
    start, end = (draw.maybe(draw.integer(-6, 6)) for _ in range(2))
    return draw.node(_data(draw), start=start, end=end)


@generates("Reshape")
def reshape(draw):
    x = _data(draw)
    target = [int(size) for size in draw.random.permutation(x.shape)] + [1] * draw.integer(0, 1)
    if len(target) > 1 and draw.chance():
        target[:2] = [target[0] * target[1]]
    if not x.size:
        literal = draw.version >= 14
        return draw.node(x, shape=target if literal else list(x.shape), allowzero=1, slack=0)
    if target and draw.chance():
        target[draw.integer(0, len(target) - 1)] = -1
    copied = [
        0 if (n,) == x.shape[at : at + 1] and draw.chance() else n for at, n in enumerate(target)
    ]
    return draw.node(x, shape=copied, slack=0)


@generates("Flatten")
def flatten(draw):
    x = _data(draw)
    return draw.node(x, axis=draw.integer(-x.ndim * (draw.version >= 11), x.ndim), slack=0)


@generates("Squeeze")
def squeeze(draw):
    sizes = draw.shape(1)
    axes = draw.axes(len(sizes), least=1)
    for axis in axes:
        sizes = _resized(sizes, axis, 1)
    return draw.node(draw.tensor(sizes, draw.dtype()), axes=draw.maybe(axes, 0.7), slack=0)


@generates("Unsqueeze")
def unsqueeze(draw):
    x, count = _data(draw, 0, 3), draw.integer(1, 2)
    return draw.node(x, axes=draw.axes(x.ndim + count, least=count)[:count], slack=0)


@generates("Transpose")
def transpose(draw):
    x = _data(draw, 0, 5)
    return draw.node(x, perm=draw.maybe(draw.random.permutation(x.ndim).tolist()) or None, slack=0)


@generates("Expand")
def expand(draw):
    sizes = draw.shape()
    x = draw.tensor(draw.broadcastable(sizes), draw.dtype())
    return draw.node(x, shape=draw.broadcastable(sizes), slack=0)


@generates("Concat")
def concat(draw):
    sizes, dtype = draw.shape(1), draw.dtype()
    axis = draw.axis(len(sizes))
    shapes = [_resized(sizes, axis, draw.integer(0, 3)) for _ in range(draw.integer(1, 4))]
    return draw.node(*(draw.tensor(shape, dtype) for shape in shapes), axis=axis, slack=0)


@generates("Slice")
def slice_(draw):
    x = _data(draw, 1)
    axes = draw.axes(x.ndim, least=1)

    def bounds():
        return [
            draw.choice([_INT64.min, _INT64.max]) if draw.chance(0.2) else draw.integer(-7, 7)
            for _ in axes
        ]

    starts, ends = bounds(), bounds()
    steps = draw.maybe([draw.choice([1, 1, 2, 3, -1, -2]) for _ in axes])
    # ONNX Runtime reads the largest end as "to the far end" even when going backwards.
    ends = [min(end, 99) if step < 0 else end for end, step in zip(ends, steps or [1] * len(axes))]
    case = draw.node(x, starts=starts, ends=ends, axes=draw.maybe(axes, 0.8), steps=steps, slack=0)
    unclamped = any(s < -min(x.shape) and step < 0 for s, step in zip(starts, steps or ()))
    return case.distrust(REFERENCE, "does not clamp a start before the first element", unclamped)


@generates("Split")
def split(draw):
    sizes, count = draw.shape(1), draw.integer(1, 4)
    axis, given = draw.axis(len(sizes)), draw.chance()
    parts = [draw.integer(0, 3) for _ in range(count)] if given else [draw.integer(2, 3)] * count
    length = sum(parts) - (not given and draw.version >= 18 and draw.chance())
    x = draw.tensor(_resized(sizes, axis, length), draw.dtype())
    how = {"split": parts} if given else {"num_outputs": count}
    return draw.node(x, axis=axis, **how, outputs=count, slack=0)


@generates("Tile")
def tile(draw):
    x = _data(draw, 0, 3)
    return draw.node(x, repeats=[draw.size(most=3) for _ in x.shape], slack=0)


@generates("Pad")
def pad(draw):
    mode = draw.choice([None, "constant", "edge", "reflect"] + ["wrap"] * (draw.version >= 19))
    is_constant = mode in (None, "constant")
    x = _data(draw, 1, empty=is_constant)
    axes = draw.maybe(draw.axes(x.ndim, least=1)) if draw.version >= 18 else None
    befores, afters = [], []
    for axis in axes or range(x.ndim):
        crop = draw.integer(0, x.shape[axis] - 1) if x.size and draw.chance(0.15) else 0
        most = x.shape[axis] - crop - 1 if mode == "reflect" and draw.chance(0.9) else 3
        pair = [-crop or draw.integer(0, most), draw.integer(0, most)]
        for side, amount in zip((befores, afters), pair[:: draw.choice([1, -1])]):
            side.append(amount)
    fill = draw.maybe(draw.tensor((), x.dtype, special=False))
    case = draw.node(
        x, pads=befores + afters, mode=mode, value=fill, constant_value=fill, axes=axes, slack=0
    )
    return _filled(case) if is_constant and fill is None else case


@generates("CenterCropPad")
def center_crop_pad(draw):
    x = _data(draw, 1, empty=False)
    axes = draw.maybe(draw.axes(x.ndim, least=1))
    sizes = np.array([draw.integer(1, 7) for _ in axes or x.shape], draw.dtype(1))
    return _filled(draw.node(x, sizes, axes=axes, slack=0))


@generates("Trilu")
def trilu(draw):
    k = draw.maybe(np.int64(draw.integer(-6, 6)))
    return _filled(draw.node(_data(draw, 2), k, upper=draw.flag(), slack=0))


@generates("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    b, (n, c, h, w) = draw.integer(1, 3), (draw.size(most=2) for _ in range(4))
    sizes = (n, c * b * b, h, w) if draw.op_type == "DepthToSpace" else (n, c, h * b, w * b)
    mode = draw.choice([None, "DCR", "CRD"])
    return draw.node(draw.tensor(sizes, draw.dtype()), blocksize=b, mode=mode, slack=0)


@generates("ReverseSequence")
def reverse_sequence(draw):
    x, time = _data(draw, 2, empty=False), draw.integer(0, 1)
    lengths = draw.random.integers(0, x.shape[time], x.shape[1 - time], endpoint=True)
    return draw.node(x, lengths, time_axis=time, batch_axis=1 - time, slack=0)


@generates("ConstantOfShape")
def constant_of_shape(draw):
    value = draw.maybe(draw.tensor((1,), draw.dtype(output=True)), 0.8)
    return draw.node(np.array(draw.shape(), np.int64), value=value, slack=0)


@generates("EyeLike")
def eye_like(draw):
    dtype = draw.maybe(draw.dtype(output=True))
    return draw.node(_data(draw, 2, 2), dtype=dtype, k=draw.maybe(draw.integer(-6, 6)))


@generates("Range")
def range_(draw):
    dtype = draw.dtype()
    unit = (
        draw.choice([0.25, 0.1, 1 / 3] if dtype.itemsize > 2 else [0.25]) if is_float(dtype) else 1
    )
    offset = draw.choice([0, 2**40, 2**60]) if dtype == np.int64 else 0
    start, limit = (offset + draw.integer(-20, 20) * unit for _ in range(2))
    delta = math.copysign(1, limit - start) if draw.chance(0.9) else 1
    step = delta * draw.integer(1, 4) * unit
    return draw.node(*(np.array(value, dtype) for value in (start, limit, step)), slack=4)


@generates("Dropout")
def dropout(draw):
    """Outside training, where the answer is definite."""
    ratio, training = draw.maybe(np.float32(0.3)), draw.maybe(np.False_)
    outputs = draw.integer(1, 2) if draw.version >= 12 else 1
    return draw.node(_data(draw), ratio=ratio, training_mode=training, outputs=outputs, slack=0)
