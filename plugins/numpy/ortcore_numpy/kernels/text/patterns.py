"""Operators with regular expressions. Their syntax is RE2's, which `re` reads differently."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.kernels.text.strings import padded_rows
from ortcore_numpy.table import MICROSOFT, register

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _compiled(pattern: str) -> Any:
    """A pattern over UTF-8 bytes that prefers the longest match."""
    import re2  # Few models need it.

    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, True, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"{pattern!r} is not a valid RE2 pattern: {reason}") from None


@register("RegexFullMatch", since=20, factory=True)
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    match = _compiled(pattern).fullmatch

    def matches(x: Array) -> Array:
        return np.array([match(text.encode()) is not None for text in x.flat], bool).reshape(
            x.shape
        )

    return matches


def _next_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position += 1
    return position


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from its second character."""
    position = 0
    while position < len(text):
        for match in pattern.finditer(text, position):
            start, end = match.span()
            token = text[start:end].decode()
            if len(token) < shortest:
                position = _next_character(text, start)
                break
            yield token
        else:
            return


def _between(separator: Any, text: bytes) -> Iterator[bytes]:
    """The pieces around the separators. One that matches nothing swallows a character."""
    position = 0
    while position < len(text) and (match := separator.search(text, position)):
        start, end = match.span()
        yield text[position:start]
        position = end if end > start else _next_character(text, start)
    yield text[position:]


def _splitter(
    separators: Sequence[str], tokenexp: str, shortest: int
) -> Callable[[str], list[str]]:
    if tokenexp == "." or tuple(separators) == ("",):
        if shortest > 1:
            raise ValueError("mincharnum must be 1 when each character is a token")
        return list
    if tokenexp:
        pattern = _compiled(tokenexp)
        return lambda text: list(_matches(pattern, text.encode(), shortest))
    if not separators:
        raise ValueError("one of separators and tokenexp must be set")
    patterns = [_compiled(separator) for separator in separators]

    def split(text: str) -> list[str]:
        pieces = [text.encode()]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in _between(pattern, piece)]
        return [token for token in map(bytes.decode, pieces) if len(token) >= shortest]

    return split


@register("Tokenizer", domain=MICROSOFT, factory=True)
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[Array], Array]:
    split = _splitter(separators, tokenexp, mincharnum)

    def tokenize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
        rows = [split(text) for text in x.flat]
        if mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return padded_rows(rows, x.shape, pad_value)

    return tokenize
