"""How elementwise kernels walk their operands."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session

SUBTRACT = [make_node("Sub", ["a", "b"], ["y"])]


def free(dtype, rank):
    return np.dtype(dtype), [None] * rank


@pytest.mark.parametrize("threads", [1, 3])
def test_one_program_broadcasts_as_each_call_needs(threads):
    model = make_model(SUBTRACT, {"a": free("f4", 3), "b": free("f4", 3)})
    opened = session(model, num_of_threads=threads)
    for shape in [
        (3, 5, 7),
        (2, 1, 9),
        (4, 6, 1),
        (1, 1, 1),
        (2, 0, 3),
        (7, 301, 67),
        (3, 2, 9001),
    ]:
        for kept in np.ndindex(2, 2, 2, 2, 2, 2):
            a, b = (random(*np.where(kept[n : n + 3], shape, 1), seed=n) for n in (0, 3))
            assert_same_bits(opened.run(None, {"a": a, "b": b}), [a - b])


@pytest.mark.parametrize(("left", "right"), [((1,), (1,)), ((3,), (3,)), ((3,), (1,))])
def test_narrow_rows(left, right):
    types = {"a": (np.dtype("f4"), [None, *left]), "b": (np.dtype("f4"), [None, *right])}
    opened = session(make_model(SUBTRACT, types))
    for rows in (1, 5000):
        a, b = random(5000, *left), random(rows, *right, seed=1)
        assert_same_bits(opened.run(None, {"a": a, "b": b}), [a - b])


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.int64])
def test_a_transposing_copy_keeps_every_bit(dtype):
    nodes = [make_node("Transpose", ["x"], ["y"], perm=[2, 1, 0])]
    model = make_model(nodes, {"x": free(dtype, 3)})
    opened, generator = session(model), np.random.default_rng(0)
    for shape in [(1, 1, 1), (3, 2, 3000), (3000, 2, 3), (0, 2, 5), (16, 1, 16), (131, 3, 150)]:
        data = generator.bytes(np.prod(shape) * np.dtype(dtype).itemsize)
        x = np.frombuffer(data, dtype).reshape(shape)
        assert_same_bits(opened.run(None, {"x": x}), [x.T])
    assert_same_bits(run_every_way(model, {"x": x}), [x.T])


def test_a_chain_reads_transposed_operands():
    nodes = [
        make_node("Transpose", ["flags"], ["chosen"]),
        make_node("Transpose", ["a"], ["turned"]),
        make_node("Where", ["chosen", "turned", "b"], ["y"]),
    ]
    for rows, columns in [(131, 70), (2, 5000)]:
        a, b = random(rows, columns, dtype=np.float64), random(rows, dtype=np.float64)
        feed = {"flags": random(rows, columns, seed=1) > 0, "a": a, "b": b}
        expected = np.where(feed["flags"].T, a.T, b)
        assert_same_bits(run(make_model(nodes, feed), feed), [expected])
