"""Counting words, against the NumPy plugin, whose patterns run on RE2 itself."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import Fail
from ortcore.testing import assert_close, make_model, open_session, run_model
from ortcore_native.kernels.ml import hashing
from tests.plugins.native.support import (
    NATIVE,
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)

DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1}
LETTERS = "aAbk_1éÉßİ\N{KELVIN SIGN}ȺΣ字𐐀"
WORDS = [*"aAbkK_1éÉßi\N{GREEK SMALL LETTER SIGMA}ⱥ字𐐨𐐀 ", "ab", "aa", "AB", "aé", "a1", "kk"]
PAIRS = list(itertools.product(WORDS, repeat=2))[::2]
TRIPLES = list(itertools.product("abk", repeat=3))
WIDTH = len(WORDS) + len(PAIRS) + len(TRIPLES)


def documents(count):
    rng, characters = np.random.default_rng(0), [*LETTERS, *"aab      ,-\n\0"]
    # NumPy's own strings would lose the NUL.
    picks = (rng.integers(len(characters), size=rng.integers(80)) for _ in range(count))
    return np.array(["".join(characters[n] for n in own) for own in picks], object)


def vectorizer(source, **changes):
    given = {
        "pool_strings": [*WORDS, *itertools.chain(*PAIRS, *TRIPLES)],
        "ngram_counts": [0, len(WORDS), len(WORDS) + 2 * len(PAIRS)],
        "ngram_indexes": range(WIDTH)[::-1],
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "mode": "TF",
    }
    return make_node("TfIdfVectorizer", [source], ["counts"], **given | changes)


def counting(tokenizer, normalizer=None, after=(), constants=None, **changes):
    tokenizer = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | tokenizer
    nodes = [
        make_node("StringNormalizer", ["x"], ["normal"], **normalizer or {}),
        make_node("Tokenizer", ["normal"], ["tokens"], domain="com.microsoft", **tokenizer),
        make_node("Flatten", ["tokens"], ["rows"]),
        vectorizer("rows", **changes),
        *after,
    ]
    return make_model(nodes, {"x": (object, [None])}, None, constants, domains=DOMAINS)


@pytest.mark.parametrize(
    ("tokenizer", "case"),
    [
        ({"tokenexp": "[a-zA-Z0-9_]+"}, "LOWER"),
        ({"tokenexp": r"\b\w\w+\b"}, "UPPER"),
        ({"tokenexp": r"[^\s,-]+"}, "LOWER"),
        ({"tokenexp": r"\S+"}, "UPPER"),
        ({"tokenexp": "[a-bé字]{2,}"}, "NONE"),
        ({"tokenexp": "[^ ]+", "mincharnum": 2}, "LOWER"),
        ({"tokenexp": "."}, "LOWER"),
        ({"separators": [" ", "[,]", r"\-", r"\s+"]}, "LOWER"),
    ],
)
def test_tokens(tokenizer, case):
    model, feed = counting(tokenizer, {"case_change_action": case}), {"x": documents(100)}
    expected = run_model(model, feed, [NUMPY])
    assert expected[0].any()
    assert_same_bits(run(model, feed), expected)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_skips_weights_and_lengths(mode):
    weights = random(WIDTH).tolist()
    model = counting(
        {"tokenexp": "."}, mode=mode, weights=weights, max_skip_count=2, min_gram_length=2
    )
    feed = {"x": documents(20)}
    assert_close(run(model, feed), run_model(model, feed, [NUMPY]))


def test_tokens_that_are_given():
    x = np.random.default_rng(0).choice([*WORDS, "other"], (9, 30)).astype(object)
    model = make_model([vectorizer("x", max_skip_count=1)], {"x": x})
    assert_same_bits(run(model, {"x": x}), run_model(model, {"x": x}, [NUMPY]))


def weighted(idf, weights):
    after = [
        make_node("Add", ["counts", "one"], ["shifted"]),
        make_node("Log", ["shifted"], ["sublinear"]),
        make_node("Mul", ["sublinear", "idf"], ["scaled"]),
        make_node("Normalizer", ["scaled"], ["unit"], domain="ai.onnx.ml", norm="L2"),
        make_node("MatMul", ["unit", "weights"], ["y"]),
    ]
    constants = {"one": np.ones(1, np.float32), "idf": idf, "weights": weights}
    return counting({"tokenexp": r"\S+"}, None, after, constants)


def test_counts_stay_sparse_and_a_row_has_the_same_bits_in_any_batch():
    model, x = weighted(abs(random(WIDTH)), random(WIDTH, 35)), documents(200)
    (y,) = run_every_way(model, {"x": x})
    assert_close([y], run_model(model, {"x": x}, [NUMPY]))
    opened = session(model)
    assert "sparse" in str(opened.explain().partitions[0].notes)
    for rows in (slice(0), slice(7, 8), slice(3, 30)):
        assert_same_bits(opened.run(None, {"x": x[rows]}), [y[rows]])


@pytest.mark.parametrize("spoilt", [0, 1])
def test_zero_counts_times_infinity_are_nan(spoilt):
    constants = [abs(random(WIDTH)), random(WIDTH, 3)]
    constants[spoilt].flat[5] = np.inf
    model, feed = weighted(*constants), {"x": documents(9)}
    assert_close(run(model, feed), run_model(model, feed, [NUMPY]))


def test_words_with_one_hash_are_told_apart():
    # Thue-Morse words collide under every polynomial hash modulo 2**64.
    bits = [n.bit_count() % 2 for n in range(2048)]
    words = ["".join(letters[bit] for bit in bits) for letters in ("ab", "ba")]
    assert len(set(hashing.string_table(words)[0][-4::2])) == 1
    given = {"pool_strings": words, "ngram_counts": [0], "ngram_indexes": [0, 1]}
    (y,) = run(counting({"tokenexp": r"\w+"}, **given), {"x": np.array(words, object)})
    assert y.tolist() == [[1, 0], [0, 1]]


def test_a_document_that_is_a_stop_word_is_declined():
    opened = session(counting({"tokenexp": r"\w+"}, {"stopwords": ["The", "é"]}))
    assert opened.run(None, {"x": np.array(["the a", "", "a a"], object)})[0].sum() == 4
    with pytest.raises(Fail, match="stop word"):
        opened.run(None, {"x": np.array(["a", "É"], object)})


@pytest.mark.parametrize(
    ("tokenizer", "reason"),
    [
        ({"tokenexp": "a+|b"}, "not a run"),
        ({"tokenexp": r"\b[ab]+\b"}, "not a run"),
        ({"tokenexp": "[[:alpha:]]+"}, "not a run"),
        ({"separators": [", "]}, "not one class"),
        ({"tokenexp": r"\w+", "pad_value": "a"}, "pads"),
        ({"tokenexp": r"\w+", "mark": 1}, "marks"),
    ],
)
def test_other_tokenizers_are_refused_with_a_reason(tokenizer, reason):
    model, feed = counting(tokenizer), {"x": documents(9)}
    opened = open_session(model, [NATIVE])
    assert any(reason in entry.reason for entry in opened.explain().declined)
    assert_same_bits(opened.run(None, feed), run_model(model, feed, [NUMPY]))


@pytest.mark.parametrize("x", [documents(30), random(9), np.arange(-4, 4)])
def test_murmur_hash(x):
    node = make_node("MurmurHash3", ["x"], ["y"], domain="com.microsoft", seed=-7, positive=0)
    model = make_model([node], {"x": x}, domains=DOMAINS)
    assert_same_bits(run(model, {"x": x}), run_model(model, {"x": x}, [NUMPY]))
