"""Steps that spell out what compilers fuse. Each is often a near miss, which must not be fused."""

import math

import numpy as np

from tests.random_graphs import bounds
from tests.random_graphs.graph import BOOL, FLOAT, require
from tests.random_graphs.operators import (
    binary,
    cast,
    clip,
    concat,
    matmul,
    part,
    power,
    reduce,
    reshape,
    softmax,
    transpose,
    unary,
    where,
)

LOWEST = float(np.finfo(FLOAT).min)


def _nearly(g, number):
    return number * g.pick([1, 1, 1, 1, 1.0005, 1.01, 2, -1])


def _either(g, op_type, a, b):
    return binary(g, op_type, *[a, b][:: g.pick([1, -1])])


def _square(g, x):
    return binary(g, "Mul", x, x) if g.chance(0.5) else power(g, x, g.pick([2, 2, 2, 4]))


def _over(g, x, divisor):
    form = g.pick(["Div", "Div", "Reciprocal", "Pow"])
    if form == "Div":
        return binary(g, "Div", x, divisor)
    return _either(g, "Mul", x, power(g, divisor, -1) if form == "Pow" else unary(g, form, divisor))


def normalization(g):
    """Layer, RMS and L2 normalization."""
    x = g.tensor(least=1)
    axes, keepdims = g.axes(x), int(g.chance(0.7))

    def summary(name, value):
        return reduce(g, name, value, axes if g.chance(0.9) else g.axes(x), keepdims)

    if g.chance(0.5):
        x = binary(g, "Sub", x, summary("Mean", x))
    spread = summary(g.pick(["Mean", "Mean", "Sum"]), _square(g, x))
    guard, epsilon = g.pick(["Add", "Add", "Max"]), g.beside(spread, [0.5, 0.01, 1e-5])
    if g.chance(0.7):
        root = unary(g, "Sqrt", _either(g, guard, spread, epsilon))
    else:
        root = _either(g, guard, unary(g, "Sqrt", spread), epsilon)
    y = _over(g, x, root)
    for op_type in g.pick([[], ["Mul"], ["Mul", "Add"]]):
        y = _either(g, op_type, y, g.beside(y))


def gelu(g):
    x = g.tensor()
    if g.chance(0.5):
        curve = unary(g, "Erf", binary(g, "Div", x, _nearly(g, math.sqrt(2))))
    else:
        inner = _either(g, "Add", x, _either(g, "Mul", power(g, x, 3), _nearly(g, 0.044715)))
        curve = unary(g, "Tanh", _either(g, "Mul", inner, _nearly(g, math.sqrt(2 / math.pi))))
    factors = [x, _either(g, "Add", curve, _nearly(g, 1)), _nearly(g, 0.5)]
    first, second, third = (factors[at] for at in g.random.permutation(3))
    _either(g, "Mul", binary(g, "Mul", first, second), third)


def gate(g):
    """Swish, hard swish, Mish and their gates alone."""
    x, form = g.tensor(), g.pick(["swish", "logistic", "hard", "hard", "mish"])
    if form == "swish":
        y = unary(g, "Sigmoid", _either(g, "Mul", x, g.operand(x)) if g.chance(0.6) else x)
    elif form == "logistic":
        below = _either(g, "Add", unary(g, "Exp", unary(g, "Neg", x)), _nearly(g, 1))
        y = binary(g, "Div", x if g.chance(0.5) else 1, below)
    elif form == "hard":
        y, top = _either(g, "Add", x, _nearly(g, 3)), abs(_nearly(g, 6))
        y = clip(g, y, 0, top) if g.chance(0.5) else _either(g, "Min", unary(g, "Relu", y), top)
        y = binary(g, *g.pick([("Div", y, _nearly(g, 6)), ("Mul", y, _nearly(g, 1 / 6))]))
    else:
        y = unary(g, "Log", _either(g, "Add", unary(g, "Exp", x), _nearly(g, 1)))
        y = unary(g, "Tanh", y) if g.chance(0.6) else y
    if g.chance(0.7):
        _either(g, "Mul", x, y)


def rectifier(g):
    """Leaky ReLU, PReLU and Clip."""
    x, form = g.tensor(), g.pick(["leaky", "parametric", "clip"])
    if form == "leaky":
        _either(g, "Max", x, _either(g, "Mul", x, g.beside(x, [0.1, 0.5, 2, -1])))
    elif form == "clip":
        first, second = g.random.permutation(["Max", "Min"]).tolist()
        _either(g, second, _either(g, first, x, g.beside(x)), g.beside(x))
    else:
        below = binary(g, "Mul", unary(g, "Relu", unary(g, "Neg", x)), g.beside(x))
        binary(g, g.pick(["Add", "Sub"]), unary(g, "Relu", x), below)


def exponentials(g):
    """Softmax and its logarithm."""
    x = g.tensor(least=1)
    axes, keepdims = g.axes(x), int(g.chance(0.7))
    if g.chance(0.6):
        x = binary(g, "Sub", x, reduce(g, "Max", x, axes if g.chance(0.8) else g.axes(x), keepdims))
    powers = unary(g, "Exp", x)
    total = reduce(g, "Sum", powers, axes, keepdims)
    binary(g, *(("Div", powers, total) if g.chance(0.7) else ("Sub", x, unary(g, "Log", total))))


def _mask(g, scores):
    keep = g.tensor(BOOL)
    keep = part(g, keep, keep.rank - 2, 0, 1) if keep.rank > 1 and g.chance(0.5) else keep
    if g.chance(0.5):
        mask = where(g, keep, g.constant(0), g.constant(g.pick([LOWEST, -np.inf, -1e4])))
    else:
        mask = binary(g, "Mul", binary(g, "Sub", 1, cast(g, keep, FLOAT)), g.pick([LOWEST, -1e9]))
    return _either(g, "Add", mask, g.pick([mask, g.beside(scores)])) if g.chance(0.6) else mask


def attention(g):
    q, k, v = (g.tensor(least=2) for _ in range(3))
    k = transpose(g, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    q, k = (binary(g, "Mul", x, 0.25) if g.chance(0.3) else x for x in (q, k))
    scores = matmul(g, q, k)
    if g.chance(0.7):
        scores = binary(g, g.pick(["Mul", "Div"]), scores, g.beside(scores, [0.125, 2, -0.5]))
    if g.chance(0.7):
        scores = _either(g, "Add", scores, _mask(g, scores) if g.chance(0.7) else g.beside(scores))
    weights = softmax(g, scores, g.pick([-1, -1, -1, -2]))
    if g.chance(0.4):
        is_nan = g.add("IsNaN", [weights], lambda x: bounds.jumping(np.isnan, x), BOOL)
        weights = where(g, is_nan, g.constant(0), weights)
    matmul(g, weights, v)


def rotation(g):
    """Rotary position embedding."""
    x = g.tensor(least=2)
    require(half := (x.shape[-1] or 0) // 2)
    first, second = (part(g, x, x.rank - 1, *ends) for ends in ((0, half), (half, 2**31 - 1)))
    if g.chance(0.4):
        cos, sin = g.operand(first), g.operand(first)
        low = binary(g, "Sub", binary(g, "Mul", first, cos), binary(g, "Mul", second, sin))
        high = binary(g, "Add", binary(g, "Mul", second, cos), binary(g, "Mul", first, sin))
        concat(g, [low, high], -1)
        return
    turned = concat(g, [unary(g, "Neg", second), first][:: g.pick([1, 1, -1])], -1)
    binary(g, "Add", binary(g, "Mul", x, g.operand(x)), binary(g, "Mul", turned, g.operand(x)))


def shuffle(g):
    """Reshape, Transpose and Reshape, as channel shuffles and DepthToSpace are spelled."""
    x = g.tensor(least=1, most=4)
    axis, factor = g.axis(x), g.pick([1, 2, 2, 3])
    require(x.shape[axis] and not x.shape[axis] % factor)
    y = reshape(g, x, [*x.shape[:axis], factor, x.shape[axis] // factor, *x.shape[axis + 1 :]])
    swapped = [*range(axis), axis + 1, axis, *range(axis + 2, y.rank)]
    y = transpose(g, y, swapped if g.chance(0.6) else g.random.permutation(y.rank).tolist())
    reshape(g, y, x.shape)


STEPS = [
    *[normalization, gate, attention] * 3,
    *(gelu, rectifier, exponentials, rotation, shuffle),
]
