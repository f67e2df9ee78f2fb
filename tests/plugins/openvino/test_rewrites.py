"""Each rule against the graph that it replaces, and against graphs that only look like it."""

import math

import ml_dtypes
import numpy as np
import pytest

from ortcore.testing import run_model
from tests.plugins.openvino.support import (
    NUMPY,
    Nodes,
    check,
    dynamic,
    floats,
    notes,
    relative_error,
    session_for,
)


def rewritten(g, feed, inputs=None, outputs=None, **options):
    """The notes of a session that has given NumPy's answer."""
    model = g.model(inputs or dynamic(feed), outputs, **options)
    session = session_for(model)
    check(session, model, feed)
    return notes(session)


def layer_norm(axes=(-1,), variance_axes=None, power=2.0, centre="x", reciprocal=False):
    g = Nodes()
    centred = g.Sub("x", g.ReduceMean(centre, axes))
    squares = g.Pow(centred, power) if power else g.Mul(centred, centred)
    root = g.Sqrt(g.Add(1e-3, g.ReduceMean(squares, variance_axes or axes)))
    g.Mul(g.Reciprocal(root), centred) if reciprocal else g.Div(centred, root)
    return g


@pytest.mark.parametrize(
    ("form", "fused"),
    [
        ({}, True),
        ({"power": None}, True),
        ({"axes": [1, 2]}, True),
        ({"reciprocal": True}, True),
        ({"axes": [1]}, False),
        ({"variance_axes": [1, 2]}, False),
        ({"power": 4.0}, False),
        ({"centre": "other"}, False),
    ],
)
def test_layer_normalization(form, fused):
    feed = {"x": floats(2, 5, 6), "other": floats(2, 5, 6, seed=1)}
    assert ("layer normalization" in rewritten(layer_norm(**form), feed)) == fused


def erf_gelu(g, root=2**0.5, half=0.5, one=1.0, gated="x"):
    g.Mul(g.Mul(gated, g.Add(g.Erf(g.Div("x", root)), one)), half)


def halved_first(g):
    g.Mul(g.Mul(0.5, "x"), g.Add(1.0, g.Erf(g.Mul("x", math.sqrt(0.5)))))


def tanh_gelu(g, cubic=0.044715, power=3.0):
    inner = g.Mul(g.Add("x", g.Mul(g.Pow("x", power), cubic)), math.sqrt(2 / math.pi))
    g.Mul(g.Mul("x", 0.5), g.Add(g.Tanh(inner), 1.0))


def factored_tanh_gelu(g):
    inner = g.Mul(g.Mul("x", 0.7978845608), g.Add(1.0, g.Mul(g.Mul("x", 0.044715), "x")))
    g.Mul("x", g.Mul(0.5, g.Add(1.0, g.Tanh(inner))))


@pytest.mark.parametrize(
    ("write", "form", "fused"),
    [
        (erf_gelu, {}, True),
        (halved_first, {}, True),
        (tanh_gelu, {}, True),
        (factored_tanh_gelu, {}, True),
        (erf_gelu, {"root": 1.4}, False),
        (erf_gelu, {"root": 1.414}, False),
        (erf_gelu, {"half": 0.51}, False),
        (erf_gelu, {"one": 1.1}, False),
        (erf_gelu, {"gated": "other"}, False),
        (erf_gelu, {"half": np.full((1, 1, 1), 0.5, np.float32)}, False),
        (tanh_gelu, {"cubic": 0.045}, False),
        (tanh_gelu, {"power": 2.0}, False),
    ],
)
def test_gelu(write, form, fused):
    write(g := Nodes(), **form)
    assert ("GELU" in rewritten(g, {"x": 2 * floats(9, 8), "other": floats(9, 8, seed=1)})) == fused


def attention(axis=-1, guard=None, merged=False, target=None, scale=0.25):
    g = Nodes()
    if merged:  # As PyTorch exports the keys' transpose.
        shape = g.Shape("k")
        length, size = g.Slice(shape, [2], [3]), g.Slice(shape, [3], [4])
        flat = g.Transpose(g.Reshape("k", g.Concat([-1], length, size, axis=0)), perm=[0, 2, 1])
        lead = g.Slice(shape, [0], [2]) if target is None else target
        columns = g.Reshape(flat, g.Concat(lead, size, length, axis=0))
    else:
        columns = g.Transpose("k", perm=[0, 1, 3, 2])
    scores = g.Div(g.MatMul(g.Mul("q", scale), columns), 2.0)
    g.weights = weights = g.Softmax(g.Add("mask", scores), axis=axis)
    if guard is not None:
        weights = g.Where(g.IsNaN(weights), guard, weights)
    g.MatMul(weights, "v")
    return g


def attention_feed():
    feed = {name: floats(2, 2, 5, 4, seed=seed) for seed, name in enumerate("qkv")}
    return feed | {"mask": floats(2, 1, 5, 5, seed=3)}


@pytest.mark.parametrize(
    ("form", "fused"),
    [
        ({}, True),
        ({"guard": 0.0}, True),
        ({"merged": True}, True),
        ({"merged": True, "target": [2, 2]}, True),
        ({"scale": floats(4)}, True),
        ({"axis": 2}, False),
        ({"guard": 1.0}, False),
    ],
)
def test_attention(form, fused):
    assert ("attention" in rewritten(attention(**form), attention_feed())) == fused


@pytest.mark.parametrize("query_heads", [1, 2])
def test_attention_with_a_known_number_of_heads(query_heads):
    feed = attention_feed() | {"q": floats(2, query_heads, 5, 4)}
    inputs = {name: (np.float32, [None, x.shape[1], None, None]) for name, x in feed.items()}
    assert "attention" in rewritten(attention(), feed, inputs)


def test_attention_whose_weights_are_read_is_left_alone():
    g = attention()
    assert "attention" not in rewritten(g, attention_feed(), None, [g.weights, *g.nodes[-1].output])


@pytest.mark.parametrize("guard", [None, 0.0])
@pytest.mark.parametrize("constant", [False, True])
def test_attention_with_a_row_wholly_masked(guard, constant):
    g, feed = attention(guard=guard), attention_feed()
    feed["mask"][0, 0, 1] = feed["mask"][1, 0, :, 2] = -np.inf
    if constant:
        g.constants["mask"] = feed.pop("mask")
    assert "attention" in rewritten(g, feed)


def classifier(index=0, axis=1, mix_rows=False):
    g = Nodes()
    g.hidden = hidden = g.Add(g.MatMul("x", floats(8, 8, seed=1)), "skip")
    hidden = g.LayerNormalization(hidden, floats(8, seed=2), axis=1 if mix_rows else -1)
    g.Gather(g.Add(g.MatMul(g.Relu(hidden), floats(8, 8, seed=3)), hidden), index, axis=axis)
    return g


@pytest.mark.parametrize("skip_rows", [1, 5])
@pytest.mark.parametrize(
    ("form", "narrowed"),
    [
        ({}, True),
        ({"index": -1}, True),
        ({"index": [0]}, True),
        ({"axis": 0}, True),
        ({"mix_rows": True}, True),
        ({"index": 2}, False),
        ({"index": [0, 1]}, False),
        ({"axis": 2}, False),
    ],
)
def test_only_the_row_that_is_read_is_computed(form, narrowed, skip_rows):
    feed = {"x": floats(3, 5, 8), "skip": floats(3, skip_rows, 8, seed=4)}
    inputs = {name: (np.float32, [None, None, 8]) for name in feed}
    assert ("rows" in rewritten(classifier(**form), feed, inputs)) == narrowed


def test_rows_that_another_output_reads_are_kept():
    g, feed = classifier(), {"x": floats(3, 5, 8), "skip": floats(3, 5, 8, seed=4)}
    rewritten(g, feed, feed, [g.hidden, *g.nodes[-1].output])


def dynamically_quantized(w, *, signed=True, per_column=True, other_scale=None):
    g, low = Nodes(), np.minimum(w.min(0 if per_column else None), 0)
    if signed:
        scale = np.abs(w).max(0 if per_column else None) / 127
        zero = np.zeros(scale.shape, np.int8)
    else:
        scale = (w.max(0 if per_column else None) - low) / 255
        zero = np.round(-low / scale).astype(np.uint8)
    limits = np.iinfo(zero.dtype)
    codes = np.clip(np.round(w / scale) + zero, limits.min, limits.max).astype(zero.dtype)
    x, x_scale, x_zero = g.DynamicQuantizeLinear("x", outputs=3)
    sums = g.Cast(g.MatMulInteger(x, codes, x_zero, zero), to=1)
    g.Mul(sums, g.Mul(other_scale or x_scale, scale))
    return g


@pytest.mark.parametrize("width", [16, 256])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("form", [{}, {"signed": False}, {"signed": False, "per_column": False}])
def test_dynamic_quantization_is_no_further_from_the_float_product(width, positive, form):
    x, w = floats(2, 9, width), floats(width, width, seed=1)
    feed = {"x": np.maximum(x, 0) if positive else x}
    model, exact = dynamically_quantized(w, **form).model(feed), feed["x"].astype(np.float64) @ w
    session = session_for(model, fuse_dynamic_quantization=True)
    (as_written,) = run_model(model, feed, [NUMPY])
    assert relative_error(session.run(None, feed)[0], exact) <= relative_error(as_written, exact)
    assert "fuse_dynamic_quantization" in notes(session)

    session = session_for(model)
    check(session, model, feed)
    assert "quantization" not in notes(session)


def test_dynamic_quantization_with_another_scale_is_computed_as_written():
    g, feed = dynamically_quantized(floats(16, 16, seed=1), other_scale=0.5), {"x": floats(3, 16)}
    session = session_for(model := g.model(feed), fuse_dynamic_quantization=True)
    check(session, model, feed)
    assert "quantization" not in notes(session)


def test_a_statically_quantized_network_is_within_one_step():
    g, step, feed = Nodes(), np.float32(0.05), {"x": floats(1, 64, 8, 8)}

    def requantized(value):
        return g.DequantizeLinear(g.QuantizeLinear(value, step, np.uint8(120)), step, np.uint8(120))

    codes = np.random.default_rng(1).integers(-127, 128, (64, 64, 3, 3), np.int8)
    w = g.DequantizeLinear(codes, np.linspace(4e-4, 8e-4, 64, dtype=np.float32), axis=0)
    requantized(g.Conv(requantized("x"), w, floats(64, seed=2), pads=[1] * 4))
    model = g.model(feed)
    steps = abs(session_for(model).run(None, feed)[0] - run_model(model, feed, [NUMPY])[0]) / step
    assert steps.max() < 1.01 and (steps > 0.5).mean() < 0.01


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", ["int4", "uint4"])
def test_blocks_of_4_bit_weights(kind, axis):
    g, random, dtype = Nodes(), np.random.default_rng(0), getattr(ml_dtypes, kind)
    blocks = (2, 64)[:: 1 - 2 * axis]
    codes, zeros = (
        (random.integers(0, 16, shape) - 8 * (kind == "int4")).astype(dtype)
        for shape in ((64, 64), blocks)
    )
    g.MatMul("x", g.DequantizeLinear(codes, floats(*blocks) / 50, zeros, axis=axis, block_size=32))
    rewritten(g, {"x": floats(5, 64)})
