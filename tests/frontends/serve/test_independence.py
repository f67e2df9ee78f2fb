"""Which graphs are proved to keep rows apart. ONNX Runtime judges those that are."""

import numpy as np
import onnx
import pytest

from benchmarks import models
from ortcore_serve.independence.facts import NotProven
from tests.frontends.serve import random_graphs
from tests.frontends.serve.random_graphs import assert_batch_is_concatenation, peer, prove

RNG = np.random.default_rng(0)
WEIGHTS = {"w": (4, 4), "filters": (2, 4, 1), "gates": (1, 4, 4), "one": (), "c": (4,)}
ROWS = "s = Shape(x)  n = Gather(s, zero)  length = Gather(s, first)"
PLACES = f"{ROWS}  r = Range(zero, n, first)  rows = Unsqueeze(r, a1)"
FLAT = f"{PLACES}  k = Range(zero, length, first)  f = Reshape(x, by4)"


def model(body, opset=21):
    """From x, of the shape [n, length, 4], to y."""
    parsed = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "other": 1]>
        g (float[n, length, 4] x) => (y)
        <int64 zero = {{0}}, int64 first = {{1}}, int64[1] a0 = {{0}}, int64[1] a1 = {{1}},
         int64[1] free = {{-1}}, int64[2] by4 = {{-1, 4}}, int64[2] by8 = {{-1, 8}},
         bool yes = {{1}}, float[3] wider = {{1, 1, 2}}, float[3] taller = {{2, 1, 1}}>
        {{ {body} }}""")
    for name, shape in WEIGHTS.items():
        array = np.float32(RNG.standard_normal(shape))
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), name))
    return parsed


@pytest.mark.parametrize(
    ("axis", "body"),
    [
        (0, "p = MatMul(x, w)  y = Softmax(p)"),
        (0, "t = Transpose<perm=[0, 2, 1]>(x)  y = MatMul(x, t)"),
        (0, "t = Transpose<perm=[0, 2, 1]>(x)  y = Conv(t, filters)"),
        (0, "flat = Reshape(x, by4)  p = Gemm(flat, w, c)  s = Shape(x)  y = Reshape(p, s)"),
        (0, "y = Reshape(x, by4)"),
        (0, 'y = Resize<mode="linear">(x, "", wider)'),
        (0, "y = Dropout(x)"),
        (0, "y = QuantizeLinear<axis=2>(x, c)"),
        (0, "i = ArgMax<axis=2>(x)  y = GatherElements<axis=2>(x, i)"),
        (0, "i = ArgMax<axis=1, keepdims=0>(x)  m = Mod(i, first)  y = Gather(w, m)"),
        (1, "i = ArgMax<axis=2>(x)  y = ai.onnx.ml.ArrayFeatureExtractor(c, i)"),
        (1, "t = Transpose<perm=[1, 0, 2]>(x)  all, y = RNN<hidden_size=4>(t, gates, gates)"),
        (None, f"{ROWS}  y = Range(zero, length, first)"),
        (0, f"{FLAT}  m = Mul(rows, length)  i = Add(m, k)  y = Gather(f, i)"),
        (
            0,
            f"""{PLACES}  z = Max(rows, rows)  t = Shape(z)  o = Expand(zero, t)
            i = Concat<axis=-1>(rows, o)  y = GatherND(x, i)""",
        ),
    ],
)
def test_independent_rows_are_proved(axis, body):
    graph = model(body)
    proof = prove(graph)
    assert proof.output_axes == {"y": axis}
    feeds = [{"x": RNG.standard_normal((count, 3, 4), np.float32)} for count in (1, 3, 2)]
    assert_batch_is_concatenation(peer(graph), proof, feeds)


@pytest.mark.parametrize(
    ("culprit", "body"),
    [
        ("Softmax", "y = Softmax<axis=0>(x)"),
        ("Softmax", "t = Transpose(x)  p = Softmax(t)  y = Transpose(p)"),
        ("ReduceMean", "m = ReduceMean(x, a0)  y = Sub(x, m)"),
        ("ReduceMax", "m = ReduceMax(x)  y = Div(x, m)"),
        ("DynamicQuantizeLinear", "y, scale, point = DynamicQuantizeLinear(x)"),
        ("CumSum", "y = CumSum(x, zero)"),
        ("LayerNormalization", "y = LayerNormalization<axis=0>(x, c)"),
        ("BatchNormalization", "y, m, v = BatchNormalization<training_mode=1>(x, c, c, c, c)"),
        ("MaxPool", "p, y = MaxPool<kernel_shape=[1]>(x)"),
        ("MatMul", "f = Flatten(x)  t = Transpose(f)  y = MatMul(f, t)"),
        ("RNN", "y = RNN<hidden_size=4>(x, gates, gates)"),
        ("Resize", 'y = Resize(x, "", taller)'),
        ("Reshape", "y = Reshape(x, by8)"),
        ("Reshape", "t = Transpose(x)  y = Reshape(t, free)"),
        ("Squeeze", "y = Squeeze(x)"),
        ("Add", "m = ReduceSum<keepdims=0>(x, a1)  y = Add(m, w)"),
        ("Concat", "y = Concat<axis=0>(x, x)"),
        ("NonZero", "y = NonZero(x)"),
        (
            "ai.onnx.ml.Scaler",
            "m = Reshape(x, free)  y = ai.onnx.ml.Scaler<scale=[2.0], offset=[0.0]>(m)",
        ),
        ("Cast", f"{ROWS}  f = Cast<to=1>(n)  y = Div(x, f)"),
        ("Size", "y = Size(x)"),
        ("output 'y'", "y = Shape(x)"),
        ("output 'y'", f"{PLACES}  y = Cast<to=1>(rows)"),
        ("Gather", f"{FLAT}  i = Add(rows, k)  y = Gather(f, i)"),
        ("Gather", f"{FLAT}  m = Mul(rows, length)  i = Add(m, free)  y = Gather(f, i)"),
        ("RandomNormal", "noise = RandomNormal<shape=[4]>()  y = Add(x, noise)"),
        ("Dropout", "y = Dropout(x, one, yes)"),
        ("other.Custom", "k = other.Custom(c)  y = Add(x, k)"),
        (
            "Loop",
            """y = Loop(first, "", c) <body = b (int64 i, bool go, float[4] a) => (bool on, z)
            { on = Identity(go)  m = ReduceSum<keepdims=0>(x)  z = Add(a, m) }>""",
        ),
    ],
)
def test_what_may_mix_rows_is_named(culprit, body):
    with pytest.raises(NotProven, match=f"^(the )?{culprit} "):
        prove(model(body))


def test_old_softmax_spans_all_later_axes():
    body = "t = Transpose(x)  y = Softmax<axis=1>(t)"
    assert prove(model(body, opset=13)).output_axes == {"y": 2}
    with pytest.raises(NotProven):
        prove(model(body, opset=11))


def test_no_random_graph_refutes_its_proof():
    assert sum(map(random_graphs.check, range(400))) > 30


def test_minilm_is_proved_unless_it_is_quantized_dynamically(minilm, minilm_int8):
    feeds = [models.feed("minilm", count, 6, seed=count) for count in (1, 2)]
    assert_batch_is_concatenation(peer(onnx.load(minilm)), prove(minilm), feeds)
    with pytest.raises(NotProven, match="DynamicQuantizeLinear"):
        prove(minilm_int8)
