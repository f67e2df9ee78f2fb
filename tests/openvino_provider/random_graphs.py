"""Random graphs of many nodes, on OpenVINO beside NumPy, to find faults in OpenVINO's fusions.

python -m tests.openvino_provider.random_graphs FIRST LAST
"""

import sys
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.helper import make_node

from ortcore.testing import make_model, open_session

FLOAT, INT, BOOL = np.float32, np.int64, np.bool_
_CHANNELS = 8


@dataclass(frozen=True)
class Tensor:
    """Shapes are [batch, channels, rows, columns], in which a reduced axis has size 1."""

    name: str
    dtype: type
    # Rounding has not touched it, so it may go to a function with jumps or poles.
    exact: bool = True
    reduced: frozenset = frozenset()


class Graph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.tensors = [Tensor("x", FLOAT), Tensor("y", FLOAT), Tensor("n", INT)]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def tensor(self, dtype=FLOAT, exact=False, whole=False):
        """Mostly the newest, since fusions work on chains."""
        found = [t for t in self.tensors if t.dtype is dtype and t.exact >= exact]
        found = [t for t in found if not (whole and t.reduced)]
        return found[-1] if self.random.random() < 0.7 else self.pick(found)

    def constant(self, value, dtype=FLOAT):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return Tensor(name, dtype, reduced=frozenset(range(4)))

    def weights(self, *shape):
        return self.constant(self.random.integers(-2, 3, shape) / 2)

    def operand(self, dtype=FLOAT, exact=False):
        if self.random.random() < 0.5:
            return self.tensor(dtype, exact)
        shape = self.pick([(), (), (1,), (_CHANNELS,), (_CHANNELS, 1, 1), (1, 1, 1, 1)])
        numbers = [1, 2, -1, 3, 0, 6] if dtype is INT else [1, 2, -1, 0.5, 3, 0, 6, -0.25]
        constant = self.constant(self.random.choice(numbers, shape), dtype)
        spread = {3} if shape == (_CHANNELS,) else {1} if len(shape) == 3 else set()
        return Tensor(constant.name, dtype, reduced=constant.reduced - spread)

    def add(self, op_type, *inputs, dtype=None, exact=True, reduces=(), **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(make_node(op_type, [t.name for t in inputs], [name], **attributes))
        reduced = frozenset.intersection(*(t.reduced for t in inputs)) | set(reduces)
        dtype = dtype or inputs[0].dtype
        exact = dtype is not FLOAT or (exact and all(t.exact for t in inputs))
        self.tensors.append(Tensor(name, dtype, exact, reduced))
        return self.tensors[-1]

    def pair(self, dtype=FLOAT, exact=False):
        return [self.tensor(dtype, exact), self.operand(dtype, exact)][:: self.pick([1, -1])]


def _arithmetic(g):
    g.add(g.pick(["Add", "Sub", "Mul", "Mul", "Max", "Min"]), *g.pair(g.pick([FLOAT] * 3 + [INT])))


def _unsigned_zeros(g):
    """A pole would tell the sign of zero, which nothing promises to keep."""
    x = g.tensor(exact=True)
    return g.add(
        "Where", g.add("Equal", x, g.constant(0), dtype=BOOL), g.constant(0), x, dtype=FLOAT
    )


def _division(g):
    g.add("Div", g.operand(exact=True), _unsigned_zeros(g), exact=False)


def _scaling(g):
    dtype = g.pick([FLOAT, INT])
    op_type = "Div" if dtype is FLOAT else g.pick(["Div", "Mod"])
    g.add(op_type, g.tensor(dtype), g.constant(g.pick([2, 3, -4, 6]), dtype), exact=False)


def _smooth(g):
    names = "Sigmoid Tanh Erf Softplus HardSwish HardSigmoid Elu LeakyRelu Gelu Mish Softsign Selu"
    g.add(g.pick(names.split()), g.tensor(), exact=False)


def _kinked(g):
    name = g.pick(["Relu", "Relu", "Abs", "Neg", "Clip", "PRelu"])
    more = {
        "Clip": [g.constant(g.pick([0, -1])), g.constant(6)],
        "PRelu": [g.weights(_CHANNELS, 1, 1)],
    }
    g.add(name, g.tensor(whole=name == "PRelu"), *more.get(name, []))


def _jumping(g):
    name = g.pick(["Floor", "Ceil", "Round", "Sign", "Sqrt", "Log", "Reciprocal", "Exp"])
    x = _unsigned_zeros(g) if name == "Reciprocal" else g.tensor(exact=True)
    g.add(name, x, exact=name in ("Floor", "Ceil", "Round", "Sign"))


def _power(g):
    g.add("Pow", _unsigned_zeros(g), g.constant(g.pick([2, 2, 3, 0.5, -1, -0.5])), exact=False)


def _choice(g):
    name = g.pick(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"])
    condition = g.add(name, *g.pair(g.pick([FLOAT, INT]), exact=True), dtype=BOOL)
    if g.random.random() < 0.3:
        condition = g.add("Not", condition)
    dtype = g.pick([FLOAT, FLOAT, INT])
    if g.random.random() < 0.3:
        g.add("Cast", condition, dtype=dtype, to=1 if dtype is FLOAT else 7)
    else:
        g.add("Where", condition, *g.pair(dtype), dtype=dtype)


def _cast(g):
    if g.random.random() < 0.5:
        g.add("Cast", g.tensor(INT), dtype=FLOAT, to=1)
    else:
        x = g.tensor(exact=True)
        finite = g.add("Less", g.add("Abs", x), g.constant(1000), dtype=BOOL)
        g.add("Cast", g.add("Where", finite, x, g.constant(0), dtype=FLOAT), dtype=INT, to=7)


def _axes(g):
    return g.pick([[3], [3], [1], [2, 3], [1, 2, 3], [0], [2]])


def _reduction(g):
    name, axes = g.pick(["Sum", "Mean", "Max", "Min", "L2"]), _axes(g)
    exact = name in ("Sum", "Max", "Min")
    g.add(f"Reduce{name}", g.tensor(), g.constant(axes, INT), reduces=axes, exact=exact)


def _normalization(g):
    """Layer and RMS normalization, spelled out along any axes."""
    x, axes = g.tensor(exact=True, whole=True), _axes(g)

    def mean(tensor):
        return g.add("ReduceMean", tensor, g.constant(axes, INT), reduces=axes, exact=False)

    if g.random.random() < 0.5:
        x = g.add("Sub", x, mean(x))
    squares = g.add("Mul", x, x) if g.random.random() < 0.5 else g.add("Pow", x, g.constant(2))
    root = g.add("Sqrt", g.add("Add", mean(squares), g.constant(g.pick([0.5, 0.01]))))
    if g.random.random() < 0.5:
        result = g.add("Div", x, root)
    else:
        result = g.add("Mul", x, g.add("Div", g.constant(1), root))
    g.add("Mul", result, g.operand())


def _gate(g):
    x = g.tensor()
    inner = g.add("Mul", x, g.operand()) if g.random.random() < 0.5 else x
    g.add("Mul", x, g.add("Sigmoid", inner, exact=False))


def _softmax(g):
    g.add(g.pick(["Softmax", "LogSoftmax"]), g.tensor(), axis=g.pick([1, 3, -1, 2]), exact=False)


def _product(g):
    g.add("MatMul", g.tensor(whole=True), g.weights(_CHANNELS, _CHANNELS))


def _attention(g):
    q, k, v = (g.tensor(whole=True, exact=True) for _ in range(3))
    scores = g.add(
        "Mul", g.add("MatMul", q, g.add("Transpose", k, perm=[0, 1, 3, 2])), g.constant(1 / 64)
    )
    weights = g.add("Softmax", scores, axis=g.pick([-1, -1, 2]), exact=False)
    g.add("MatMul", weights, v)
    del g.tensors[-5:-1]


def _convolution(g):
    group, size = g.pick([1, 1, 2, _CHANNELS]), g.pick([1, 3])
    w = g.weights(_CHANNELS, _CHANNELS // group, size, size)
    bias = [g.weights(_CHANNELS)] * g.pick([0, 1])
    name = g.pick(["Conv"] * 3 + ["ConvTranspose"])
    g.add(name, g.tensor(whole=True), w, *bias, group=group, pads=[size // 2] * 4)


def _pool(g):
    name, x = g.pick(["MaxPool", "AveragePool"]), g.tensor(whole=True)
    if g.random.random() < 0.5:
        g.add(name, x, kernel_shape=[3, 3], pads=[1] * 4, exact=name == "MaxPool")
    else:
        padded = g.add("Pad", x, g.constant([0, 0, 1, 1] * 2, INT), g.constant(g.pick([0, 0, 1])))
        g.tensors.pop()
        g.add(name, padded, kernel_shape=[3, 3], exact=name == "MaxPool")


def _movement(g):
    x, axis = g.tensor(g.pick([FLOAT, FLOAT, INT]), whole=True), g.pick([1, 3])
    if g.random.random() < 0.3:
        g.add("Transpose", x, perm=[0, 3, 2, 1])
    elif g.random.random() < 0.5:
        g.add("Gather", x, g.constant(g.random.permutation(_CHANNELS), INT), axis=axis)
    else:
        joined = g.add("Concat", x, g.tensor(x.dtype, whole=True), axis=axis)
        g.tensors.pop()
        bounds = g.pick([(3, 11, 1), (0, 99, 2), (-1, -99, -2)])
        g.add("Slice", joined, *(g.constant([n], INT) for n in (*bounds[:2], axis, bounds[2])))


_STEPS = [
    *[_arithmetic] * 5,
    *[_kinked, _smooth, _product, _convolution, _choice] * 2,
    *(_division, _scaling, _jumping, _power, _cast, _reduction, _normalization, _gate, _softmax),
    *(_attention, _pool, _movement),
]


def build(seed):
    g = Graph(seed)
    for _ in range(g.random.integers(3, 9)):
        g.pick(_STEPS)(g)
    read = {name for node in g.nodes for name in node.input}
    outputs = [node.output[0] for node in g.nodes if node.output[0] not in read]
    shape = [g.pick(["batch", 1, 2]), _CHANNELS, g.pick(["rows", 3]), _CHANNELS]
    inputs = {"x": (FLOAT, shape), "y": (FLOAT, shape), "n": (INT, shape)}
    return make_model(g.nodes, inputs, outputs, g.constants), shape


def _feed(random, shape, special):
    feed = {name: (random.integers(-12, 13, shape) / 4).astype(FLOAT) for name in "xy"}
    if special:
        feed["x"].flat[random.integers(feed["x"].size, size=3)] = np.nan, np.inf, -np.inf
    return feed | {"n": random.integers(-5, 6, shape)}


def _difference(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} in place of {expected.dtype}{expected.shape}"
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    margin = 2e-5 * max(1, finite.max(initial=0)) if expected.dtype == FLOAT else 0
    agree = np.isclose(actual, expected, 1e-4 if margin else 0, margin, equal_nan=True)
    if agree.all():
        return None
    return f"{(~agree).sum()} differ: {actual[~agree][0]} in place of {expected[~agree][0]}"


def fault(seed):
    """What goes wrong over several calls, which reach the general, careful and fixed networks."""
    model, declared = build(seed)
    ours = open_session(model, [("OpenVINOExecutionProvider", {"specialize_after": 2})])
    exact = open_session(model, ["NumPyExecutionProvider"])
    random = np.random.default_rng(seed)
    for call, (batch, rows) in enumerate([(1, 4), (3, 1), (1, 4), (1, 4), (1, 4)]):
        shape = [{"batch": batch, "rows": rows}.get(size, size) for size in declared]
        feed = _feed(random, shape, special=call == 4)
        for port, *pair in zip(model.graph.output, ours.run(None, feed), exact.run(None, feed)):
            if found := _difference(*pair):
                return f"call {call}, output {port.name}: {found}"
        ours._engine.program.settle()
    failed = [entry.reason for entry in ours.explain().declined if entry.code == "compile"]
    return failed[0] if failed else None


def main(first, last):
    warnings.simplefilter("ignore")
    for seed in range(first, last):
        print(seed, end="\r", file=sys.stderr)
        if found := fault(seed):
            print(f"seed {seed}: {found}\n{onnx.printer.to_text(build(seed)[0].graph)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
