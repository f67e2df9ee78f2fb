"""Seeded graphs that mix views, chains, products and reductions, against plain NumPy."""

import math

import numpy as np
import pytest
from onnx.helper import make_node

from tests.cuda_provider.support import F32, assert_near, session_for, softmax


class Graph:
    """Grows a graph and its float64 values together."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.feed = {"x": self.noise(2, 3, 4), "z": self.noise(4, 3, 8)}
        self.values = {name: array.astype(np.float64) for name, array in self.feed.items()}

    def noise(self, *shape):
        return self.rng.uniform(-1, 1, shape).astype(F32)

    def emit(self, value, op_type, *operands, **attributes):
        names = [
            x if isinstance(x, str) else f"c{len(self.nodes)}_{at}" for at, x in enumerate(operands)
        ]
        self.constants |= {name: x for name, x in zip(names, operands) if not isinstance(x, str)}
        name = f"v{len(self.nodes)}"
        self.nodes.append(make_node(op_type, names, [name], **attributes))
        self.values[name] = value
        return name

    def grow(self):
        name = self.rng.choice(list(self.values)[-4:])
        steps = [getattr(self, key) for key in dir(self) if key.startswith("step_")]
        self.rng.choice(steps)(str(name), self.values[name], int(self.rng.integers(3)))

    def step_transpose(self, name, x, axis):
        order = self.rng.permutation(3).tolist()
        self.emit(x.transpose(order), "Transpose", name, perm=order)

    def step_reshape(self, name, x, axis):
        first = math.gcd(x.size, int(self.rng.choice([1, 2, 3, 4, 6])))
        shape = self.rng.permutation([first, math.gcd(x.size // first, 4), -1]).tolist()
        self.emit(x.reshape(shape), "Reshape", name, shape)

    def step_slice(self, name, x, axis):
        start, step = int(self.rng.integers(x.shape[axis])), int(self.rng.choice([1, 2, -1]))
        part = x[(slice(None),) * axis + (slice(start, None, step),)]
        self.emit(part, "Slice", name, [start], [999 * step], [axis], [step])

    def step_concat(self, name, x, axis):
        if x.size < 200:
            self.emit(np.concatenate([x, x], axis), "Concat", name, name, axis=axis)

    def step_expand(self, name, x, axis):
        shape = [4 if size == 1 else size for size in x.shape]
        self.emit(np.broadcast_to(x, shape), "Expand", name, shape)

    def step_add(self, name, x, axis):
        fits = [
            k for k, v in self.values.items() if all(a in (1, b) for a, b in zip(v.shape, x.shape))
        ]
        other = str(self.rng.choice(fits))
        self.emit(x + self.values[other], "Add", name, other)

    def step_linear(self, name, x, axis):
        weight, bias = self.noise(x.shape[2], 4) / x.shape[2], self.noise(4)
        self.emit(x @ weight + bias, "Add", self.emit(x @ weight, "MatMul", name, weight), bias)

    def step_gram(self, name, x, axis):
        if x.shape[1] < 10 and abs(x).max() < 4:
            other = self.emit(x.swapaxes(1, 2), "Transpose", name, perm=[0, 2, 1])
            self.emit(x @ x.swapaxes(1, 2), "MatMul", name, other)

    def step_softmax(self, name, x, axis):
        self.emit(softmax(x, axis), "Softmax", name, axis=axis)

    def step_reduce(self, name, x, axis):
        self.emit(x.max(axis, keepdims=True), "ReduceMax", name, [axis])

    def step_borrowed(self, name, x, axis):
        self.emit(x.cumsum(axis), "CumSum", name, np.array(axis))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.usefixtures("gpu")
def test_a_random_graph(seed):
    graph = Graph(seed)
    while len(graph.nodes) < 20:
        graph.grow()
    read = {name for node in graph.nodes for name in node.input}
    made = [node.output[0] for node in graph.nodes]
    outputs = [name for name in made if name not in read or graph.rng.random() < 0.2]
    options = {"enable_cuda_graph": seed % 2, "min_num_runs_before_cuda_graph_capture": 1}
    session = session_for(graph.nodes, graph.feed, outputs, graph.constants, **options)
    session.run(None, {name: array[::-1] for name, array in graph.feed.items()})
    for name, output in zip(outputs, session.run(None, graph.feed)):
        exact = graph.values[name]
        assert_near(output, exact, tolerance=2e-5 / min(abs(exact).max() or 1, 1))
