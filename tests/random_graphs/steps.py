"""The steps from which a graph is drawn. Each adds a few nodes."""

import dataclasses
import functools
import itertools

import numpy as np

from tests.random_graphs import bounds, spelled, windows
from tests.random_graphs import operators as op
from tests.random_graphs.graph import BOOL, FLOAT, INT, Graph, Misfit, require

_MAX_ATTEMPTS = 200
_UNLIKE = [1, -1, 3, 41, 0.01, 1e-8, 1e-20, 4096, 1e4, 1.7e9, 1e20, spelled.LOWEST]


def _arithmetic(g):
    x = g.tensor(g.pick([FLOAT] * 4 + [INT]))
    op_type = g.pick(
        ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"] + ["Div"] * (x.dtype is FLOAT)
    )
    op.binary(g, op_type, *[x, g.operand(x)][:: g.pick([1, 1, -1])])


def _unlike_constants(g):
    """A chain in which the order of the operations decides what survives."""
    x = g.tensor()
    for _ in range(g.pick([2, 2, 3, 4])):
        op_type, number = g.pick(["Add", "Sub", "Mul", "Div"]), g.pick(_UNLIKE)
        constant = g.beside(x, [number, number * g.pick([1, 0.5])])
        x = op.binary(g, op_type, *[x, constant][:: g.pick([1, 1, -1])])
        if g.chance(0.3):
            undoing = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul"}
            x = op.binary(g, undoing[op_type], x, constant)
    if g.chance(0.4):
        op.unary(g, g.pick(["Log", "Floor", "Reciprocal", "Relu"]), x)


def _integers(g):
    x = g.tensor(INT)
    for _ in range(g.pick([1, 2, 3])):
        op_type = g.pick(["Add", "Sub", "Mul", "Div", "Mod"])
        x = op.binary(g, op_type, x, g.beside(x, [g.pick([2, 3, -4, 7, 41, 4097, 44100, 2**23])]))


def _sizes(g):
    x = g.tensor(least=1)
    axis = g.axis(x)
    span = {"start": axis, "end": axis + 1}
    size = g.add("Shape", [x], lambda x: bounds.exact([x.shape[axis]]), INT, **span)
    for op_type in g.random.permutation(["Mul", "Mul", "Add", "Div"])[: g.pick([1, 2, 3])].tolist():
        size = op.binary(g, op_type, size, g.pick([2, 3, 16000, 44100, 65535]))
    if g.chance(0.5):
        op.binary(g, "Mul", x, op.cast(g, size, FLOAT))


def _function(g):
    op.unary(g, g.pick(op.UNARY + ["Relu"] * 6), g.tensor())


def _tail(g):
    """A function far out or near zero, and one that shows whether it kept its digits there."""
    x = op.binary(g, "Mul", g.tensor(), g.pick([1e-12, 1e-6, 1e-3, 8, 25]))
    x = op.unary(g, g.pick(op.UNARY), x)
    if g.chance(0.5):
        op.unary(g, g.pick(["Log", "Reciprocal"]), x)


def _clip(g):
    op.clip(g, g.tensor(), g.pick([0, -1]), 6)


def _slopes(g):
    x = g.tensor(least=1)
    slope = g.beside(x)
    require(slope.rank <= x.rank)

    def compute(x, slope):
        return bounds.elementwise(lambda x, slope: np.where(x < 0, x * slope, x), x, slope)

    g.add("PRelu", [x, slope], lambda x, slope: bounds.unsigned(compute(x, slope)))


def _power(g):
    op.power(g, g.tensor(), g.pick([2, 2, 3, 0.5, -1, -0.5, 1.5, -2]))


def _choice(g):
    x = g.tensor(g.pick([FLOAT, FLOAT, INT]))
    condition = op.binary(g, g.pick(list(op.COMPARISONS)), x, g.operand(x))
    if g.chance(0.3):
        condition = g.add("Not", [condition], functools.partial(bounds.jumping, np.logical_not))
    y = g.tensor(g.pick([FLOAT, FLOAT, INT]))
    if g.chance(0.3):
        op.cast(g, condition, y.dtype)
    else:
        op.where(g, condition, *[y, g.operand(y)][:: g.pick([1, -1])])


def _cast(g):
    source, target = g.pick(
        [(INT, FLOAT), (INT, FLOAT), (FLOAT, INT), (BOOL, FLOAT), (FLOAT, BOOL)]
    )
    op.cast(g, g.tensor(source), target)


def _reduction(g):
    x, name = g.tensor(), g.pick(["Sum", "Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"])
    op.reduce(g, name, x, g.axes(x), g.pick([0, 1]))


def _running_sum(g):
    x = g.tensor(least=1)
    axis = g.axis(x)
    g.add("CumSum", [x, axis], functools.partial(bounds.summed, lambda v: v.cumsum(axis)))


def _softmax(g):
    x = g.tensor(least=1)
    op.softmax(g, x, g.axis(x), log=g.chance(0.3))


def _product(g):
    x, width = g.tensor(least=1), g.pick([1, 3, 8])
    form = g.pick(["right"] * 4 + ["vector", "left", "batched", "computed"])
    if form == "computed":
        op.matmul(g, x, g.tensor(least=1))
    elif form == "left":
        op.matmul(g, g.weights(width, x.shape[-2:][0]), x)
    else:
        batch = [size or 1 for size in x.shape[:-2]] if form == "batched" else []
        columns = [] if form == "vector" else [g.pick([width, x.shape[-1]])]
        op.matmul(g, x, g.weights(*batch, x.shape[-1], *columns))


def _gemm(g):
    x, alpha, transposed = g.tensor(least=2, most=2), g.pick([1.0, 1.0, 0.5]), g.pick([0, 1])
    width = g.pick([1, 4, x.shape[0] or 2])
    w = g.weights(*[x.shape[1], width][:: -1 if transposed else 1])
    addend = g.weights(*g.pick([(width,), (width,), (), (x.shape[0], 1), (x.shape[0], width)]))

    def compute(x, w, addend):
        y = bounds.summed(lambda x, w: alpha * (x @ (w.T if transposed else w)), x, w)
        return bounds.widened(bounds.add(y, addend), 8 * bounds.UNIT * np.abs(addend.value))

    g.add("Gemm", [x, w, addend], compute, alpha=alpha, transB=transposed)


def _normalization(g):
    op_type = g.pick(["Layer", "Layer", "Instance", "Batch"])
    x = g.tensor(least={"Layer": 1, "Batch": 2, "Instance": 3}[op_type])
    first = g.axes(x)[0] if op_type == "Layer" else 2
    shape = x.shape[first:] if op_type == "Layer" else x.shape[1:2]
    inputs = [x, g.weights(*shape), g.weights(*shape)]
    if op_type == "Batch":
        inputs += [g.weights(*shape), g.constant(g.random.choice([0.01, 1, 4], shape))]
    trailing = [] if op_type == "Layer" else [1] * (x.rank - 2)

    def compute(x, *parameters):
        aligned = (bounds.moved(lambda v: v.reshape(*shape, *trailing), p) for p in parameters)
        scale, bias, *known = aligned
        if known:
            deviation = bounds.sqrt(bounds.add(known[1], bounds.exact(0.125)))
            # The mean may be folded into the bias, which loses as much as a mean of its size does.
            centred = bounds.widened(
                bounds.subtract(x, known[0]), bounds.UNIT * abs(known[0].value)
            )
            y = bounds.divide(centred, deviation)
        else:
            y = bounds.standardized(x, tuple(range(first, x.value.ndim)), 0.125)
        y = bounds.unjudged(y, np.abs(y.value) > 1e37)
        return bounds.unsigned(bounds.add(bounds.multiply(y, scale), bias))

    axis = {"axis": first} if op_type == "Layer" else {}
    g.add(f"{op_type}Normalization", inputs, compute, epsilon=0.125, **axis)


def _quantization(g):
    x, scale, zero = g.tensor(), FLOAT(g.pick([0.25, 0.1, 0.02])), np.uint8(g.pick([0, 128, 7]))

    def quantized(x):
        steps = bounds.divide(x, bounds.exact(scale))
        y = bounds.jumping(lambda v: np.clip(np.rint(v) + zero, 0, 255), steps)
        return bounds.unjudged(y, np.isnan(y.value))

    def restored(codes):
        return bounds.elementwise(lambda v: (v - zero) * scale, codes)

    codes = g.add("QuantizeLinear", [x, scale, zero], quantized, np.uint8)
    g.add("DequantizeLinear", [codes, scale, zero], restored, FLOAT)


def _layout(g):
    x, form = (
        g.tensor(g.pick([FLOAT] * 4 + [INT])),
        g.pick(["Transpose"] * 3 + ["Reshape"] * 2 + [""]),
    )
    if form == "Transpose":
        require(x.rank > 1)
        op.transpose(g, x, g.random.permutation(x.rank).tolist())
    elif form == "Reshape":
        axis = g.axis(x)
        op.reshape(g, x, g.pick([[*x.shape[:axis], None], [None, *x.shape[axis:]]]))
    elif 1 in x.shape and g.chance(0.5):
        axis = x.shape.index(1)
        op.move(g, "Squeeze", [x, [axis]], lambda v: v.squeeze(axis))
    else:
        axis = g.pick(range(x.rank + 1))
        op.move(g, "Unsqueeze", [x, [axis]], lambda v: np.expand_dims(v, axis))


def _selection(g):
    x = g.tensor(g.pick([FLOAT] * 4 + [INT]), least=1)
    axis, form = g.axis(x), g.pick(["Gather", "Slice", "Concat", "Tile", "Expand"])
    if form == "Gather":
        size = min(value.shape[axis] for value in x.values)
        indices = np.array(g.pick([0, -1, [0], g.random.integers(-size, size, 3)]), INT)
        op.move(g, form, [x, indices], lambda v: v.take(indices, axis), axis=axis)
    elif form == "Slice":
        op.part(g, x, axis, *g.pick([(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (0, 1, 1)]))
    elif form == "Concat":
        op.concat(g, [x, *(g.tensor(x.dtype, x.rank, x.rank) for _ in range(g.pick([1, 2])))], axis)
    elif form == "Tile":
        counts = [1 + (at == axis) for at in range(x.rank)]
        op.move(g, form, [x, counts], lambda v: np.tile(v, counts))
    else:
        shape = [*[2] * g.pick([0, 1]), *(3 if size == 1 else 1 for size in x.shape)]
        op.move(g, form, [x, shape], lambda v: v * np.ones(shape))


def _pieces(g):
    """Cut a tensor up, and join the pieces again in some order."""
    x = g.tensor(least=1)
    axis = g.axis(x)
    require((size := x.shape[axis] or 0) > 1)
    cuts = [0, *sorted({g.pick(range(1, size)) for _ in range(g.pick([1, 2, 3]))}), size]
    pieces = [op.part(g, x, axis, *ends) for ends in itertools.pairwise(cuts)]
    if g.chance(0.3):
        pieces = [op.unary(g, g.pick(["Neg", "Relu"]), piece) for piece in pieces]
    pieces = [piece for piece in pieces for _ in range(g.pick([1, 1, 2]))]
    op.concat(g, pieces[:: g.pick([1, -1])], g.pick([axis, axis, g.axis(x)]))


def _stack(g):
    x = g.tensor(most=4)
    axis, parts = g.pick(range(x.rank + 1)), [x, g.tensor(least=x.rank, most=x.rank)]
    parts = [op.move(g, "Unsqueeze", [p, [axis]], lambda v: np.expand_dims(v, axis)) for p in parts]
    y = op.concat(g, parts, axis)
    if g.chance(0.6):
        op.reduce(g, g.pick(["Max", "Min", "Sum"]), y, (axis,), g.pick([0, 1]))


def _shaped_like(g):
    """Shapes that are computed in the run, as exporters write them."""
    x, like = g.tensor(), g.pick([t for t in g.tensors if t.rank] or g.tensors)
    require(like.rank)
    shape = g.add("Shape", [like], lambda x: bounds.exact(x.shape), INT)
    if g.chance(0.5):
        x = op.move(g, "Reshape", [x, [-1]], np.ravel) if g.chance(0.5) else x
        op_type, function = "Reshape", np.reshape
    else:
        x = g.beside(dataclasses.replace(like, dtype=FLOAT)) if g.chance(0.4) else x
        op_type, function = "Expand", lambda v, sizes: v * np.ones(sizes)

    def compute(x, sizes):
        return bounds.moved(lambda v: function(v, sizes.value.astype(int)), x)

    g.add(op_type, [x, shape], compute)


# Compilers move and merge these past one another, which takes several in a row.
_MOVING = [_layout, _layout, _selection, _selection, _pieces, _stack, _shaped_like, _reduction]
_IMAGING = [*[windows.convolution] * 2, windows.pool, windows.resize, windows.pad, _selection]
_STEPS = [
    *(_pieces, _stack, _shaped_like, _shaped_like),
    *[_arithmetic] * 12,
    *[_unlike_constants, _function, _reduction, _product, _layout, _selection] * 5,
    *[windows.convolution, windows.padded_window, _normalization, _tail, _choice] * 3,
    *[windows.pool, windows.resize, _softmax, _gemm, _cast] * 2,
    *(windows.pad, _integers, _sizes, _clip, _slopes, _power, _running_sum, _quantization),
    *spelled.STEPS,
]


def draw(seed):
    """The graph of this seed, with its outputs."""
    for attempt in range(100):
        try:
            g = Graph([seed, attempt])
            break
        except Misfit:
            continue
    wanted = g.pick([2, 3, 3, 4, 5, 7])
    favoured = g.pick([*[_STEPS] * 4, _MOVING, _IMAGING, [windows.convolution, _arithmetic]])
    for _ in range(_MAX_ATTEMPTS):
        if wanted:
            wanted -= g.attempt(g.pick(favoured if g.chance(0.6) else _STEPS))
    return g, g.outputs()
