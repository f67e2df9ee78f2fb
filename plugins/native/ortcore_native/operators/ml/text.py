"""TfIdfVectorizer, alone or with the StringNormalizer and Tokenizer that feed it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels.ml import alphabets, hashing
from ortcore_native.kernels.ml import text as kernels
from ortcore_native.kernels.ml.text import TASK_DOCUMENTS, Lexicon, Trie
from ortcore_native.language import F32, I32, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.strings import checked_strings, string_bytes
from ortcore_native.lowering.table import FUSED, MOVABLE, lowers
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators.elementwise import check_choice
from ortcore_native.operators.ml.encoders import key_table, translated
from ortcore_native.operators.ml.scores import table
from ortcore_native.operators.sparse import Sparse, largest_factor

_MAX_WINDOW, _MAX_WIDTH = 2**20, 2**28
_TOKEN_WORK, _BYTE_WORK = 100, 30


class _Grams(NamedTuple):
    """A node's n-grams, as `Trie` describes them."""

    words: Array
    edges: Array
    column_of: Array
    weight_of: Array
    longest: int
    skips: int
    width: int
    adds: bool

    @property
    def window(self) -> int:
        return 2 ** ((self.longest - 1) * (self.skips + 1)).bit_length()

    @property
    def scratch(self) -> int:
        return (self.window + self.width) * I32.itemsize

    def trie(self, p: Program) -> Trie:
        edges, columns, weights = (
            table(p, a) for a in (self.edges, self.column_of, self.weight_of)
        )
        return Trie(
            len(self.words),
            edges,
            columns,
            weights,
            self.longest,
            self.skips,
            self.window,
            self.width,
        )


def _numbered(pool: Sequence[Any]) -> tuple[list[Any], Array]:
    """The distinct words, and the position of each of the pool's among them."""
    positions = {word: position for position, word in enumerate(dict.fromkeys(pool))}
    return list(positions), np.fromiter(map(positions.__getitem__, pool), np.int64, len(pool))


def _trie(tokens: Array, words: int, starts: Sequence[int]) -> tuple[Array, list[Array]]:
    """The edges, whose nodes follow those of the words, and for each length its n-grams' nodes."""
    grams = []
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(tokens))), 1):
        if not 0 <= start <= end <= len(tokens) or (end - start) % length:
            raise ValueError(f"ngram_counts does not mark out whole {length}-grams in the pool")
        grams.append(tokens[start:end].reshape(-1, length))
    nodes, edges = [listed[:, -1] for listed in grams], np.empty(0, np.int64)
    for depth in range(1, len(grams)):
        keys = [n * words + g[:, -1 - depth] for n, g in zip(nodes[depth:], grams[depth:])]
        distinct = np.unique(np.concatenate(keys))
        nodes[depth:] = [words + len(edges) + distinct.searchsorted(own) for own in keys]
        edges = np.concatenate([edges, distinct])
    return edges, nodes


def _read_grams(given: Mapping[str, Any]) -> _Grams:
    mode, least, most = given["mode"], given["min_gram_length"], given["max_gram_length"]
    strings, integers = given.get("pool_strings", ()), given.get("pool_int64s", ())
    columns, weights = np.array(given["ngram_indexes"], np.int64), given.get("weights", ())
    check_choice("mode", mode, "TF", "IDF", "TFIDF")
    if bool(strings) == bool(integers):
        raise ValueError("exactly one of pool_int64s and pool_strings must be set")
    if not 1 <= least <= most or given["max_skip_count"] < 0:
        raise ValueError("gram lengths must be positive and in order, and skips not negative")
    if not columns.size or columns.min() < 0 or len(weights) not in (0, len(columns)):
        raise ValueError("ngram_indexes must not be negative, and weights must be as many")
    scales = np.array(weights if weights and mode != "TF" else np.ones(len(columns)), F32)

    words, tokens = _numbered(checked_strings(strings) or integers)
    edges, nodes = _trie(tokens, len(words), given["ngram_counts"])
    if sum(map(len, nodes)) > len(columns):
        raise ValueError("the pool has more n-grams than ngram_indexes has columns")
    count, first = len(words) + len(edges), 0
    column_of, weight_of = np.full(count, -1, I32), np.zeros(count, F32)
    for length, own in enumerate(nodes, 1):
        if least <= length <= most:
            column_of[own], weight_of[own] = columns[first:][: len(own)], scales[first:][: len(own)]
        first += len(own)
    longest = max(min(most, len(nodes)), 1)
    grams = _Grams(
        np.array(words, object if strings else I64),
        hashing.number_table(edges, len(words) + np.arange(len(edges))),
        column_of,
        weight_of,
        longest,
        given["max_skip_count"] if longest > 1 else 0,
        int(columns.max()) + 1,
        mode != "IDF",
    )
    if grams.window > _MAX_WINDOW or grams.width > _MAX_WIDTH:
        raise Unsupported("its skips or its indexes are too large")
    return grams


def _empty_counts(p: Program, grams: _Grams, rows: Dim, tokens: "Dim | View") -> Sparse:
    """`tokens` is their number in each row, or the documents."""
    starts, per_token = p.new([rows + 1], I64), 1 + (grams.longest - 1) * (grams.skips + 1)
    documents = (tokens, string_bytes(p)) if isinstance(tokens, View) else (None, None)
    shape = [rows, 0 if isinstance(tokens, View) else tokens, per_token, grams.width]
    p.launch(kernels.reserve_rows, *documents, shape, starts, tasks=1, work=0)
    (total,) = p.integers(starts.sliced(0, rows, 1))
    room = p.natural(total, "there are too many n-grams")
    parts = [starts, p.new([rows], I64), p.new([room], I32), p.new([room], F32)]
    return Sparse(F32, (rows, grams.width), p.node, parts, largest_factor(grams.weight_of))


@lowers("TfIdfVectorizer", since=9, types=MOVABLE)
def tf_idf_vectorizer(p: Program, x: Tensor, *, node: ir.Node, **given: Any) -> Tensor:
    if x.rank > 2:
        raise ValueError("its input has more than two axes")
    grams = _read_grams(given)
    tokens = translated(p, node, x, grams.words, np.arange(len(grams.words), dtype=I32), -1)
    rows, length = (1, 1, *x.shape)[-2:]
    counts = _empty_counts(p, grams, rows, length)
    p.launch(
        kernels.count_tokens,
        *(tokens, [rows, length], grams.trie(p), counts.parts),
        tasks=sizes.ceil_div(rows, TASK_DOCUMENTS),
        work=x.size * _TOKEN_WORK,
        scratch=grams.scratch,
        adds=grams.adds,
    )
    return p.reshape(counts, (*x.shape[:-1], grams.width))


def _lexicon(p: Program, members: Array, action: str, words: Array) -> Lexicon:
    alphabet = alphabets.alphabet(members, action)
    longest = 4 * max(map(len, words))
    return Lexicon(table(p, alphabet), len(alphabet) - 1, key_table(p, words), longest)


def _reject_stop_words(p: Program, documents: View, stopwords: Sequence[str], fold: str) -> None:
    """StringNormalizer would drop such a document, and give the result a row fewer."""
    folded = ["".join(alphabets.changed_case(c, fold) for c in word) for word in stopwords]
    lexicon = _lexicon(p, alphabets.every_character(), fold, np.array(folded, object))
    p.launch(
        kernels.reject_words,
        *(documents, documents.size, string_bytes(p), lexicon),
        tasks=sizes.ceil_div(documents.size, TASK_DOCUMENTS),
        work=documents.size * _BYTE_WORK,
        scratch=lexicon.longest + 1,
        fault="a whole document is a stop word",
    )


@lowers("CountWords", domain=FUSED)
def count_words(
    p: Program,
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    tokenexp: str = "",
    separators: Sequence[str] = (),
    mincharnum: int,
    **given: Any,
) -> Tensor:
    """A row of counts for each document."""
    documents, rows, grams = p.packed(x), x.shape[0], _read_grams(given)
    p.same(x.size, rows, "a row has several documents")
    if stopwords:
        _reject_stop_words(p, documents, stopwords, "NONE" if is_case_sensitive else "LOWER")
    members, shortest, is_by_character = alphabets.splitting(tokenexp, separators, mincharnum)
    lexicon, strings = _lexicon(p, members, case_change_action, grams.words), string_bytes(p)
    counts = _empty_counts(p, grams, rows, documents)
    p.launch(
        kernels.count_documents,
        *(documents, rows, strings, lexicon, shortest, grams.trie(p), counts.parts),
        tasks=sizes.ceil_div(rows, TASK_DOCUMENTS),
        work=strings[0].size * _BYTE_WORK,
        scratch=grams.scratch + lexicon.longest + 1,
        adds=grams.adds,
        is_by_character=is_by_character,
    )
    return counts
