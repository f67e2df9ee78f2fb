"""A length that keeps changing gets one plan for many, which is right at each of them."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.cuda.support import F32, NUMPY, assert_near, random
from tests.plugins.webgpu.support import open_strictly

LENGTHS = 5, 6, 7, 8, 9, 3, 2, 31, 64, 65, 300, 12, 1100, 1101, 10
CONSTANTS = {
    **{"zero": 0, "one": 1, "two": 2, "axes": [2], "pads": [0, 0, 2, 0, 0, -1]},
    **{"filters": random(9, 4, 3), "table": random(1200), "scales": np.float32([1, 1, 2])},
    **{"query": random(2, 1, 4)},
    **{"back": random(4, 3, 4), "gamma": random(4), "first": np.zeros((2, 1, 1), int)},
}
TRANSPOSE = make_node("Transpose", "x", "t", perm=[0, 2, 1])
POSITIONS = [
    make_node("Shape", "x", "s"),
    make_node("Gather", ["s", "two"], "n"),
    make_node("Range", ["zero", "n", "one"], "p"),
]
# Each reads "x", of shape [2, 4, length].
GRAPHS = {
    "rows": [TRANSPOSE, make_node("LayerNormalization", ["t", "gamma"], "y")],
    "depth": [TRANSPOSE, make_node("MatMul", "xt", "m"), make_node("Relu", "m", "y")],
    "attention": [
        TRANSPOSE,
        make_node("MatMul", ["query", "x"], "s"),
        make_node("Softmax", "s", "w"),
        make_node("MatMul", "wt", "y"),
    ],
    "softmax": [make_node("Softmax", "x", "y")],
    "mean": [make_node("ReduceMean", ["x", "axes"], "y")],
    "running total": [make_node("CumSum", ["x", "two"], "y", reverse=1)],
    "place": [make_node("ArgMax", "x", "a", axis=2), make_node("Cast", "a", "y", to=1)],
    "bytes": [
        make_node("Cast", "x", "b", to=3),
        make_node("Concat", "bb", "c", axis=2),
        make_node("Cast", "c", "y", to=1),
    ],
    "positions": [
        *POSITIONS,
        make_node("Sub", "np", "l"),
        make_node("Gather", ["table", "l"], "y"),
    ],
    "convolution": [make_node("Conv", ["x", "filters"], "y", pads=[1, 1], strides=[2])],
    "transposed": [make_node("ConvTranspose", ["x", "back"], "y", strides=[2])],
    "pool": [make_node("AveragePool", "x", "y", kernel_shape=[2], strides=[2], ceil_mode=1)],
    "pad": [make_node("Pad", ["x", "pads"], "y")],
    "reflect": [make_node("Pad", ["x", "pads"], "y", mode="edge")],
    "resize": [make_node("Resize", ["x", "", "scales"], "y", mode="linear")],
    "triangle": [make_node("Trilu", ["x", "one"], "y")],
    "groups": [make_node("GroupNormalization", ["x", "gamma", "gamma"], "y", num_groups=2)],
    "einsum": [make_node("Einsum", "xx", "y", equation="bil,bjl->ij")],
    "scatter": [
        make_node("Cast", ["first"], "u", to=1),
        make_node("ScatterElements", ["x", "first", "u"], "y", axis=2),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_each_length_is_right_and_builds_no_pipeline(counts, name):
    model = make_model(GRAPHS[name], {"x": (F32, [2, 4, None])}, None, CONSTANTS)
    session, reference = open_strictly(model), open_session(model, [NUMPY])
    session.run(None, {"x": random(2, 4, 4)})
    counts()
    for length in LENGTHS:
        feed = {"x": 3 * random(2, 4, length)}
        assert_near(*session.run(None, feed), *reference.run(None, feed), tolerance=1e-5)
    assert counts()["pipelines"] == 0
