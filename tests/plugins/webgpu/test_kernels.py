"""The shaders on sizes that cross their tiles, groups and parts, against float64."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import InvalidArgument
from tests.plugins.cuda.support import F16, F32, assert_near, random, softmax, wide
from tests.plugins.webgpu.support import check, run

pytestmark = pytest.mark.usefixtures("driver")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *(((rows, 37), (37, 70)) for rows in (1, 4, 5, 33)),
        ((2, 300), (300, 1)),
        ((1, 9), (9, 4100)),
        ((3, 1, 35, 17), (2, 17, 33)),
        ((70, 18), (18, 130)),
        ((6, 0), (0, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matrix_multiplication(left, right, is_transposed):
    a, b = random(*left), random(*right)
    nodes = [make_node("MatMul", "ab", "y")]
    if is_transposed:
        order = [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]
        nodes, b = [make_node("Transpose", "t", "b", perm=order), *nodes], b.transpose(order)
        return check(nodes, {"a": a, "t": b})
    check(nodes, {"a": a}, None, {"b": b})


def test_products_keep_nan_and_infinity_where_they_belong():
    a, b = random(9, 21), random(21, 5)
    a[2, 20], b[20, 3] = np.nan, np.inf
    for rows in (3, 9):
        check([make_node("MatMul", "ab", "y")], {"a": a[:rows], "b": b})


def test_a_product_of_halves_is_summed_in_float32_and_takes_its_chain(level, counts):
    nodes = [
        make_node("Gemm", "abc", "p"),
        make_node("Relu", "p", "r"),
        make_node("Add", "rs", "y"),
    ]
    shapes = {"a": (7, 600), "b": (600, 9), "c": (9,), "s": (7, 1)}
    feed = {name: random(*shape, dtype=F16) for name, shape in shapes.items()}
    run(nodes, feed, level=level)
    counts()
    check(nodes, feed, level=level)
    assert counts()["dispatches"] == 1


def test_a_chain_that_transposes_a_product_is_part_of_it(counts):
    nodes = [make_node("MatMul", "ab", "p"), make_node("Transpose", "p", "t")]
    nodes.append(make_node("Sub", "tc", "y"))
    run(nodes, feed := {"a": random(6, 3), "b": random(3, 5), "c": random(5, 6)})
    counts()
    check(nodes, feed)
    assert counts()["dispatches"] == 1


def test_a_chain_of_more_inputs_than_bindings_is_cut():
    feed = {name: random(5, seed=at) for at, name in enumerate("abcdefghijkl")}
    check([make_node("Sum", feed, "y")], feed, level="baseline")


CONVOLUTIONS = {
    "patches": ((2, 5, 9, 11), (50, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [1, 2]}),
    "pointwise": ((2, 20, 7, 7), (18, 10, 1, 1), {"group": 2}),
    "grouped": ((1, 4, 40), (16, 2, 3), {"group": 2, "dilations": [3], "pads": [4, 4]}),
    "depthwise": ((2, 3, 8, 9), (6, 1, 3, 3), {"group": 3, "pads": [1] * 4}),
    "volume": ((1, 2, 4, 5, 6), (9, 2, 2, 3, 2), {"auto_pad": "SAME_LOWER"}),
}


@pytest.mark.parametrize("form", CONVOLUTIONS)
def test_a_convolution_is_one_dispatch_with_its_bias_and_activation(counts, form):
    x, w, attributes = CONVOLUTIONS[form]
    nodes = [make_node("Conv", "xwb", "c", **attributes), make_node("Relu", "c", "y")]
    feed = {"x": random(*x), "w": random(*w), "b": random(w[0])}
    run(nodes, feed)
    counts()
    check(nodes, feed)
    assert counts()["dispatches"] == 1


def test_a_transposed_convolution():
    settings = {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 2], "dilations": [2, 1]}
    feed = {"x": random(2, 6, 5, 4), "w": random(6, 5, 3, 4), "b": random(10)}
    check([make_node("ConvTranspose", "xwb", "y", **settings)], feed)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70_000,), [0]), ((3000, 40), [0]), ((5, 33, 7), [0, 2]), ((300, 3), [1]), ((2, 0), [1])],
    ids=str,
)
def test_reductions(shape, axes):
    nodes = [make_node(op_type, "xa", [op_type]) for op_type in ("ReduceSum", "ReduceMax")]
    for x in (np.abs(random(*shape)), (random(*shape) * 2**58).astype(np.int64)):
        check(nodes, {"x": x}, ["ReduceSum", "ReduceMax"], {"a": axes}, level="baseline")


def test_places_of_extremes_and_running_totals():
    x = np.round(random(3, 5000))
    x[1, [70, 4000]] = np.nan
    nodes = [make_node("ArgMax", "x", "f", axis=1), make_node("CumSum", "xa", "c", reverse=1)]
    nodes.append(make_node("ArgMin", "x", "l", axis=1, select_last_index=1))
    check(nodes, {"x": x}, "fcl", {"a": 1})


@pytest.mark.parametrize("shape", [(70, 3), (5, 100), (2, 1000)], ids=str)
def test_rows_share_their_threads(level, shape):
    x, gamma = 100 + random(*shape), random(shape[1])
    x[1, 2] = np.nan
    nodes = [make_node("Softmax", "x", "s"), make_node("LogSoftmax", "x", "l", axis=0)]
    nodes.append(make_node("LayerNormalization", "xgg", "n"))
    check(nodes, {"x": x, "g": gamma}, "sl", level=level)
    check(nodes, {"x": x, "g": gamma}, "n", level=level, tolerance=1e-4)


def test_a_skip_normalization_with_all_its_results_has_enough_bindings():
    feed = {"x": random(2, 3, 6), "s": random(3, 6), **dict(zip("gbc", random(3, 6)))}
    node = make_node("SkipLayerNormalization", "xsgbc", "ymit", domain="com.microsoft")
    check([node], feed, "ymit", level="baseline")


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize(("size", "keys"), [(20, 70), (130, 70), (70, 600)])
def test_attention_stores_no_scores_and_keeps_nan(counts, is_guarded, size, keys):
    q, k, v = random(2, 1, 11, size) / 4, random(2, 1, size, keys), random(2, 1, keys, size - 3)
    mask = random(11, keys)
    mask[1], mask[2, :65], mask[3, 69], q[0, 0, 4] = -np.inf, -np.inf, np.inf, np.nan
    v[1, 0, -1, 2] = np.nan
    guard = [make_node("IsNaN", "w", "n"), make_node("Where", "nzw", "g")]
    nodes = [
        make_node("MatMul", "qk", "s"),
        make_node("Add", "sm", "t"),
        make_node("Softmax", "t", "w"),
    ]
    nodes += (
        [*guard, make_node("MatMul", "gv", "y")] if is_guarded else [make_node("MatMul", "wv", "y")]
    )
    feed = {"q": q, "k": k, "v": v, "m": mask}
    for _ in range(2):
        counts()
        (y,) = run(nodes, feed, None, {"z": np.zeros((), F32)}, level="baseline")
    with np.errstate(invalid="ignore"):
        weights = softmax(np.matmul(*wide(q, k)) + mask)
    assert_near(y, (np.nan_to_num(weights) if is_guarded else weights) @ v)
    assert counts()["dispatches"] == (1 if keys < 256 else 2)


def test_the_last_update_of_a_place_wins_and_a_bad_one_names_the_node():
    nodes = [make_node("ScatterND", "xiu", "y", name="culprit")]
    indices = np.random.default_rng(0).integers(-4, 4, (700, 1))
    check(nodes, {"x": random(5, 3), "i": indices, "u": random(700, 3)}, tolerance=1e-30)
    for bad in (5, -6, 2**32):
        with pytest.raises(InvalidArgument, match="culprit"):
            run(nodes, {"x": random(5, 3), "i": np.array([[bad]]), "u": random(1, 3)})


def test_small_elements_that_share_a_word_are_all_stored(level):
    for dtype in (np.int8, F16):
        feed = {"a": (9 * random(301, 3)).astype(dtype), "b": (9 * random(301, 2)).astype(dtype)}
        check([make_node("Concat", "ab", "y", axis=1)], feed, level=level)


def test_more_groups_than_one_axis_takes():
    x = np.ones((65536 * 256 + 300, 1), F32)
    (y,) = run([make_node("Neg", "x", "y")], {"x": x}, level="baseline")
    assert (y == -1).all()


def test_a_loop_of_more_than_65535_steps():
    x = np.ones((1, 1, 70_000), F32)
    check([make_node("AveragePool", "x", "y", kernel_shape=[69_999])], {"x": x.cumsum(2) // 69_000})
