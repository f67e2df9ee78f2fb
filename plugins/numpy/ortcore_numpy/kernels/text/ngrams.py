"""Counting n-grams."""

from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.lookup import Lookup
from ortcore_numpy.table import register


class _Grams:
    """The pool's n-grams of one length, matched a token at a time against their prefixes.

    A token is a number below `vocabulary`, or -1 if the pool lacks it.
    """

    def __init__(self, grams: Array, first: int, vocabulary: int) -> None:
        self._first, self._stride = first, vocabulary + 1
        self._steps: list[Lookup] = []
        prefixes = np.zeros(len(grams), np.int64)
        for tokens in grams.T:
            keys = prefixes * self._stride + tokens
            self._steps.append(Lookup(keys))
            prefixes = self._steps[-1](keys)

    def find(self, tokens: Array, spacing: int) -> tuple[Array, Array]:
        """The row, and the number in the pool, of each occurrence in [N, C] tokens."""
        room = max(tokens.shape[1] - (len(self._steps) - 1) * spacing, 0)
        rows, columns = (tokens[:, :room] >= 0).nonzero()
        prefixes = np.zeros(len(rows), np.int64)
        for position, step in enumerate(self._steps):
            prefixes = step(prefixes * self._stride + tokens[rows, columns + position * spacing])
            alive = prefixes >= 0
            rows, columns, prefixes = rows[alive], columns[alive], prefixes[alive]
        return rows, self._first + prefixes


def _grams_by_length(pool: Array, starts: Sequence[int], expected: int) -> dict[int, _Grams]:
    found, count = {}, 0
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts does not mark out whole {length}-grams in the pool")
        if end > start:
            found[length] = _Grams(pool[start:end].reshape(-1, length), count, len(pool))
            count += (end - start) // length
    if count > expected:
        raise ValueError(f"the pool has {count} n-grams, but ngram_indexes has {expected}")
    return found


@register("TfIdfVectorizer", since=9, factory=True)
def tf_idf_vectorizer(
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Callable[[Array], Array]:
    check_choice("mode", mode, "TF", "IDF", "TFIDF")
    if bool(pool_int64s) == bool(pool_strings):
        raise ValueError("exactly one of pool_int64s and pool_strings must be set")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError("gram lengths must be positive and in order, and skips not negative")
    if min(ngram_indexes, default=-1) < 0 or len(weights) not in (0, len(ngram_indexes)):
        raise ValueError("ngram_indexes must not be negative, and weights must be as many")
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    number = Lookup(pool)
    by_length = _grams_by_length(number(pool), ngram_counts, len(ngram_indexes))
    wanted = {n: grams for n, grams in by_length.items() if min_gram_length <= n <= max_gram_length}
    columns, width = np.array(ngram_indexes), max(ngram_indexes) + 1
    scales = np.array(weights if weights and mode != "TF" else [1] * len(columns), np.float32)

    def vectorize(x: Array) -> Array:
        if x.ndim > 2:
            raise ValueError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
        tokens = np.atleast_2d(number(x))
        y = np.zeros((len(tokens), width), np.float32)
        for length, grams in wanted.items():
            skips = min(max_skip_count, tokens.shape[1]) if length > 1 else 0
            for skip in range(skips + 1):
                rows, found = grams.find(tokens, skip + 1)
                if mode == "IDF":
                    y[rows, columns[found]] = scales[found]
                else:
                    np.add.at(y, (rows, columns[found]), scales[found])
        return y.reshape(*x.shape[:-1], width)

    return vectorize
