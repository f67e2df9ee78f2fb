"""Tries to refute the proof of independence on random graphs, with ONNX Runtime as the judge:
`python -m tests.frontends.serve.random_graphs FIRST_SEED LAST_SEED`."""

import sys

import numpy as np
import onnxruntime
from onnx.helper import make_node

import ortcore
from ortcore.frontend import make_context, prepare, read_arguments
from ortcore.testing import make_model
from ortcore_serve.independence.facts import NotProven
from ortcore_serve.independence.proof import prove_independence


def prove(model):
    loaded, _, settings = read_arguments(model, [], ortcore.SessionOptions())
    return prove_independence(prepare(loaded, settings, make_context(settings, loaded)))


def peer(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_batch_is_concatenation(session, proof, feeds):
    joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    alone = [session.run(None, feed) for feed in feeds]
    for found, axis, *parts in zip(session.run(None, joined), proof.output_axes.values(), *alone):
        for expected in parts if axis is None else [np.concatenate(parts, axis)]:
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


class Builder:
    """Axes and sizes are drawn blindly, so many graphs mix rows, and many cannot run."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants, self.values = rng, [], {}, ["x"]

    def pick(self, *items):
        return items[self.rng.integers(len(items))]

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(make_node(op_type, names, results, **attributes))
        return results[0]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def axis(self):
        return self.pick(0, 1, 1, 2, -1, -1, -2)

    def size(self):
        if self.rng.random() < 0.5:
            return [self.pick(-1, -1, 0, 1, 1, 2, 4)]
        size = self.add(
            "Gather", self.add("Shape", self.pick(*self.values)), [self.pick(0, 0, 1, -1)]
        )
        if self.rng.random() < 0.25:
            return self.add(self.pick("Mul", "Mul", "Div", "Add", "Sub"), size, [self.pick(1, 2)])
        return size

    def shape(self):
        return self.add("Concat", *(self.size() for _ in range(self.pick(1, 2, 3, 3, 4))), axis=0)

    def weights(self):
        shape = [self.pick(1, 4, 4) for _ in range(self.pick(1, 2, 3))]
        return self.rng.standard_normal(shape, np.float32)

    def positions(self):
        count = self.add("Range", 0, self.add("Squeeze", self.size()), 1)
        return self.add("Unsqueeze", count, self.pick([1], [0], [1, 2]))

    def flat_lookup(self, x):
        starts = self.add("Mul", self.positions(), self.size())
        flat = self.add("Reshape", x, self.pick([-1], [-1, 4], [-1, 16]))
        return self.add("Gather", flat, self.add("Add", starts, self.positions()))

    def grow(self):
        add, pick, axis = self.add, self.pick, self.axis
        x, other = self.values[-1], pick(*self.values, self.weights())
        step = pick(
            lambda: add(pick("Add", "Mul", "MatMul"), *pick((x, other), (other, x))),
            lambda: add("Gemm", x, other, transA=pick(0, 1), transB=pick(0, 1)),
            lambda: add(
                "Einsum", x, other, equation=pick("...i,...i->...", "ijk,ljk->il", "ijk,kl->lij")
            ),
            lambda: add(pick("Softmax", "LpNormalization", "Flatten"), x, axis=axis()),
            lambda: add("LayerNormalization", x, np.ones(1, np.float32), axis=axis()),
            lambda: add("ReduceSum", x, [axis()], keepdims=pick(0, 1)),
            lambda: add("CumSum", x, axis()),
            lambda: add("Transpose", x, perm=self.rng.permutation(pick(2, 3, 3, 4)).tolist()),
            lambda: add(pick("Squeeze", "Unsqueeze"), x, [axis()]),
            lambda: add("Concat", x, other, axis=axis()),
            lambda: add("Split", x, axis=axis(), num_outputs=2, outputs=2),
            lambda: add("TopK", x, [1], axis=axis(), outputs=2),
            lambda: add("Gather", x, pick(0, [0, -1], self.positions()), axis=axis()),
            lambda: add("Slice", x, [pick(0, 1)], pick([2**62], self.size()), [axis()]),
            lambda: add("Pad", x, [pick(0, 1), pick(0, 1)], "", [axis()]),
            lambda: add("Trilu", x),
            lambda: add(pick("Reshape", "Reshape", "Expand", "Tile"), x, self.shape()),
            lambda: add("Reshape", x, self.shape()),
            lambda: add("Add", x, add("ConstantOfShape", self.shape())),
            lambda: add("Add", x, add("Cast", pick(self.size(), self.positions()), to=1)),
            lambda: self.flat_lookup(x),
        )
        self.values.append(step())


def check(seed):
    """Whether the graph was proved and could be tried."""
    rng = np.random.default_rng(seed)
    builder = Builder(rng)
    for _ in range(builder.pick(1, 2, 2, 3)):
        builder.grow()
    inputs = {"x": (np.float32, ["n", builder.pick(4, "length"), 4])}
    model = make_model(builder.nodes, inputs, builder.values[-1:], builder.constants)
    try:
        proof = prove(model)
    except (NotProven, ortcore.OrtcoreError):
        return False
    counts = builder.pick((1, 3), (2, 2), (1, 1), (1, 2, 2))
    feeds = [{"x": rng.standard_normal((count, 4, 4), np.float32)} for count in counts]
    try:
        every_value = peer(make_model(builder.nodes, inputs, builder.values[1:], builder.constants))
        values = every_value.run(None, {"x": np.concatenate([feed["x"] for feed in feeds])})
    except Exception:  # The server would run each request alone.
        return False
    if not all(value.size for value in values):  # ONNX Runtime's Concat may then return garbage.
        return False
    try:
        assert_batch_is_concatenation(peer(model), proof, feeds)
    except Exception as error:
        raise AssertionError(f"Seed {seed} refutes the proof.") from error
    return True


if __name__ == "__main__":
    print(sum(map(check, range(*map(int, sys.argv[1:])))), "proofs held.")
