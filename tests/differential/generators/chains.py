"""Shape arithmetic as exporters write it, which the loader follows and folds."""

import numpy as np
from onnx.helper import make_node

from tests.differential.case import Case
from tests.differential.registry import generates


class _Chain:
    """Nodes under construction, and the shape that their last tensor has."""

    def __init__(self, draw):
        self.draw, self.nodes, self.constants = draw, [], {}
        self.x = draw.tensor(draw.shape(1, empty=False), special=False)
        self.tensor, self.shape = "x", list(self.x.shape)

    def add(self, op_type, *inputs, **attributes):
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(value, np.int64)
        return name

    def size(self, axis):
        """One dimension as a tensor of one element, by one of several routes."""
        route = self.draw.integer(0, 4)
        if route == 0:
            return self.add("Shape", self.tensor, start=axis, end=axis + 1)
        shape = self.add("Shape", self.tensor)
        if route == 1:
            return self.add("Slice", shape, [axis], [axis + 1])
        if route == 2:
            narrow = self.add("Cast", self.add("Gather", shape, [axis]), to=6)
            return self.add("Cast", narrow, to=7)
        if route == 3:
            return self.add("Unsqueeze", self.add("Gather", shape, axis - len(self.shape)), [0])
        return [self.shape[axis]]

    def sizes(self, axes):
        return [self.size(axis) for axis in axes]

    def join(self, sizes):
        return self.add("Concat", *sizes, axis=0)


def _reshape(chain):
    order = chain.draw.random.permutation(len(chain.shape)).tolist()
    sizes = chain.sizes(order)
    if chain.draw.chance():
        sizes[chain.draw.integer(0, len(order) - 1)] = [-1]
    return chain.add("Reshape", chain.tensor, chain.join(sizes)), [chain.shape[n] for n in order]


def _merge(chain):
    if len(chain.shape) < 2:
        return _reshape(chain)
    *kept, a, b = chain.sizes(range(len(chain.shape)))
    sizes = [[0] if chain.draw.chance(0.3) else size for size in kept] + [chain.add("Mul", a, b)]
    *front, a, b = chain.shape
    return chain.add("Reshape", chain.tensor, chain.join(sizes)), [*front, a * b]


def _expand(chain):
    axis = int(np.argmin(chain.shape))
    rest = [[1] if chain.draw.chance() else size for size in chain.sizes(range(len(chain.shape)))]
    target = chain.join([chain.size(axis), *rest])
    return chain.add("Expand", chain.tensor, target), [chain.shape[axis], *chain.shape]


def _halve(chain):
    axis = chain.draw.integer(0, len(chain.shape) - 1)
    start = chain.add("Div", chain.size(axis), [2])
    shape = [size - size // 2 * (n == axis) for n, size in enumerate(chain.shape)]
    return chain.add("Slice", chain.tensor, start, [2**63 - 1], [axis]), shape


def _add_positions(chain):
    length = chain.add("Squeeze", chain.size(len(chain.shape) - 1), [0])
    positions = chain.add("Cast", chain.add("Range", 0, length, 1), to=1)
    zeros = chain.add("ConstantOfShape", chain.join(chain.sizes(range(len(chain.shape)))))
    return chain.add("Sum", chain.tensor, positions, zeros), chain.shape


@generates("Shape")
def shape_arithmetic(draw):
    chain = _Chain(draw)
    for _ in range(draw.integer(1, 4)):
        step = draw.choice([_reshape, _merge, _expand, _halve, _add_positions])
        chain.tensor, chain.shape = step(chain)
    inputs = {"x": chain.x, **chain.constants}
    return Case(chain.nodes, inputs, [chain.tensor], {"": 18}, set(chain.constants))
