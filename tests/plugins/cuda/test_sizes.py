"""Sizes beyond a grid's axes, and beyond 32 bits."""

import numpy as np
import pytest
from onnx.helper import make_node

from tests.plugins.cuda.support import (
    F32,
    assert_launched,
    assert_near,
    layer_norm,
    random,
    run,
    softmax,
    wide,
)

pytestmark = pytest.mark.usefixtures("gpu")


def test_every_kernel_loops_when_the_grid_is_too_small(gpu, monkeypatch):
    monkeypatch.setattr("ortcore_cuda.planning.launches._MAX_BLOCKS", 2)
    if gpu:
        gpu.max_blocks = 2
    x, skip, gamma = random(5, 20, 40), random(20, 40), random(40)
    nodes = [
        make_node("Softmax", ["x"], ["softmax"]),
        make_node("SkipLayerNormalization", "xsg", ["norm"], domain="com.microsoft", epsilon=1e-5),
        make_node("ReduceSum", ["x", "last"], ["sum"]),
        make_node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        make_node("MatMul", ["x", "k"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "x"], ["attended"]),
        make_node("MaxPool", ["x"], ["pooled"], kernel_shape=[2], strides=[2]),
    ]
    constants = {"s": skip, "g": gamma, "last": [2]}
    (exact,) = wide(x)
    expected = {
        "softmax": softmax(exact),
        "norm": layer_norm(exact + skip, gamma, 0),
        "sum": exact.sum(2, keepdims=True),
        "attended": softmax(exact @ exact.swapaxes(1, 2)) @ exact,
        "pooled": exact.reshape(5, 20, 20, 2).max(3),
    }
    for y, want in zip(run(nodes, {"x": x}, [*expected], constants), expected.values()):
        assert_near(y, want)
    kernels = "softmax", "layer_norm", "reduce", "attention", "pool", "elementwise"
    assert_launched(gpu, dict.fromkeys(kernels, 1))


@pytest.mark.parametrize(
    ("left", "right"),
    [((70001, 1, 3), (70001, 3, 3)), ((2, 3), (70001, 3, 1)), ((2**20 + 1, 3), (3, 3))],
    ids=str,
)
def test_a_long_batch_of_products_is_cut_for_cublaslt(gpu, left, right):
    a, b = random(*left), random(*right)
    bias = random(right[-1])
    nodes = [make_node("MatMul", "ab", "p"), make_node("Add", "pc", "y")]
    assert_near(run(nodes, {"a": a, "b": b}, None, {"c": bias})[0], np.matmul(*wide(a, b)) + bias)
    assert_launched(gpu, {"matmul (cuBLASLt)+bias": 2})


def test_a_long_batch_of_images_is_cut_for_cudnn(gpu):
    x, w = random(70001, 1, 3), random(1, 1, 3)
    (y,) = run([make_node("Conv", "xw", "y")], {"x": x}, None, {"w": w})
    assert_near(y, (wide(x)[0] * w).sum(2, keepdims=True))
    assert_launched(gpu, {"conv (cuDNN)": 2})


def test_a_stride_beyond_32_bits_is_not_given_to_cudnn():
    x, w = random(1, 1, 5), random(1, 1, 2)
    (y,) = run([make_node("Conv", "xw", "y", strides=[2**32 + 1])], {"x": x}, None, {"w": w})
    assert_near(y, (wide(x)[0][..., :2] * w).sum(2, keepdims=True))


def test_a_window_costs_only_what_it_covers():
    x, size = random(1, 2, 3, 3), [2**40] * 2
    node = make_node("AveragePool", "x", "y", kernel_shape=size, strides=size, ceil_mode=1)
    assert_near(run([node], {"x": x})[0], wide(x)[0].mean((2, 3), keepdims=True))


def test_arithmetic_on_shapes_has_64_bits():
    nodes = [make_node("Shape", "x", "n"), make_node("Mul", "nc", "y")]
    assert run(nodes, {"x": np.zeros(3, F32)}, None, {"c": 2**40})[0].tolist() == [3 * 2**40]
