"""A graph that grows together with its float64 values, for several feeds at once."""

import contextlib
from dataclasses import dataclass

import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.random_graphs import bounds

FLOAT, INT, BOOL = np.float32, np.int64, np.bool_
MAX_RANK = 5
_MAX_ELEMENTS = 2**15


class Misfit(ValueError):
    """A step does not suit the tensors that it drew."""


def require(condition):
    if not condition:
        raise Misfit


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: type
    # One for each feed.
    values: tuple[bounds.Bounded, ...]

    @property
    def shape(self):
        """With None for a size that differs between the feeds."""
        sizes = zip(*(value.shape for value in self.values))
        return tuple(each[0] if len(set(each)) == 1 else None for each in sizes)

    @property
    def rank(self):
        return len(self.shape)


class Graph:
    """The feeds are exact quarters, full-width numbers, and quarters with NaN and infinities."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.feeds = [], {}, {}, [{}, {}, {}]
        self.is_free = self.chance(0.5)
        shapes = self._shapes()
        self.tensors = [self._input("n", INT, shapes), self._input("keep", BOOL, shapes)]
        self.tensors += [self._input(name, FLOAT, shapes) for name in "zx"]

    def _shapes(self):
        rank = self.pick([0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5])
        # Equal sizes let a wrong axis pass unnoticed by shape checks; 17 leaves a vector's tail.
        common = self.pick([2, 3, 4, 6, 8])
        sizes = [1, 1, 2, 3, 5, 8, *[common] * 5, *([16, 17] if rank < 5 else [])]
        if self.chance(0.15):  # Among axes of one, a kernel may mistake the layout.
            sizes = [1, 1, 1, 2]
        first = [common] * rank if self.chance(0.2) else [self.pick(sizes) for _ in range(rank)]
        varies = [self.is_free and self.chance(0.1 if axis == 1 else 0.4) for axis in range(rank)]
        second = [self.pick(sizes) if free else size for size, free in zip(first, varies)]
        require(np.prod(first) <= _MAX_ELEMENTS / 4 and np.prod(second) <= _MAX_ELEMENTS / 4)
        is_named = [free or (self.is_free and self.chance(0.3)) for free in varies]
        self._declared = [f"d{at}" if free else first[at] for at, free in enumerate(is_named)]
        return first, second, first

    def _input(self, name, dtype, shapes):
        for number, (feed, shape) in enumerate(zip(self.feeds, shapes)):
            if dtype is not FLOAT:
                array = self.random.integers(-5, 6, shape)
            elif number == 1:
                array = self.random.standard_normal(shape) * self.pick([1, 1, 1, 1e-3, 10])
            else:
                array = self.random.integers(-12, 13, shape) / 4
            feed[name] = array = np.array(array > -3 if dtype is BOOL else array, dtype)
            if name == "x" and number == 2:
                for special in self.random.permutation([np.nan, np.inf, -np.inf])[:2]:
                    array.flat[self.random.integers(array.size)] = special
        self.inputs[name] = dtype, self._declared
        return Tensor(name, dtype, tuple(bounds.exact(feed[name]) for feed in self.feeds))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def axes(self, x, least=1):
        """Some distinct axes, most often the last ones."""
        require(x.rank >= least)
        count = self.pick([least, least, int(self.random.integers(least, x.rank + 1))])
        if self.chance(0.5):
            return tuple(range(x.rank - count, x.rank))
        return tuple(sorted(self.random.permutation(x.rank)[:count].tolist()))

    def axis(self, x):
        return self.axes(x)[-1]

    def tensor(self, dtype=FLOAT, least=0, most=MAX_RANK):
        """Mostly the newest, since fusions work on chains."""
        found = [t for t in self.tensors if t.dtype is dtype and least <= t.rank <= most]
        require(found)
        return found[-1] if self.chance(0.75) else self.pick(found)

    def constant(self, value, dtype=FLOAT):
        name = f"c{len(self.constants)}"
        self.constants[name] = array = np.asarray(value, dtype)
        return Tensor(name, dtype, (bounds.exact(array),) * len(self.feeds))

    def weights(self, *shape):
        require(None not in shape)
        if self.chance(0.5):
            return self.constant(self.random.integers(-2, 3, shape) / 2)
        return self.constant(self.random.standard_normal(shape))

    def beside(self, x, numbers=None):
        """A constant that broadcasts with `x`: one number, or several along any of its axes."""
        shape = [1] * self.pick([0, 0, 1, x.rank, x.rank, x.rank, min(x.rank + 1, MAX_RANK)])
        if x.rank and len(shape) >= x.rank and self.chance(0.8):
            for axis in self.axes(x):
                shape[axis - x.rank] = x.shape[axis] or 1
            while shape[:1] == [1] and self.chance(0.7):
                del shape[0]
        plain = [1, 2, -1, 3, 0, 6] + ([0.5, -0.25, 0.1] if x.dtype is FLOAT else [])
        return self.constant(self.random.choice(numbers or plain, shape), x.dtype)

    def operand(self, x):
        return self.tensor(x.dtype) if self.chance(0.4) else self.beside(x)

    def add(self, op_type, inputs, compute, dtype=None, **attributes):
        """A new node. `compute` gets the values of those `inputs` that are tensors.

        The others, arrays and numbers such as axes, become constants.
        """
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        with np.errstate(all="ignore"):
            values = tuple(compute(*each) for each in zip(*(x.values for x in tensors)))
        require(all(0 < v.value.size <= _MAX_ELEMENTS and v.value.ndim <= MAX_RANK for v in values))
        names = [self._name(x) for x in inputs]
        result = Tensor(f"v{len(self.nodes)}", dtype or tensors[0].dtype, values)
        self.nodes.append(make_node(op_type, names, [result.name], **attributes))
        self.tensors.append(result)
        return result

    def _name(self, operand):
        if operand is None or isinstance(operand, Tensor):
            return operand.name if operand else ""
        array = np.asarray(operand)
        return self.constant(array, array.dtype.type).name

    def attempt(self, step):
        """Take the step, or nothing of it if the shapes do not fit. Only its result is offered."""
        nodes, tensors = len(self.nodes), len(self.tensors)
        with contextlib.suppress(ValueError):
            step(self)
            if self.chance(0.9):
                del self.tensors[tensors:-1]
            return True
        del self.nodes[nodes:], self.tensors[tensors:]
        return False

    def outputs(self):
        read = {name for node in self.nodes for name in node.input}
        computed = [t for t in self.tensors if t.name not in self.inputs]
        return [t for t in computed if t.name not in read or self.chance(0.1)]

    def model(self, outputs):
        """With the feeds of those inputs that it has."""
        read = {name for node in self.nodes for name in node.input}
        inputs, constants = (
            {name: each for name, each in side.items() if name in read}
            for side in (self.inputs, self.constants)
        )
        model = make_model(self.nodes, inputs, [t.name for t in outputs], constants)
        return model, [{name: feed[name] for name in inputs} for feed in self.feeds]
