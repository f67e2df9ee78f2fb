"""Splitting documents into tokens, and counting n-grams into sparse rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortcore_native.kernels.ml.hashing import find_number, find_string, hashed
from ortcore_native.kernels.ml.lookup import items, string_at
from ortcore_native.language import I32, I64, U8, U32, Builder, Pointer, Value, minimum, where

TASK_DOCUMENTS = 8


class Lexicon(NamedTuple):
    """A kernel's argument: its fields are views and sizes at a launch, and values in the kernel."""

    # For each code point: twice what the change of case adds to it, plus one if it belongs in a
    # token. The entry at `last` stands for all later ones too.
    alphabet: Any
    last: Any
    # A table of strings, none of which has more bytes than `longest`.
    words: Any
    longest: Any


class Trie(NamedTuple):
    """A kernel's argument: the n-grams, by their tokens from last to first.

    A word's node is its position among the words.
    """

    words: Any
    # A table that finds the next node by `node * words + token`.
    edges: Any
    # For each node. The column is -1 for one that is not counted.
    column_of: Any
    weight_of: Any
    longest: Any
    skips: Any
    # A power of two that is above the distance between any n-gram's ends.
    window: Any
    width: Any


class _Tokens:
    """Reads a string's tokens. `spelling` has room for one more byte than the longest word."""

    def __init__(
        self, k: Builder, lexicon: Sequence[Any], spelling: Pointer, text: Pointer, length: Value
    ) -> None:
        self.k, self.spelling, self.text, self.length = k, spelling, text, length
        self.alphabet, self.last, self.words, self.longest = Lexicon(*lexicon)
        self.at, self.characters = k.variable(0), k.variable(0)
        self.size, self.state = k.variable(0), k.variable(0)

    def read(self, *, is_one_character: bool = False) -> None:
        """Read up to and including the next character that belongs in no token."""
        k = self.k
        self.characters.value = self.size.value = self.state.value = 0
        with k.loop() as loop:
            loop.end_if(self.at.value >= self.length)
            lead = self.text[self.at.value].to(I64)
            for is_ascii in k.either(lead < 0x80):
                self.at.value += 1
                point = lead if is_ascii else self._decode(lead)
                entry = self.alphabet[point if is_ascii else minimum(point, self.last)].to(I64)
                loop.end_if(entry & 1 == 0)
                (self._append if is_ascii else self._encode)(point + (entry >> 1))
            self.characters.value += 1
            if is_one_character:
                loop.end_if(self.characters.value > 0)

    def word(self) -> Value:
        """The position of the token among the words, or -1."""
        return find_string(self.k, self.words, self.spelling, self.size.value, self.state.value)

    def _append(self, byte: Value) -> None:
        self.spelling[minimum(self.size.value, self.longest)] = byte.to(U8)
        self.size.value += 1
        self.state.value = hashed(self.state.value, byte)

    def _decode(self, lead: Value) -> Value:
        """Python wrote the bytes, so they are whole characters."""
        more = 1 + (lead >= 0xE0).to(I64) + (lead >= 0xF0).to(I64)
        point = self.k.variable(lead & self.k.constant(0x3F) >> more)
        for _ in self.k.range(more):
            point.value = point.value << 6 | self.text[self.at.value].to(I64) & 0x3F
            self.at.value += 1
        return point.value

    def _encode(self, point: Value) -> None:
        more = (point >= 0x80).to(I64) + (point >= 0x800).to(I64) + (point >= 0x10000).to(I64)
        marks = where(more > 0, self.k.constant(0xFF80) >> more & 0xFF, 0)
        self._append(marks | point >> 6 * more)
        for done in self.k.range(more):
            self._append(point >> 6 * (more - 1 - done) & 0x3F | 0x80)


class _Counter:
    """Adds the n-grams that end at each token to one sparse row.

    Scratch memory has a window of the latest tokens, and then for each column its place in the
    row, or anything if it has none.
    """

    def __init__(
        self, k: Builder, trie: Trie, result: list[Pointer], row: Value, adds: bool
    ) -> None:
        self.k, self.trie, self.adds = k, trie, adds
        starts, ends, columns, values = result
        self.start, self.end = starts[row], ends + row
        self.columns, self.values = columns + self.start, values + self.start
        self.latest = k.scratch(I32)
        self.places = self.latest.cast(U32) + self.trie.window
        self.tokens, self.count = k.variable(0), k.variable(0)

    def add(self, token: Value) -> None:
        k, trie, now = self.k, self.trie, self.tokens.value
        self.latest[now & trie.window - 1] = token.to(I32)
        self.tokens.value = now + 1
        with k.when(token >= 0):
            self._count(token)
            for spacing in k.range(1, minimum(trie.skips + 1, now) + 1):
                node, length = k.variable(token), k.variable(1)
                with k.loop() as loop:
                    earlier = now - length.value * spacing
                    loop.end_if((length.value >= trie.longest) | (earlier < 0))
                    before = self.latest[earlier & trie.window - 1].to(I64)
                    loop.end_if(before < 0)
                    node.value = find_number(k, trie.edges, node.value * trie.words + before)
                    loop.end_if(node.value < 0)
                    self._count(node.value)
                    length.value += 1

    def finish(self) -> None:
        self.end[0] = self.start + self.count.value

    def _count(self, node: Value) -> None:
        k, column, weight = self.k, self.trie.column_of[node], self.trie.weight_of[node]
        with k.when(column >= 0):
            # A row that gets a column has room for one, so the first place can be read.
            count, place = self.count.value, self.places[column].to(I64)
            is_valid = place < count
            is_known = is_valid & (self.columns[where(is_valid, place, 0)] == column)
            place = where(is_known, place, count)
            self.places[column], self.columns[place] = place.to(U32), column
            self.values[place] = (
                where(is_known, self.values[place] + weight, weight) if self.adds else weight
            )
            self.count.value = count + (~is_known).to(I64)


def reserve_rows(
    k: Builder,
    codes: Pointer | None,
    strings: list[Pointer] | None,
    shape: list[Value],
    starts: Pointer,
) -> None:
    """Where each sparse row starts, and where the last ends. A document's length bounds its row."""
    rows, tokens, grams_per_token, width = shape
    starts[0] = 0
    for row in k.range(rows):
        most = tokens if codes is None or strings is None else string_at(strings, codes[row])[1]
        starts[row + 1] = starts[row] + minimum(minimum(most, width) * grams_per_token, width)


def count_tokens(
    k: Builder,
    x: Pointer,
    shape: list[Value],
    trie: list[Any],
    result: list[Pointer],
    *,
    adds: bool,
) -> None:
    """`x` is a matrix of the positions of words, or -1."""
    rows, length = shape
    for row in items(k, rows, TASK_DOCUMENTS):
        counter = _Counter(k, Trie(*trie), result, row, adds)
        for at in k.range(length):
            counter.add(x[row * length + at].to(I64))
        counter.finish()


def count_documents(
    k: Builder,
    codes: Pointer,
    rows: Value,
    strings: list[Pointer],
    lexicon: list[Any],
    shortest: Value,
    trie: list[Any],
    result: list[Pointer],
    *,
    adds: bool,
    is_by_character: bool,
) -> None:
    """A token is a run of at least `shortest` characters, which is positive."""
    for row in items(k, rows, TASK_DOCUMENTS):
        counter = _Counter(k, Trie(*trie), result, row, adds)
        spelling = (counter.places + counter.trie.width).cast(U8)
        tokens = _Tokens(k, lexicon, spelling, *string_at(strings, codes[row]))
        with k.loop() as loop:
            loop.end_if(tokens.at.value >= tokens.length)
            tokens.read(is_one_character=is_by_character)
            with k.when(tokens.characters.value >= shortest):
                counter.add(tokens.word())
        counter.finish()


def reject_words(
    k: Builder, codes: Pointer, rows: Value, strings: list[Pointer], lexicon: list[Any]
) -> None:
    """Fails if a whole document is one of the words."""
    for row in items(k, rows, TASK_DOCUMENTS):
        tokens = _Tokens(k, lexicon, k.scratch(), *string_at(strings, codes[row]))
        # A character of four bytes at most becomes one of at least one.
        with k.when(tokens.length <= 4 * tokens.longest):
            tokens.read()
            k.fail_if(tokens.word() >= 0)
