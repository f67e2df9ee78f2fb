"""Tensors that no binding or no buffer holds, with both limits made small."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import Fail, FallbackWarning
from ortcore.testing import make_model, open_session, run_model
from ortcore_webgpu.device.adapters import open_gpu
from tests.plugins.cuda.support import NUMPY, assert_near, random
from tests.plugins.webgpu.support import check, provider, run

SMALL = {"level": "baseline", "maxStorageBufferBindingSize": 2048}
MAX_BUFFER = 2**14


@pytest.fixture(autouse=True)
def _small_buffers(driver, monkeypatch):
    monkeypatch.setattr(open_gpu(0, is_baseline=True), "max_buffer", MAX_BUFFER)


@pytest.mark.parametrize("rows", [100, 1000], ids=["in one buffer", "in several"])
def test_an_embedding_table_that_is_also_the_last_layer(rows):
    ids = np.array([rows - 1, -rows, rows // 2])
    nodes = [make_node("Gather", "ti", "e"), make_node("Gemm", "etb", "y", transB=1)]
    check(nodes, {"i": ids}, "ey", {"t": random(rows, 9), "b": random(rows)}, **SMALL)


@pytest.mark.parametrize("rows", [1, 40])
def test_weights_are_cut_along_their_depth(rows):
    nodes = [make_node("MatMul", "xw", "p"), make_node("Add", "pb", "y")]
    check(nodes, {"x": random(rows, 90)}, None, {"w": random(90, 70), "b": random(70)}, **SMALL)


def test_block_quantized_weights():
    codes = np.random.default_rng(0).integers(0, 256, (600, 2, 16), np.uint8)
    constants = {"c": codes, "s": random(600, 2), "t": codes.reshape(600, 32)}
    settings = {"domain": "com.microsoft", "block_size": 32}
    nodes = [make_node("GatherBlockQuantized", "tis", "e", **settings)]
    nodes.append(make_node("MatMulNBits", "ecs", "y", K=64, N=600, **settings))
    feed = {"i": np.array([599, 0, 301, 600])}
    (expected,) = run_model(make_model(nodes, feed, None, constants), feed, [NUMPY])
    assert_near(run(nodes, feed, None, constants, **SMALL)[0], expected)


def test_activations_are_cut_and_spread_over_arenas():
    nodes = [
        make_node("Conv", "xw", "c", pads=[1] * 4),
        make_node("Tanh", "c", "t"),
        make_node("MaxPool", "t", "p", kernel_shape=[3, 3], pads=[1] * 4),
        make_node("Softmax", "p", "s"),
        make_node("LayerNormalization", "tg", "n"),
        make_node("MatMul", "sn", "m"),
        make_node("Sum", "ctpsnm", "a"),
        make_node("ReduceMean", "ak", "y"),
    ]
    constants = {"w": random(8, 2, 3, 3) / 4, "g": random(6), "k": [2]}
    check(nodes, {"x": random(11, 2, 6, 6)}, None, constants, tolerance=1e-5, **SMALL)


@pytest.mark.parametrize(
    ("node", "reason"),
    [(make_node("Softmax", "x", "y"), "binding"), (make_node("Tile", "xr", "y"), "buffer")],
    ids=["binding", "buffer"],
)
def test_what_cannot_be_cut_runs_on_the_cpu(node, reason):
    feed = {"x": random(1000)}
    model = make_model([node], feed, None, {"r": [9]})
    with pytest.warns(FallbackWarning, match=f"larger than a {reason}"):
        (y,) = open_session(model, [provider(**SMALL), NUMPY]).run(None, feed)
    assert_near(y, run_model(model, feed, [NUMPY])[0])


def test_an_input_that_no_buffer_holds_is_a_plain_error():
    with pytest.raises(Fail, match=f"buffers hold at most {MAX_BUFFER:,}"):
        run([make_node("Neg", "x", "y")], {"x": random(MAX_BUFFER)}, **SMALL)
