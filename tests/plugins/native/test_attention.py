"""ONNX's Attention, through which the kernels are tested, and attention as exporters spell it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.native.support import (
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)

F, I = np.float32, np.int64
LOWEST = np.finfo(F).min


def free(feed):
    return {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}


def expected(q, k, v, bias=0.0, scale=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5) + bias
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def heads(batch, count, shared, queries, keys, size, value_size):
    return {
        "q": random(batch, count, queries, size),
        "k": random(batch, shared, keys, size, seed=1),
        "v": random(batch, shared, keys, value_size, seed=2),
    }


def attention(feed, inputs=None, **attributes):
    node = make_node("Attention", inputs or list(feed), ["y"], **attributes)
    return make_model([node], free(feed), opset=25)


@pytest.mark.parametrize(
    "shape",
    [(2, 6, 2, 37, 300, 64, 64), (1, 2, 2, 150, 129, 7, 13), (1, 5, 1, 9, 1, 80, 1)],
    ids=str,
)
def test_a_query_has_the_same_bits_alone_and_among_many(shape):
    feed = heads(*shape)
    feed["mask"] = random(shape[1], *shape[3:5])
    model = attention(feed)
    (y,) = run_every_way(model, feed)
    assert_allclose(y, expected(*feed.values()), atol=3e-6)
    for rows in (slice(0, 1), slice(5, 7)):
        part = {name: x[-1:] for name, x in feed.items()}
        part |= {"q": feed["q"][-1:, :, rows], "mask": feed["mask"][:, rows]}
        assert_same_bits(run_every_way(model, part), [y[-1:, :, rows]])


@pytest.mark.parametrize("window", [-1, 0, 140])
def test_decoding_repeats_the_bits_of_a_causal_prompt_whatever_hidden_keys_hold(window):
    feed, length = heads(1, 4, 2, 300, 300, 16, 24), 300
    feed["count"] = I([length])
    model = attention(feed, [*"qkv", "", "", "", "count"], is_causal=1, left_window_size=window)
    (y,) = run(model, feed)
    behind = np.arange(length)[:, None] - np.arange(length)
    seen = (behind >= 0) & (behind <= (length if window < 0 else window))
    assert_allclose(y, expected(*map(feed.get, "qkv"), np.where(seen, 0, -np.inf)), atol=3e-6)

    feed["k"][0, :, 290], feed["v"][0, :, 260] = np.nan, np.inf
    (spoilt,) = run(model, feed)
    is_clean = ~seen[:, [260, 290]].any(1)
    assert_same_bits([spoilt[:, :, is_clean]], [y[:, :, is_clean]])
    assert not np.isfinite(spoilt[:, :, ~is_clean]).any()
    decoder = session(model)
    for at in (0, 127, 128, 259):
        token = {"q": feed["q"][:, :, at : at + 1], "count": I([at + 1])}
        assert_same_bits(decoder.run(None, feed | token), [y[:, :, at : at + 1]])


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4, -100])
def test_keys_that_a_mask_leaves_no_weight_change_no_bit(hidden):
    """Many queries skip them, and a single one does not."""
    feed = heads(1, 1, 1, 300, 300, 7, 13)
    feed["mask"] = np.where(np.tri(300, dtype=bool), F(0), F(hidden))[None]
    feed["v"] *= np.where(np.arange(300) < 40, 0, F(1e25))[:, None].astype(F)
    attend = session(attention(feed))
    (y,) = attend.run(None, feed)
    for at in (0, 17, 127, 128, 200):
        one = {"q": feed["q"][:, :, [at]], "mask": feed["mask"][:, [at]]}
        assert_same_bits(attend.run(None, feed | one), [y[:, :, [at]]])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_that_sees_no_key_gives_zeros(queries):
    feed = heads(1, 2, 2, queries, 5, 8, 8) | {"mask": np.zeros((queries, 5), bool)}
    attend = session(attention(feed))
    assert_array_equal(attend.run(None, feed)[0], np.zeros((1, 2, queries, 8)))
    none = heads(1, 2, 2, queries, 0, 8, 8) | {"mask": np.zeros((queries, 0), bool)}
    assert_array_equal(attend.run(None, none)[0], np.zeros((1, 2, queries, 8)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"k": random(1, 3, 5, 8), "v": random(1, 3, 5, 8)},
        {"k": random(1, 2, 5, 4)},
        {"v": random(1, 2, 4, 8)},
        {"mask": random(2, 5)},
        {"mask": random(3, 6)},
    ],
    ids=lambda wrong: str({name: x.shape for name, x in wrong.items()}),
)
def test_shapes_that_do_not_fit_are_an_error(wrong):
    feed = heads(1, 4, 2, 3, 5, 8, 8) | {"mask": random(3, 5)}
    with pytest.raises(Exception, match="Attention"):
        run(attention(feed), feed | wrong)


CONSTANTS = {"zero": F(0), "root": F(0.5), "eight": F(8), "lowest": LOWEST, "two": I([2])}
COLUMNS = make_node("Transpose", ["k"], ["columns"], perm=[0, 1, 3, 2])
PRODUCTS = [COLUMNS, make_node("MatMul", ["q", "columns"], ["products"])]
SOFTMAX = make_node("Softmax", ["scores"], ["weights"], axis=-1)
RESULT = [SOFTMAX, make_node("MatMul", ["weights", "v"], ["y"])]
GUARDED = [
    SOFTMAX,
    make_node("IsNaN", ["weights"], ["is_nan"]),
    make_node("Where", ["is_nan", "zero", "weights"], ["kept"]),
    make_node("MatMul", ["kept", "v"], ["y"]),
]
MASKED = [*PRODUCTS, make_node("Add", ["products", "mask"], ["scores"])]


def check_spelled(nodes, feed, constants=None, *, outputs=None, inputs=None, is_fused=True):
    model = make_model(nodes, inputs or free(feed), outputs, CONSTANTS | (constants or {}))
    native = session(model)
    tolerance = 2e-5 if next(iter(feed.values())).dtype != np.float16 else 1e-2
    for y, want in zip(native.run(None, feed), open_session(model, [NUMPY]).run(None, feed)):
        assert y.shape == want.shape
        assert_allclose(y, want, atol=tolerance)
    assert ("never form their scores" in str(native.explain())) == is_fused


@pytest.mark.parametrize("queries", [1, 21])
@pytest.mark.parametrize("ending", [RESULT, GUARDED], ids=["plain", "guarded"])
def test_masks_and_operands_that_are_not_finite_give_what_the_steps_give(ending, queries):
    feed = heads(8, 1, 1, queries, 200, 8, 8) | {"mask": np.zeros((8, 1, queries, 200), F)}
    mask = feed["mask"]
    mask[0], mask[1], mask[2, ..., :150] = -np.inf, LOWEST, -np.inf
    mask[3, ..., 7], mask[4, ..., 170], mask[5, ..., 130:] = np.nan, np.inf, -np.inf
    feed["v"][5, 0, 140, 2] = feed["v"][3, 0, 140, 2] = np.inf
    feed["k"][6, 0, 3, 1] = feed["q"][7, 0, 0, 0] = np.nan
    check_spelled([*MASKED, *ending], feed)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [
        ((2, 3, 3, 17, 9, 8, 4), (2, 1, 1, 9)),
        ((2, 3, 3, 17, 9, 8, 4), (1, 3, 17, 1)),
        ((1, 1, 1, 1, 9, 8, 4), (2, 3, 17, 9)),
        ((2, 3, 1, 2, 9, 8, 4), (1, 1, 2, 9)),
        ((2, 3, 3, 17, 0, 8, 4), (1, 1, 17, 0)),
        ((0, 3, 3, 17, 9, 8, 4), (1, 1, 17, 9)),
    ],
    ids=str,
)
def test_any_operand_may_be_broadcast(shape, mask):
    check_spelled([*MASKED, *RESULT], heads(*shape) | {"mask": random(*mask)})


@pytest.mark.parametrize("queries", [2, 19])
def test_any_elementwise_steps_may_make_the_scores(queries):
    nodes = [
        make_node("Mul", ["unscaled", "root"], ["q"]),
        *PRODUCTS,
        make_node("Div", ["products", "eight"], ["small"]),
        make_node("Tanh", ["small"], ["bounded"]),
        make_node("Add", ["bias", "bounded"], ["biased"]),
        make_node("Where", ["keep", "biased", "lowest"], ["scores"]),
        *RESULT,
    ]
    feed = heads(2, 2, 2, queries, 135, 12, 12)
    feed["unscaled"] = feed.pop("q")
    feed |= {"bias": random(2, 1, 135), "keep": random(queries, 135) > 0}
    check_spelled(nodes, feed)


def test_float16_scores_may_be_widened_for_the_softmax():
    nodes = [
        *PRODUCTS,
        make_node("Cast", ["products"], ["scores"], to=TensorProto.FLOAT),
        SOFTMAX,
        make_node("Cast", ["weights"], ["narrow"], to=TensorProto.FLOAT16),
        make_node("MatMul", ["narrow", "v"], ["y"]),
    ]
    for queries in (1, 18):
        feed = heads(1, 2, 2, queries, 20, 8, 8)
        check_spelled(nodes, {name: x.astype(np.float16) for name, x in feed.items()})


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_any_rank(leading):
    order = [*range(len(leading)), len(leading) + 1, len(leading)]
    nodes = [make_node("Transpose", ["k"], ["columns"], perm=order), *MASKED[1:], *RESULT]
    feed = {name: random(*leading, 18, 8, seed=seed) for seed, name in enumerate("qkv")}
    check_spelled(nodes, feed | {"mask": random(*leading[1:], 1, 18)})


def test_heads_may_be_merged_with_the_batch_and_split_again_for_the_mask():
    nodes = [
        make_node("Transpose", ["k"], ["columns"], perm=[0, 2, 1]),
        PRODUCTS[1],
        make_node("Reshape", ["products", "split"], ["by_head"]),
        make_node("Add", ["by_head", "mask"], ["masked"]),
        make_node("Reshape", ["masked", "merged"], ["scores"]),
        *RESULT,
    ]
    feed = {name: random(6, 18, 8, seed=seed) for seed, name in enumerate("qkv")}
    feed["mask"] = random(2, 1, 18, 18)
    check_spelled(nodes, feed, {"split": I([2, 3, 18, 18]), "merged": I([6, 18, 18])}, inputs=feed)
    # Rows of another length are not attention's rows.
    feed |= {"v": random(6, 9, 8)}
    shapes = {"split": I([2, 3, 18, 18]), "merged": I([6, 36, 9])}
    check_spelled(nodes, feed, shapes, inputs=feed, is_fused=False)


@pytest.mark.parametrize("bias", [(6, 1, 18), (1, 18, 18)], ids=str)
def test_a_bias_may_be_added_before_the_heads_are_split(bias):
    nodes = [
        make_node("Transpose", ["k"], ["columns"], perm=[0, 2, 1]),
        PRODUCTS[1],
        make_node("Add", ["products", "bias"], ["biased"]),
        make_node("Reshape", ["biased", "split"], ["by_head"]),
        make_node("Add", ["by_head", "mask"], ["scores"]),
        SOFTMAX,
        make_node("Shape", ["weights"], ["last"], start=2),
        make_node("Concat", ["any", "last"], ["merged"], axis=0),
        make_node("Reshape", ["weights", "merged"], ["flat"]),
        make_node("MatMul", ["flat", "v"], ["y"]),
    ]
    feed = {name: random(6, 18, 8, seed=seed) for seed, name in enumerate("qkv")}
    feed |= {"bias": random(*bias), "mask": random(2, 1, 18, 18)}
    inputs = {name: (x.dtype, [None, *x.shape[1:]]) for name, x in feed.items()}
    check_spelled(nodes, feed, {"split": I([-1, 3, 18, 18]), "any": I([-1])}, inputs=inputs)


@pytest.mark.parametrize("queries", [1, 18])
def test_heads_may_be_repeated(queries):
    nodes = [
        node
        for x in "kv"
        for node in (
            make_node("Unsqueeze", [f"own_{x}", "two"], [f"thin_{x}"]),
            make_node("Expand", [f"thin_{x}", "wide"], [f"wide_{x}"]),
            make_node("Reshape", [f"wide_{x}", "flat"], [x]),
        )
    ]
    feed = heads(2, 6, 2, queries, 11, 8, 8)
    feed = {"q": feed["q"], "own_k": feed["k"], "own_v": feed["v"], "mask": random(6, 1, 11)}
    shapes = {"wide": I([2, 2, 3, 11, 8]), "flat": I([2, 6, 11, 8])}
    check_spelled([*nodes, *MASKED, *RESULT], feed, shapes, inputs=feed)


def test_scores_that_are_read_elsewhere_are_computed_whole():
    feed = heads(1, 2, 2, 5, 6, 8, 8) | {"mask": random(5, 6)}
    nodes = [*MASKED, *GUARDED, make_node("Transpose", ["products"], ["shown"])]
    check_spelled(nodes, feed, outputs=["y", "shown"], is_fused=False)


def test_attention_in_a_branch():
    def branch(nodes):
        return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info("y")])

    choice = make_node(
        "If",
        ["flag"],
        ["out"],
        then_branch=branch([*MASKED, *RESULT]),
        else_branch=branch([make_node("Neg", ["q"], ["y"])]),
    )
    feed = heads(1, 2, 2, 17, 6, 8, 8) | {"mask": random(17, 6), "flag": np.array(True)}
    check_spelled([choice], feed)
