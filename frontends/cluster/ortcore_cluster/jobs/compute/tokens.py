"""Turning a column of text into the columns that a language model reads."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ortcore.errors import Fail, InvalidArgument
from ortcore.frontend import Array
from ortcore_cluster.jobs.compute.cells import as_str
from ortcore_cluster.jobs.storage import Location, PathLike

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
TOKEN_COLUMNS = (IDS, MASK, TYPES, POSITIONS)
DEFAULT_MAX_LENGTH = 512

# Tokenizing takes a hundred times a text's memory, so the start of a long text is tried first.
_CHARACTERS_PER_TOKEN = 32
_TEXTS_AT_A_TIME = 64


class Tokens(NamedTuple):
    columns: dict[str, Array]
    # Without padding.
    length: int
    is_truncated: bool


class Tokenizer:
    def __init__(self, file: PathLike, max_length: int | None, fixed_length: int | None) -> None:
        """`fixed_length` is the model's, if it takes only one."""
        self._tokenizer, self.digest = _load(Location.parse(file))
        truncation, padding = self._tokenizer.truncation or {}, self._tokenizer.padding or {}
        named_ids = map(self._tokenizer.token_to_id, ("[PAD]", "<pad>"))
        pad_id = padding.get("pad_id", next((n for n in named_ids if n is not None), 0))
        self.padding = {IDS: pad_id, MASK: 0, TYPES: 0, POSITIONS: 0}
        self._fixed_length = fixed_length
        self.max_length: int = (
            max_length or fixed_length or truncation.get("max_length") or DEFAULT_MAX_LENGTH
        )
        least = self._tokenizer.num_special_tokens_to_add(False) + 1
        if not least <= self.max_length <= (fixed_length or self.max_length):
            most = f", and the model takes {fixed_length}" if fixed_length else ""
            raise InvalidArgument(
                f"The maximum length is {self.max_length}. This tokenizer needs {least}{most}."
            )
        self._direction = truncation.get("direction", "right")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.max_length, direction=self._direction)

    def encode(self, cells: Sequence[Any], column: str) -> list[Tokens | str]:
        """Each row's tokens, or the reason why it has none."""
        rows: list[Tokens | str] = [f"Column {column!r} is missing or null."] * len(cells)
        texts = {}
        for at, cell in enumerate(cells):
            if (text := as_str(cell)) is not None:
                texts[at] = text
            elif cell is not None:
                rows[at] = f"Column {column!r} has {reprlib.repr(cell)}, which is not text."
        numbers = list(texts)
        for start in range(0, len(numbers), _TEXTS_AT_A_TIME):
            some = numbers[start : start + _TEXTS_AT_A_TIME]
            for at, encoding in zip(some, self._encodings([texts[at] for at in some])):
                rows[at] = self._tokens(encoding) or f"Column {column!r} has no tokens."
        return rows

    def _encodings(self, texts: Sequence[str], scale: int = 1) -> list[Any]:
        most = scale * _CHARACTERS_PER_TOKEN * self.max_length
        kept = slice(most) if self._direction == "right" else slice(-most, None)
        encodings = self._tokenizer.encode_batch_fast([text[kept] for text in texts])
        for at, (text, encoding) in enumerate(zip(texts, encodings)):
            # The cut may split a word, so it must lie well past the last token that counts.
            if len(text) > most and len(encoding.overflowing) < 2:
                (encodings[at],) = self._encodings([text], 8 * scale)
        return encodings

    def _tokens(self, encoding: Any) -> Tokens | None:
        if not (length := len(encoding)):
            return None
        columns = {
            IDS: np.array(encoding.ids, np.int64),
            MASK: np.ones(length, np.int64),
            TYPES: np.array(encoding.type_ids, np.int64),
            POSITIONS: np.arange(length, dtype=np.int64),
        }
        if self._fixed_length:
            columns = {
                n: padded(c, self._fixed_length, self.padding[n]) for n, c in columns.items()
            }
        return Tokens(columns, length, bool(encoding.overflowing))


def padded(row: Array, length: int, value: int) -> Array:
    result = np.full(length, value, row.dtype)
    result[: len(row)] = row
    return result


def _load(file: Location) -> tuple[Any, str]:
    try:
        import tokenizers
    except ImportError:
        raise Fail(
            'Tokenizing needs the `text` extra: pip install ".[text]" in a checkout of ortcore.'
        ) from None
    try:
        data = file.read()
        return tokenizers.Tokenizer.from_str(data.decode("utf-8-sig")), xxhash.xxh3_128_hexdigest(
            data
        )
    except Exception as error:  # The library raises nothing more particular.
        raise InvalidArgument(
            f"{str(file)!r} cannot be read as a tokenizer.json: {error}"
        ) from None
