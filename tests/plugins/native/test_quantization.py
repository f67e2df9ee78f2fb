import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnx.reference import ReferenceEvaluator

from ortcore.testing import make_model, open_session
from ortcore_native import target
from ortcore_native.kernels import integer_packing
from ortcore_native.kernels.integer_matmul import Form
from ortcore_native.kernels.quantization import dequantized as dequantize
from tests.plugins.native import aarch64
from tests.plugins.native.quantized import integers
from tests.plugins.native.support import (
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    runnable_cpus,
    session,
)

U8, I8 = np.uint8, np.int8


def free(feed):
    return {name: (x.dtype, [None] * x.ndim) for name, x in feed.items()}


def numpy_answer(model, feed):
    return open_session(model, [NUMPY], strict=True).run(None, feed)


def notes(opened):
    return " ".join(opened.explain().partitions[0].notes)


def integer_product(feed, constants):
    given = feed | constants
    names = ["a", "b", *(name if name in given else "" for name in ("az", "bz"))]
    model = make_model([make_node("MatMulInteger", names, ["y"])], free(feed), None, constants)
    a, b, az, bz = (np.asarray(given.get(name, 0), np.int64) for name in ("a", "b", "az", "bz"))
    return model, ((a - (az[:, None] if az.ndim else az)) @ (b - bz)).astype(np.int32)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("left", "right", "rows", "columns"),
    [(U8, I8, (), ()), (I8, I8, (9,), (70,)), (U8, U8, (), (70,)), (I8, U8, (9,), ())],
)
def test_integer_products_are_exact(left, right, rows, columns, is_constant):
    feed = {"a": integers(left, 9, 53), "az": integers(left, *rows, seed=1)}
    weights = {"b": integers(right, 53, 70), "bz": integers(right, *columns, seed=2)}
    feed, constants = (feed, weights) if is_constant else (feed | weights, {})
    model, expected = integer_product(feed, constants)
    assert_same_bits(run(model, feed), [expected])


@pytest.mark.parametrize("form", [Form(True), *(Form(False, run) for run in (1, 2, 4))])
def test_no_form_saturates(form, monkeypatch):
    monkeypatch.setattr(integer_packing, "fastest_form", lambda *_: form)
    a, b = integers(U8, 110, 72), integers(I8, 72, 100)
    a[:50], b[:, 0], b[:, 99], b[:, 40], b[:, 41] = 255, -128, 127, 32, -33
    model, expected = integer_product({"a": a}, {"b": b})
    assert_same_bits(run_every_way(model, {"a": a}), [expected])
    for cpu in runnable_cpus():
        opened = session(model, cpu=cpu)
        for rows in range(8):
            assert_same_bits(opened.run(None, {"a": a[:rows]}), [expected[:rows]])


@pytest.mark.parametrize(
    ("spread", "form"),
    [(10, Form(False, 4)), (18, Form(False, 2)), (27, Form(False, 1)), (60, Form(True))],
)
def test_smaller_weights_get_a_faster_form(spread, form):
    weights = (random(256, 256) * spread).clip(-127, 127).astype(I8)
    haswell = target.named("haswell", "x86_64-unknown-linux-gnu")
    assert integer_packing.fastest_form(weights, 0, haswell, few_rows=1) == form


def test_large_weights_are_added_for_rows_at_any_distance(monkeypatch):
    monkeypatch.setattr(integer_packing, "fastest_form", lambda *_: Form(False, 2))
    a, b = integers(U8, 30, 67), integers(I8, 64, 40)
    constants = {"b": b, "start": np.array([1]), "end": np.array([65])}
    nodes = [
        make_node("Slice", ["a", "start", "end", "start"], ["part"]),
        make_node("MatMulInteger", ["part", "b"], ["y"]),
    ]
    found = run(make_model(nodes, {"a": a}, ["y"], constants), {"a": a})
    assert_same_bits(found, [a[:, 1:65].astype(np.int32) @ b])


def test_dynamic_quantization_follows_the_definition():
    node = make_node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])
    model = make_model([node], {"x": (np.float32, [None])})
    opened, x = session(model), random(70_001)
    assert_same_bits(run_every_way(model, {"x": x}), opened.run(None, {"x": x}))
    for case in (x, abs(x[:33]), -abs(x[:1]), x[:8192] * 1e30):
        expected = ReferenceEvaluator(model).run(None, {"x": case})
        assert_same_bits(opened.run(None, {"x": case}), expected)
    for case in ([], [0, -0.0], [np.nan, 1, -2], [np.inf, 1, -2], [-np.inf, 3]):
        feed = {"x": np.float32(case)}
        assert_same_bits(opened.run(None, feed), numpy_answer(model, feed))


@pytest.mark.parametrize("op_type", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_products_with_scales_and_a_bias(op_type):
    constants = {"b": integers(U8, 40, 19), "bs": random(19), "bz": integers(U8, 19)}
    constants["bias"] = random(19, seed=1)
    feed, names = {"a": random(2, 5, 40)}, ["a", "b", "bs", "bz", "bias"]
    if op_type == "MatMulIntegerToFloat":
        feed = {"a": integers(U8, 2, 5, 40), "as": random(1), "az": integers(U8, 1)}
        names = ["a", "b", "as", "bs", "az", "bz", "bias"]
    node = make_node(op_type, names, ["y"], domain="com.microsoft")
    model = make_model([node], feed, None, constants)
    np.testing.assert_allclose(run(model, feed)[0], numpy_answer(model, feed)[0], rtol=1e-5)


# The shape of the scales, and the attributes, for a matrix of 40 by 21.
LAYOUTS = [
    ((), {}),
    ((21,), {}),
    ((40,), {"axis": 0}),
    ((3, 21), {"axis": 0, "block_size": 16}),
    ((40, 5), {"axis": -1, "block_size": 5}),
    ((40, 1), {"block_size": 2**40}),
]


@pytest.mark.parametrize(
    ("dtype", "layout"), [*zip([U8, I8, np.int16, np.uint16, I8, U8], LAYOUTS)]
)
def test_quantizing_and_back(dtype, layout):
    shape, attributes = layout
    feed = {"x": random(40, 21) * 50, "s": abs(random(*shape)) + 0.5, "z": integers(dtype, *shape)}
    feed["s"] = np.asarray(feed["s"])
    feed["x"][0, :4] = np.nan, np.inf, -np.inf, 1e30
    nodes = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    model = make_model(nodes, free(feed), ["q", "y"])
    opened = session(model)
    assert_same_bits(opened.run(None, feed), numpy_answer(model, feed))
    if shape:
        with pytest.raises(Exception, match="shape"):
            opened.run(None, feed | {"s": np.concatenate([feed["s"]] * 2)})


def dequantized(dtype, layout, has_zeros):
    shape, attributes = layout
    constants = {"codes": integers(dtype, 40, 21), "s": random(*shape)}
    constants |= {"z": integers(dtype, *shape, seed=1)} if has_zeros else {}
    node = make_node("DequantizeLinear", list(constants), ["w"], **attributes)
    (weights,) = numpy_answer(make_model([node], {}, None, constants), {})
    return node, constants, weights


CODES = [(I8, False), (U8, True), (ml_dtypes.int4, True), (ml_dtypes.uint4, False)]


@pytest.mark.parametrize(("dtype", "has_zeros"), CODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_with_dequantized_weights_is_the_float_product(
    dtype, has_zeros, layout, transposed
):
    node, constants, weights = dequantized(dtype, layout, has_zeros)
    product, a = make_node("MatMul", ["a", "w"], ["y"]), random(5, 40)
    if transposed:
        product, a = make_node("Gemm", ["a", "w", "c"], ["y"], transB=1), random(5, 21)
    bias = {"c": random(40)}
    opened = session(make_model([node, product], free({"a": a}), None, constants | bias))
    plain = session(make_model([product], free({"a": a}), None, {"w": weights} | bias))
    for feed in ({"a": a}, {"a": a[:1]}):
        assert_same_bits(opened.run(None, feed), plain.run(None, feed))
    stays_packed = LAYOUTS.index(layout) in ((0, 2, 5) if transposed else (0, 1, 3))
    assert ("stay quantized" if stays_packed else "dequantized once") in notes(opened)


@pytest.mark.parametrize(("dtype", "has_zeros"), CODES[1:3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_gathered_rows_are_dequantized(dtype, has_zeros, layout):
    node, constants, weights = dequantized(dtype, layout, has_zeros)
    feed = {"i": np.array([[39, -40, 7], [1, 1, -3]])}
    nodes = [node, make_node("Gather", ["w", "i"], ["y"])]
    opened = session(make_model(nodes, free(feed), None, constants))
    assert_same_bits(opened.run(None, feed), [weights[feed["i"]]])
    assert ("dequantized once" if layout is LAYOUTS[3] else "after a Gather") in notes(opened)


def test_weights_that_only_branches_read_are_not_dequantized():
    node, constants, weights = dequantized(I8, LAYOUTS[1], has_zeros=False)

    def branch(name):
        result = make_tensor_value_info(name, 1, [3, 21])
        return make_graph([make_node("MatMul", ["a", "w"], [name])], name, [], [result])

    choice = make_node("If", ["flag"], ["y"], then_branch=branch("p"), else_branch=branch("q"))
    feed = {"a": random(3, 40), "flag": np.array(True)}
    model = make_model([node, choice], feed, None, constants)
    np.testing.assert_allclose(run(model, feed)[0], feed["a"] @ weights, rtol=1e-4, atol=1e-3)
    kernels = aarch64.image_for(model, target.host()).kernels.values()
    assert "by_floats" in repr(kernels)
    assert repr(dequantize) not in repr(kernels)
