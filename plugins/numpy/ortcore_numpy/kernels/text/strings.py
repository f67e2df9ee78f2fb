"""Joining, splitting and normalizing strings."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.table import register

# Languages in which dotted and dotless i are separate letters.
_TURKIC = re.compile(r"(tr|az|turkish)(?![a-z])", re.IGNORECASE)


def padded_rows(rows: Sequence[Sequence[str]], shape: Sequence[int], filler: str) -> Array:
    """A tensor of `shape` and one more axis, along which each row is filled out to the longest."""
    result = np.full((len(rows), max(map(len, rows), default=0)), filler, object)
    for line, row in zip(result, rows):
        line[: len(row)] = row
    return result.reshape(*shape, result.shape[1])


@register("StringConcat", since=20)
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@register("StringSplit", since=20)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """The substrings and their number. An empty string has none."""
    texts: list[str] = x.ravel().tolist()
    if delimiter:
        rows = [text.split(delimiter, maxsplit) if text else [] for text in texts]
    else:
        rows = [text.strip().split(None, maxsplit) for text in texts]
    counts = np.array([len(row) for row in rows], np.int64)
    return padded_rows(rows, x.shape, ""), counts.reshape(x.shape)


class _CaseMap(dict[int, str]):
    """A table for `str.translate`, filled on demand."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        super().__init__()
        self._convert = convert

    def __missing__(self, code: int) -> str:
        self[code] = self._convert(chr(code))
        return self[code]


def _capital(letter: str) -> str:
    return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)


def _case_change(action: str, locale: str) -> Callable[[str], str]:
    """Unicode's simple case mapping, letter for letter as a C locale does it: ß stays ß."""
    is_lower = action == "LOWER"
    table = _CaseMap((lambda letter: letter.lower()[0]) if is_lower else _capital)
    if _TURKIC.match(locale):
        table.update(
            {ord("I"): "\N{LATIN SMALL LETTER DOTLESS I}"} if is_lower else {ord("i"): "İ"}
        )
        return lambda text: text.translate(table)
    quickly = str.lower if is_lower else str.upper
    return lambda text: quickly(text) if text.isascii() else text.translate(table)


@register("StringNormalizer", since=10, factory=True)
def string_normalizer(
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    """The system's locales are never used, so the result is the same on every machine."""
    check_choice("case_change_action", case_change_action, "NONE", "LOWER", "UPPER")
    change = str if case_change_action == "NONE" else _case_change(case_change_action, locale)
    fold = str if is_case_sensitive or not stopwords else _case_change("LOWER", locale)
    dropped = frozenset(map(fold, stopwords))

    def normalize(x: Array) -> Array:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the input must have shape [C] or [1, C], not {list(x.shape)}")
        kept = [change(text) for text in x.ravel().tolist() if fold(text) not in dropped]
        return padded_rows([kept if kept or not x.size else [""]], x.shape[:-1], "")

    return normalize
