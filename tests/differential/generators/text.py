"""The string operators."""

import itertools

import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.registry import generates

_TOKENS = {"strings": np.array(["", "a", "b", "ab"], object), "int64s": np.array([0, -1, 2**62, 5])}


def _texts(draw, shape, letters="ab, é"):
    texts = [
        "".join(draw.choice(letters) for _ in range(draw.integer(0, 8))) for _ in np.ndindex(shape)
    ]
    return np.array(texts, object).reshape(shape)


@generates("StringConcat")
def string_concat(draw):
    shape = draw.shape(most_rank=3)
    return draw.node(*(_texts(draw, draw.broadcastable(shape)) for _ in range(2)))


@generates("StringSplit")
def string_split(draw):
    x, delimiter = _texts(draw, draw.shape(1, 2)), draw.choice([None, "", ",", "ab"])
    case = draw.node(x, outputs=2, delimiter=delimiter, maxsplit=draw.choice([None, 0, 1, 2]))
    return case.distrust(REFERENCE, "it keeps trailing spaces, and splits an empty string into one")


@generates("RegexFullMatch")
def regex_full_match(draw):
    pattern = draw.choice([r"\w*", r"\pL+", "[[:alpha:], ]*", "(?i)A.*", r"a|ab|.*\bb", ""])
    case = draw.node(_texts(draw, draw.shape(most_rank=2)), pattern=pattern)
    return case.distrust(REFERENCE, "it reads the pattern as Python does")


@generates("StringNormalizer")
def string_normalizer(draw):
    words = np.array(["the", "The", "Straße", "ÉTÉ", "ΟΔΟΣ", "x y"], object)
    return draw.node(
        draw.random.choice(words, (1,) * draw.integer(0, 1) + (draw.integer(1, 4),)),
        case_change_action=draw.choice([None, "LOWER", "UPPER"]),
        is_case_sensitive=draw.flag(),
        locale="C.UTF-8",
        stopwords=draw.maybe(["the", "été"]),
    ).distrust(REFERENCE, "it strips accents and splits at spaces")


@generates("Tokenizer", domain="com.microsoft")
def tokenizer(draw):
    patterns = ["[a-zé]+", r"\b\w\w+\b", "a|ab", "b*", "."]
    separators = [[""], [" "], [",", " +"], ["ab|a"]]
    form = draw.choice(
        [{"tokenexp": draw.choice(patterns)}, {"separators": draw.choice(separators)}]
    )
    is_by_character = form in ({"tokenexp": "."}, {"separators": [""]})
    return draw.node(
        _texts(draw, draw.shape(1, 2, empty=False)),
        mark=draw.integer(0, 1),
        mincharnum=1 if is_by_character else draw.integer(1, 2),
        pad_value="#",
        **form,
    )


@generates("MurmurHash3", domain="com.microsoft")
def murmur_hash_3(draw):
    dtype = draw.choice([object, np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
    shape = draw.shape(0, 3)
    if dtype is object:
        keys = ["".join(draw.random.choice([*"ab é€😀"], draw.integer(0, 12))) for _ in range(50)]
        x = np.array(draw.random.choice(keys, shape), object)
    else:
        x = np.frombuffer(draw.random.bytes(8 * int(np.prod(shape))), dtype)[: int(np.prod(shape))]
    seed = draw.choice([None, 1, -1, 2**31 + 5, 2**40 + 3])
    case = draw.node(x.reshape(shape), positive=draw.choice([None, 0, 1, 2]), seed=seed)
    return case.distrust(REFERENCE, "it knows only the standard's operators")


@generates("TfIdfVectorizer")
def tf_idf_vectorizer(draw):
    kind, longest = draw.choice(["strings", "int64s"]), draw.integer(1, 3)
    tokens, pool, starts, count = _TOKENS[kind][1:], [], [], 0
    for length in range(1, longest + 1):
        grams = [
            gram for gram in itertools.product(tokens.tolist(), repeat=length) if draw.chance(0.7)
        ]
        grams = grams or [[tokens.tolist()[0]] * length]
        starts.append(len(pool))
        pool += [token for gram in grams for token in gram]
        count += len(grams)
    return draw.node(
        draw.random.choice(_TOKENS[kind], (*draw.shape(0, 1, empty=False), draw.integer(1, 9))),
        max_gram_length=longest,
        max_skip_count=draw.integer(0, 3),
        min_gram_length=draw.integer(1, longest),
        mode=draw.choice(["TF", "IDF", "TFIDF"]),
        ngram_counts=starts,
        ngram_indexes=draw.random.permutation(count + 1)[:count],
        weights=draw.maybe(draw.random.random(count)),
        **{f"pool_{kind}": pool},
    ).distrust(REFERENCE, "it reads the weights in the output's order, not the pool's")
