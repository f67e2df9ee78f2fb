"""ONNX Runtime's attention operators and RotaryEmbedding, against the NumPy provider."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.native.support import NUMPY, random, run

BATCH, LENGTH, HEADS, SIZE = 2, 18, 2, 8
WIDTH = HEADS * SIZE
X = random(BATCH, LENGTH, WIDTH)
QKV = {name: random(*X.shape, seed=seed) for seed, name in enumerate("qkv")}
TABLES = {"cos": random(30, 3), "sin": random(30, 3, seed=1)}


def model_of(op_type, inputs, feed, outputs=1, domain="com.microsoft", **attributes):
    node = make_node(op_type, inputs, [*"yKV"[:outputs]], domain=domain, **attributes)
    # The last axis has the heads' size, which models fix.
    described = {n: (x.dtype, [None] * (x.ndim - 1) + [*x.shape[-1:]]) for n, x in feed.items()}
    return make_model([node], described, opset=23)


def check(op_type, inputs, feed, *more, **attributes):
    model = model_of(op_type, inputs, feed, *more, **attributes)
    for y, want in zip(run(model, feed), open_session(model, [NUMPY]).run(None, feed), strict=True):
        assert y.shape == want.shape
        assert_allclose(y, want, atol=1e-5)


@pytest.mark.parametrize(
    "mask",
    [[18, 5], [18, 5, 3, 0], random(BATCH, LENGTH) > -1, random(BATCH, LENGTH, LENGTH) > -1],
    ids=["ends", "ends and starts", "by key", "by query"],
)
def test_attention_with_each_form_of_mask(mask):
    feed = {"x": X, "w": random(WIDTH, 3 * WIDTH) / 4, "b": random(3 * WIDTH), "m": np.int32(mask)}
    check("Attention", list(feed), feed, num_heads=HEADS)


def test_attention_continues_a_stacked_cache():
    feed = {"x": X, "w": random(WIDTH, 3 * WIDTH) / 4, "b": random(3 * WIDTH)}
    feed["past"] = random(2, BATCH, HEADS, 3, SIZE)
    check("Attention", [*"xwb", "", "past"], feed, 2, num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("length", [1, LENGTH])
def test_multi_head_attention_continues_a_cache(length):
    feed = {name: x[:, :length] for name, x in QKV.items()} | {"b": random(3 * WIDTH)}
    feed |= {name: random(BATCH, HEADS, 130, SIZE, seed=len(name)) for name in ("keys", "values")}
    inputs = [*"qkvb", "", "", "keys", "values"]
    check("MultiHeadAttention", inputs, feed, 3, num_heads=HEADS, unidirectional=1)


def test_group_query_attention_with_every_optional_input():
    feed = QKV | {"last": np.int32([17, 9]), "total": np.array(LENGTH, np.int32)} | TABLES
    feed |= {"ids": np.int64([[4]]), "bias": random(1, HEADS, LENGTH, 20), "sink": random(HEADS)}
    feed |= {"q_norm": random(SIZE), "k_norm": random(SIZE, seed=1)}
    names = list(feed)
    inputs = [*names[:3], "", "", *names[3:-2], "", "", *names[-2:]]
    check("GroupQueryAttention", inputs, feed, 3, num_heads=HEADS, kv_num_heads=HEADS, do_rotary=1)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_turns_part_of_each_head(interleaved):
    form = {"num_heads": HEADS, "rotary_embedding_dim": 6, "interleaved": interleaved}
    feed = {"x": X, **TABLES, "ids": np.arange(BATCH * LENGTH).reshape(BATCH, -1) % 30}
    check("RotaryEmbedding", list(feed), feed, domain="", **form)
    check("RotaryEmbedding", ["x", "ids", *TABLES], feed | {"ids": np.int64([12])}, **form)


@pytest.mark.parametrize("first", [-1, 13, 2**63 - 1])
def test_a_position_outside_the_tables_is_an_error(first):
    feed = {"x": X, "ids": np.int64([first]), **TABLES}
    model = model_of("RotaryEmbedding", list(feed), feed, num_heads=HEADS, rotary_embedding_dim=6)
    with pytest.raises(Exception, match="RotaryEmbedding"):
        run(model, feed)
