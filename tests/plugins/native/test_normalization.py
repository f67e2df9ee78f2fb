import numpy as np
import pytest
from numpy.testing import assert_allclose

from ortcore import InvalidArgument
from tests.core.api.support import parse
from tests.plugins.native.single_nodes import assert_as_numpy, single
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session

CONSTANTS = """<int64[1] last = {-1}, int64[1] first = {0}, float two = {2}, float one = {1},
    float epsilon = {1e-5}, float[4] scale = {1, -2, 0, 4}, float[4] bias = {4, 3, 2, 1}>"""
LAYER = """m = ReduceMean(x, last) d = Sub(x, m) s = Pow(d, two) v = ReduceMean(s, last)
    e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) g = Mul(n, scale) y = Add(bias, g)"""
RMS = """c = Cast<to = 1>(x) s = Pow(c, two) v = ReduceMean(s, last) e = Add(v, epsilon)
    r = Sqrt(e) i = Div(one, r) n = Mul(x, i) o = Cast<to = 1>(n) y = Mul(scale, o)"""
ROWS = np.array(
    [[1, 2, 3, 5], [0, 0, 0, 0], [1, np.nan, 0, 2], [1, np.inf, 0, 2], [1e30, -1e30, 0, 0]],
    np.float32,
)


def spelled(body, outputs="float[a, b] y"):
    return parse(f"g (float[n, 4] x) => ({outputs}) {CONSTANTS} {{ {body} }}")


def test_a_spelled_instance_normalization_reads_its_image_channels_last():
    body = f"x = Transpose<perm = [0, 2, 1]>(image) {LAYER}"
    model = parse(f"g (float[n, 4, 6] image) => (float[a, b, c] y) {CONSTANTS} {{ {body} }}")
    assert "1 layer normalization" in notes(model)
    assert_as_numpy(model, {"image": random(3, 4, 6)}, {"image": random(0, 4, 6)}, tolerance=1e-5)


def notes(model):
    return " ".join(session(model).explain().partitions[0].notes)


@pytest.mark.parametrize("columns", [5, 1100])
def test_a_row_is_accurate_far_from_zero_and_the_same_in_any_batch(columns):
    x, affine = random(40, columns) + 1000, {"g": random(columns), "b": random(columns, seed=1)}
    model = single("LayerNormalization", {"x": x}, affine, outputs=3)
    outputs = run_every_way(model, {"x": x})
    wide = x.astype(np.float64)
    mean, inverse = wide.mean(1, keepdims=True), (wide.var(1, keepdims=True) + 1e-5) ** -0.5
    assert_allclose(outputs[0], (wide - mean) * inverse * affine["g"] + affine["b"], atol=2e-3)
    assert_allclose(outputs[1], mean, rtol=3e-7)
    assert_allclose(outputs[2], inverse, rtol=1e-6)
    assert_same_bits(run(model, {"x": x[7:8]}), [y[7:8] for y in outputs])


@pytest.mark.parametrize("op_type", ["LayerNormalization", "RMSNormalization"])
def test_a_fed_scale_may_broadcast_but_not_misfit(op_type):
    x = random(2, 3, 20)
    feeds = [{"x": x, "g": random(*shape)} for shape in [(3, 20), (1, 20), (3, 1), (1, 1)]]
    model = single(op_type, feeds[0])
    assert_as_numpy(model, *feeds, tolerance=1e-5)
    with pytest.raises(InvalidArgument, match="tested"):
        run(model, {"x": x, "g": random(3, 19)})


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_residual_is_added_and_given_back(op_type, dtype, tolerance):
    x, weights = random(2, 3, 21, dtype=dtype), random(2, 21, dtype=dtype)
    feeds = [{"x": x, "skip": random(batch, 3, 21, dtype=dtype, seed=1)} for batch in (2, 1)]
    constants = {"gamma": weights[0], "bias": weights[1]}
    model = single(op_type, feeds[0], constants, outputs=4, domain="com.microsoft")
    assert_as_numpy(model, *feeds, tolerance=tolerance)


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (LAYER, "1 layer normalization"),
        (RMS, "1 RMS normalization"),
        (RMS.replace("Div(one, r)", "Reciprocal(r)").replace("Pow(c, two)", "Mul(c, x)"), "1 RMS"),
    ],
)
def test_a_spelled_normalization_is_fused_and_keeps_its_special_values(body, note):
    assert note in notes(spelled(body))
    assert_as_numpy(spelled(body), {"x": ROWS}, {"x": ROWS[:0]}, tolerance=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        RMS.replace("ReduceMean", "ReduceMean<keepdims = 0>"),
        RMS.replace("last", "first"),
        RMS.replace("Div(one, r)", "Div(two, r)"),
        RMS.replace("Mul(x, i)", "Mul(s, i)"),
        LAYER.replace("ReduceMean", "ReduceMean<keepdims = 0>"),
    ],
)
def test_a_lookalike_is_left_alone(body):
    assert "normalization" not in notes(spelled(body))
    assert_as_numpy(spelled(body), {"x": random(4, 4)}, tolerance=1e-5)


def test_values_inside_a_fused_normalization_can_still_be_read():
    model = spelled(LAYER, "float[a, b] y, float[a, b] d, float[a, b] g")
    assert "layer normalization" in notes(model)
    assert_as_numpy(model, {"x": random(3, 4)}, tolerance=1e-6)


def test_a_branch_fuses_a_normalization_that_starts_outside_it():
    outside, inside = LAYER.replace("y =", "z =").split("e = ")
    model = parse(f"""g (float[n, 4] x, bool flag) => (float[a, b] y) {CONSTANTS} {{ {outside}
        y = If(flag) <then_branch = yes () => (float[a, b] z) {{ e = {inside} }},
            else_branch = no () => (float[a, b] w) {{ w = Mul(d, scale) }}> }}""")
    assert "layer normalization" in notes(model)
    feeds = [{"x": random(3, 4), "flag": np.array(flag)} for flag in (True, False)]
    assert_as_numpy(model, *feeds, tolerance=1e-6)


@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("InstanceNormalization", 2, {}),
        ("GroupNormalization", 2, {"num_groups": 2}),
        ("BatchNormalization", 4, {}),
    ],
)
def test_parameters_must_fit_the_channels(op_type, count, attributes):
    parameters = {f"p{n}": abs(random(6, seed=n)) for n in range(count)}
    model = single(op_type, {"x": random(2, 6, 19)}, parameters, **attributes)
    assert_as_numpy(model, {"x": random(2, 6, 19)}, {"x": random(0, 6, 3)}, tolerance=1e-5)
    for channels in (1, 8):
        with pytest.raises(InvalidArgument, match="tested"):
            run(model, {"x": random(2, channels, 19)})
