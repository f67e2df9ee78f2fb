"""From a job's columns to the model's feeds: which rows share a batch, and stacking them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore.frontend import Array, Port
from ortcore_cluster.jobs.columns import Cells, take
from ortcore_cluster.jobs.compute.cells import InputReader
from ortcore_cluster.jobs.compute.recipe import Recipe
from ortcore_cluster.jobs.compute.tokens import IDS, MASK, TOKEN_COLUMNS, Tokenizer, padded

# A padded batch's longest row has at most this many times the tokens of its shortest, and two more.
_MAX_PADDING = 1.125
# A batch of this many tokens is about as efficient as a larger one.
_ENOUGH_TOKENS = 192


class Row(NamedTuple):
    # One for each of the model's inputs.
    arrays: Sequence[Array]
    # Of a tokenized text.
    length: int = 0
    is_truncated: bool = False


class Feeds:
    def __init__(self, ports: Sequence[Port], recipe: Recipe) -> None:
        if not ports:
            raise InvalidArgument("The model has no inputs, so there is nothing for rows to feed.")
        names = [port.name for port in ports]
        if unknown := [name for name in recipe.bind if name not in names]:
            raise InvalidArgument(f"Cannot bind {unknown[0]!r}: the model's inputs are {names}.")
        self._readers = {p.name: InputReader(p, recipe.bind.get(p.name, [p.name])) for p in ports}
        self.fixed_batch = _fixed_size(ports, 0)
        self._text = recipe.text
        self.tokenizer = self._tokenizer(ports, recipe)
        self._padding: dict[str, int] = {}
        # Padding is safe where the model is told of it, and the job itself pools the tokens.
        if self.tokenizer and recipe.pool and self._inputs_from(MASK):
            values = self.tokenizer.padding
            self._padding = {n: values[c] for c in TOKEN_COLUMNS for n in self._inputs_from(c)}
        made = TOKEN_COLUMNS if self.tokenizer else ()
        read = [(c, reader) for reader in self._readers.values() for c in reader.columns]
        texts = [recipe.text] if recipe.text else []
        # The columns that the feeds are made from, and those of them that hold numbers alone.
        self.columns = tuple(dict.fromkeys([*texts, *(c for c, _ in read if c not in made)]))
        self.numeric = frozenset(self.columns) - {*texts, *(c for c, r in read if r.takes_text)}

    def _inputs_from(self, column: str) -> list[str]:
        return [name for name, reader in self._readers.items() if [*reader.columns] == [column]]

    def _tokenizer(self, ports: Sequence[Port], recipe: Recipe) -> Tokenizer | None:
        if recipe.tokenizer is None:
            return None
        if not (names := self._inputs_from(IDS)):
            raise InvalidArgument(
                f"The tokenizer makes the columns {list(TOKEN_COLUMNS)}, and the model's inputs "
                f"are {list(self._readers)}. Say which takes the ids: --bind INPUT={IDS}."
            )
        fixed_length = _fixed_size([port for port in ports if port.name in names], 1)
        return Tokenizer(recipe.tokenizer, recipe.max_length, fixed_length)

    def rows(self, cells: Mapping[str, Cells]) -> list[Row | str]:
        """Each row as the model takes it, or the reason why it cannot."""
        if not (self.tokenizer and self._text):
            return self._read(cells)
        encoded = self.tokenizer.encode(list(cells[self._text]), self._text)
        good = {at: tokens for at, tokens in enumerate(encoded) if not isinstance(tokens, str)}
        columns = {name: take(cells[name], list(good)) for name in self.columns}
        columns |= {name: [t.columns[name] for t in good.values()] for name in TOKEN_COLUMNS}
        rows: list[Row | str] = [fault if isinstance(fault, str) else "" for fault in encoded]
        for (at, tokens), row in zip(good.items(), self._read(columns)):
            rows[at] = row if isinstance(row, str) else Row(row.arrays, *tokens[1:])
        return rows

    def _read(self, cells: Mapping[str, Cells]) -> list[Row | str]:
        rows: list[Row | str] = []
        for arrays in zip(*(reader.read(cells) for reader in self._readers.values())):
            rows.append(next((a for a in arrays if isinstance(a, str)), None) or Row(arrays))
        return rows

    def batches(self, rows: Mapping[int, Row], size: int) -> list[list[int]]:
        """Rows of one shape, or texts of similar lengths. The batch with the first row is first."""
        exact = [at for at, name in enumerate(self._readers) if name not in self._padding]
        groups: dict[object, list[int]] = {}
        for at, row in rows.items():
            groups.setdefault(tuple([row.arrays[n].shape for n in exact]), []).append(at)
        return sorted(sorted(b) for group in groups.values() for b in self._cut(group, rows, size))

    def _cut(self, group: list[int], rows: Mapping[int, Row], size: int) -> Iterator[list[int]]:
        batch: list[int] = []
        for at in sorted(group, key=lambda at: rows[at].length) if self._padding else group:
            is_free = self._padding and batch and not self.fixed_batch
            if len(batch) == size or (is_free and _is_too_long(rows[at], batch, rows)):
                yield batch
                batch = []
            batch.append(at)
        yield batch

    def stack(self, rows: Sequence[Row]) -> dict[str, Array]:
        """A fixed batch size is made up with copies of the last row."""
        filled = [*rows, *[rows[-1]] * ((self.fixed_batch or 0) - len(rows))]
        feed = {}
        for name, arrays in zip(self._readers, zip(*(row.arrays for row in filled))):
            if name in self._padding:
                length = max(map(len, arrays))
                arrays = tuple([padded(array, length, self._padding[name]) for array in arrays])
            feed[name] = np.stack(arrays)
        return feed

    def mask(self, rows: Sequence[Row], feed: Mapping[str, Array]) -> Array | None:
        """Which of each row's tokens are no padding, if that is known."""
        if self.tokenizer:
            width = feed[self._inputs_from(IDS)[0]].shape[1]
            return np.arange(width) < np.array([[row.length] for row in rows])
        return feed[MASK][: len(rows)] != 0 if MASK in feed else None


def _is_too_long(row: Row, batch: Sequence[int], rows: Mapping[int, Row]) -> bool:
    """Whether to begin a new batch rather than pad this one, which is sorted, to the row."""
    shortest, longest = rows[batch[0]].length, rows[batch[-1]].length
    if len(batch) * longest >= _ENOUGH_TOKENS:
        return row.length > longest
    return row.length > _MAX_PADDING * shortest + 2


def _fixed_size(ports: Sequence[Port], axis: int) -> int | None:
    sizes = {size for port in ports for size in (port.sizes or [])[axis : axis + 1] if size}
    if len(sizes) > 1:
        raise InvalidArgument(
            f"A job stacks rows along each input's first axis, and this model fixes axis {axis} at "
            f"different sizes: {sorted(sizes)}."
        )
    return next(iter(sizes), None)
