"""Seeded single operators with random shapes and attributes, which the library's faults hide in."""

from dataclasses import dataclass, field

import numpy as np

MAKERS = {}


@dataclass
class Node:
    """Inputs in `constant` are initializers, and so are those given as lists."""

    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    constant: tuple = ()
    outputs: int = 1


def maker(function):
    MAKERS[function.__name__] = function
    return function


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def floats(rng, shape, scale=1.0):
    """Exact in float16, so that rankings and comparisons have one right answer."""
    return (rng.standard_normal(shape) * scale).astype(np.float16).astype(np.float32)


def any_shape(rng, least=1, most=5):
    return [pick(rng, 1, 2, 3, 5, 9) for _ in range(rng.integers(least, most + 1))]


def any_tensor(rng, shape):
    kind = pick(rng, "float", "float", "float", "int", "bool")
    x = floats(rng, shape)
    return x if kind == "float" else x > 0 if kind == "bool" else (x * 9).astype(np.int64)


def image(rng, axes=2, channels=None):
    channels = channels or pick(rng, 1, 3, 8, 33)
    largest = pick(rng, 12, 30) if axes < 3 else 6
    return floats(rng, [pick(rng, 1, 1, 2), channels, *ints(rng, 5, largest, axes)])


def window(rng, axes):
    kernel = ints(rng, 1, 4, axes)
    given = {"kernel_shape": kernel, "strides": ints(rng, 1, 3, axes)}
    if rng.random() < 0.7:
        return given | {"pads": [int(rng.integers(size)) for size in kernel * 2]}
    given["strides"] = np.minimum(given["strides"], kernel).tolist()
    return given | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}


@maker
def conv(rng):
    axes, group = pick(rng, 1, 2, 2, 2, 3), pick(rng, 1, 1, 2, 8)
    given, fed, made = window(rng, axes), pick(rng, 1, 3, 8), pick(rng, 1, 2, 5)
    if "pads" in given and max(given["kernel_shape"]) < 4:
        given["dilations"] = ints(rng, 1, 2, axes)
    if "pads" in given and rng.random() < 0.3:
        given["pads"] = ints(rng, 0, 5, 2 * axes)
    w = floats(rng, [group * made, fed, *given["kernel_shape"]], 0.3)
    inputs = [image(rng, axes, group * fed), w, floats(rng, len(w))][: pick(rng, 2, 3)]
    return Node("Conv", inputs, {**given, "group": group}, pick(rng, (1, 2), (1, 2), (1, 2), ()))


@maker
def depthwise(rng):
    axes, channels = pick(rng, 1, 2, 2), pick(rng, 3, 8, 33, 64, 96)
    given = window(rng, axes)
    w = floats(rng, [channels, 1, *given["kernel_shape"]], 0.3)
    inputs = [image(rng, axes, channels), w, floats(rng, channels)][: pick(rng, 2, 3)]
    return Node("Conv", inputs, {**given, "group": channels}, (1, 2))


@maker
def conv_transpose(rng):
    axes, group = pick(rng, 1, 2, 2), pick(rng, 1, 1, 1, 2, 4)
    given, fed, made = window(rng, axes), pick(rng, 1, 3, 8), pick(rng, 1, 2, 5)
    if "pads" in given:
        given["output_padding"] = [int(rng.integers(stride)) for stride in given["strides"]]
        given["dilations"] = [pick(rng, 1, 1, 1, 2)] * axes
        if rng.random() < 0.4:
            given |= {"pads": given["pads"][:axes] * 2, "output_padding": [0] * axes}
    w = floats(rng, [group * fed, made, *given["kernel_shape"]], 0.3)
    inputs = [image(rng, axes, len(w)), w, floats(rng, group * made)][: pick(rng, 2, 3)]
    return Node("ConvTranspose", inputs, {**given, "group": group}, (1, 2))


@maker
def pool(rng):
    axes, op_type = pick(rng, 1, 2, 2, 2, 3), pick(rng, "MaxPool", "AveragePool")
    given = window(rng, axes)
    given["ceil_mode"] = pick(rng, 0, 1) * ("pads" in given)
    if "pads" in given and max(given["kernel_shape"]) < 4 and rng.random() < 0.3:
        given["dilations"] = [2] * axes
    if op_type == "AveragePool":
        given["count_include_pad"] = pick(rng, 0, 1)
    return Node(op_type, [image(rng, axes) - pick(rng, 0, 4)], given)


@maker
def product(rng):
    m, k, n = (pick(rng, 1, 3, 17, 40) for _ in range(3))
    constant = pick(rng, (), (1, 2), (1, 2))
    if rng.random() < 0.4:
        a, b = pick(rng, 0, 1), pick(rng, 0, 1)
        x, w = floats(rng, (k, m) if a else (m, k)), floats(rng, (n, k) if b else (k, n))
        given = {"transA": a, "transB": b, "alpha": pick(rng, 1.0, 1.0, 0.5)}
        return Node("Gemm", [x, w, floats(rng, pick(rng, [n], [n], [m, n], []))], given, constant)
    batch = any_shape(rng, 0, 3)
    other = [pick(rng, size, 1) for size in batch[rng.integers(len(batch) + 1) :]]
    w = floats(rng, pick(rng, [*other, k, n], [k, n], [k]))
    return Node("MatMul", [floats(rng, [*batch, m, k]), w], {}, constant)


@maker
def binary(rng):
    shape = any_shape(rng, 0)
    shapes = [shape, [pick(rng, size, size, 1) for size in shape[rng.integers(len(shape) + 1) :]]]
    op_type = pick(rng, "Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "Equal", "GreaterOrEqual")
    x, y = (floats(rng, each, pick(rng, 1, 1, 30)) for each in shapes[:: pick(rng, 1, -1)])
    if op_type == "Div":
        y = y + np.copysign(np.float32(1), y)
    if rng.random() < 0.3:
        dtype = pick(rng, np.int64, np.int32, np.int8)
        x, y = (np.asarray(np.clip(z, -99, 99), dtype) for z in (x, y))
    return Node(op_type, [x, y], {}, pick(rng, (), (0,), (1,)))


@maker
def unary(rng):
    names = "Relu Sigmoid Tanh Gelu HardSwish HardSigmoid Elu LeakyRelu Softplus Exp Log Sqrt Abs "
    op_type = pick(rng, *(names + "Neg Floor Ceil Round Sign Sin Cos Atan Mish Reciprocal").split())
    x = floats(rng, any_shape(rng, 0), pick(rng, 0.01, 1, 1, 4, 50, 3000))
    if op_type in ("Log", "Sqrt", "Reciprocal", "Exp"):
        x = -np.abs(x) if op_type == "Exp" else np.abs(x) + np.float32(0.25)
    return Node(op_type, [x])


@maker
def with_operands(rng):
    x = floats(rng, any_shape(rng, 2), 2)
    slopes = floats(rng, pick(rng, [1], x.shape[-1:], (x.shape[1], *[1] * (x.ndim - 2))), 0.3)
    return pick(
        rng,
        Node("PRelu", [x, slopes], constant=(1,)),
        Node(
            "Clip", [x, np.float32(pick(rng, 0, -1)), np.float32(pick(rng, 1, 6))], constant=(1, 2)
        ),
        Node("Where", [floats(rng, x.shape[1:]) > 0, x, slopes], constant=pick(rng, (), (0, 2))),
        Node("Pow", [np.abs(x) + 0.25, np.float32(pick(rng, 2, 0.5, -1, 1.5))], constant=(1,)),
        Node("Pow", [x, np.float32(pick(rng, 3, 4))], constant=(1,)),
        Node("Cast", [any_tensor(rng, x.shape)], {"to": pick(rng, 1, 6, 7, 9, 10)}),
    )


@maker
def softmax(rng):
    x = floats(rng, [*any_shape(rng, 0, 3), pick(rng, 1, 7, 70)], pick(rng, 1, 5, 60))
    axis = pick(rng, -1, int(rng.integers(x.ndim)))
    return Node(pick(rng, "Softmax", "Softmax", "LogSoftmax", "Hardmax"), [x], {"axis": axis})


@maker
def normalization(rng):
    x = image(rng, pick(rng, 1, 2, 2, 3), pick(rng, 4, 6, 34)) * pick(rng, 1, 1, 64, 1 / 64)
    axis, by_channel = pick(rng, -1, -1, 1, 2), [floats(rng, x.shape[1]) for _ in range(3)]
    trailing, constant = (
        [floats(rng, x.shape[axis:]) for _ in range(2)],
        pick(rng, (1, 2, 3, 4), ()),
    )
    return pick(
        rng,
        Node("LayerNormalization", [x, *trailing], {"axis": axis}, constant),
        Node("RMSNormalization", [x, trailing[0]], {"axis": axis}, constant),
        Node("InstanceNormalization", [x, *by_channel[:2]], {}, constant),
        Node("GroupNormalization", [x, *by_channel[:2]], {"num_groups": 2}, constant),
        Node("BatchNormalization", [x, *by_channel, np.abs(by_channel[0]) + 0.5], {}, constant),
        Node("LpNormalization", [x], {"axis": axis, "p": pick(rng, 1, 2)}),
        Node("LRN", [image(rng) * 4], {"size": pick(rng, 3, 5), "alpha": pick(rng, 1e-4, 0.1)}),
    )


@maker
def reduction(rng):
    x = floats(rng, any_shape(rng)) + pick(rng, 0, 0, -4)
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
    kind, keep = pick(rng, "Sum", "Mean", "Max", "Min", "L2", "LogSumExp"), pick(rng, 0, 1)
    if kind in ("Sum", "Max", "Min") and rng.random() < 0.3:
        x = (x * 99).astype(np.int32)
    return Node(f"Reduce{kind}", [x, axes], {"keepdims": keep})


@maker
def ranking(rng):
    x = floats(rng, [*any_shape(rng, 0, 3), pick(rng, 2, 7, 70)])
    x, axis = pick(rng, x, np.round(x), (x * 2).astype(np.int32)), int(rng.integers(x.ndim))
    given, flag = {"axis": axis}, pick(rng, 0, 1)
    return pick(
        rng,
        Node(pick(rng, "ArgMax", "ArgMin"), [x], given | {"select_last_index": flag}),
        Node("TopK", [x, [min(x.shape[axis], 3)]], given | {"largest": flag}, outputs=2),
        Node("CumSum", [x, [axis]], {"exclusive": flag, "reverse": pick(rng, 0, 1)}),
    )


@maker
def movement(rng):
    x = any_tensor(rng, any_shape(rng))
    axis, step = int(rng.integers(x.ndim)), pick(rng, 1, 2, -1, -3)
    size, pads = x.shape[axis], [int(rng.integers(min(n, 3))) for n in x.shape * 2]
    ends = [pick(rng, 0, size // 2), pick(rng, size, 99)] if step > 0 else [-1, -99]
    modes = ("constant", "constant", "reflect", "edge", "wrap")
    fill = np.asarray(pick(rng, 0, 1), x.dtype)
    return pick(
        rng,
        Node("Transpose", [x], {"perm": rng.permutation(x.ndim).tolist()}),
        Node("Reshape", [x, [-1, x.shape[axis]]]),
        Node("Concat", [x, x[::-1].copy(), x], {"axis": axis}, pick(rng, (), (1,))),
        Node("Split", [x, [size // 2, size - size // 2]], {"axis": axis}, outputs=2),
        Node("Slice", [x, ends[:1], ends[1:], [axis], [step]]),
        Node("Tile", [x, ints(rng, 1, 2, x.ndim)]),
        Node("Expand", [x, [3 if n == 1 else 1 for n in x.shape]]),
        Node("Pad", [x, pads, fill], {"mode": pick(rng, *modes)}, (2,)),
        Node("DepthToSpace", [image(rng, 2, 8)], {"blocksize": 2, "mode": pick(rng, "DCR", "CRD")}),
        Node("SpaceToDepth", [floats(rng, [pick(rng, 1, 2), 3, 4, 6])], {"blocksize": 2}),
    )


@maker
def indexing(rng):
    x = any_tensor(rng, any_shape(rng, 1, 4))
    axis, depth = int(rng.integers(x.ndim)), int(rng.integers(1, x.ndim + 1))
    size, constant = x.shape[axis], pick(rng, (), (1,))
    rows = np.unique(rng.integers(0, x.shape[:depth], (3, depth)), axis=0)
    shuffled = np.argsort(rng.random(x.shape), axis) - pick(rng, 0, size)
    on_axis = {"axis": axis}
    return pick(
        rng,
        Node(
            "Gather",
            [x, rng.integers(-size, size, any_shape(rng, 0, 2))],
            on_axis,
            pick(rng, (), (0,), (1,)),
        ),
        Node("GatherElements", [x, rng.integers(-size, size, x.shape)], on_axis, constant),
        Node("GatherND", [x, rows - pick(rng, 0, np.array(x.shape[:depth]))], {}, constant),
        Node("ScatterElements", [x, shuffled, x[::-1].copy()], on_axis, constant),
        Node("ScatterND", [x, rows, x[tuple(rows[::-1].T)]], {}, constant),
    )


@maker
def sampling(rng):
    x = image(rng)
    given = {"mode": pick(rng, "nearest", "linear", "linear", "cubic")}
    transformations = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    given["coordinate_transformation_mode"] = pick(rng, *transformations)
    sizes = pick(rng, [2 * size for size in x.shape[2:]], ints(rng, 1, 20, 2))
    if given["mode"] == "nearest":  # Other scales put points so near a tie that rounding decides.
        sizes = [size * pick(rng, 1, 2, 4) for size in x.shape[2:]]
    paddings = {"padding_mode": pick(rng, "zeros", "border", "reflection")}
    grid = floats(rng, [len(x), 3, 4, 2], 0.7)
    boxes = np.sort(np.abs(floats(rng, [3, 2, 2], 3)), 1).reshape(3, 4)
    regions = {"output_height": 2, "output_width": 3, "sampling_ratio": pick(rng, 0, 2)}
    return pick(
        rng,
        *[Node("Resize", [x, None, None, [*x.shape[:2], *sizes]], given)] * 4,
        Node("GridSample", [x, grid], paddings | {"align_corners": pick(rng, 0, 1)}),
        Node(
            "RoiAlign", [x, boxes, rng.integers(len(x), size=3)], regions | {"spatial_scale": 0.5}
        ),
    )


@maker
def recurrent(rng):
    op_type, gates = pick(rng, ("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, sides = pick(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    given = {"hidden_size": 4, "direction": direction}
    if op_type == "GRU":
        given["linear_before_reset"] = pick(rng, 0, 1)
    weights = [floats(rng, [sides, 4 * gates, width], 0.5) for width in (5, 4)]
    inputs = [floats(rng, [3, 2, 5]), *weights, floats(rng, [sides, 8 * gates])]
    return Node(op_type, [*inputs, None, floats(rng, [sides, 2, 4])], given, (1, 2, 3), 2)
