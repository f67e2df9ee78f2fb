"""Reading JSON Lines. A line that cannot be read is a bad row, and blank lines are no rows."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ortcore_cluster.jobs.columns import python_column, writable
from ortcore_cluster.jobs.source import BLOCK_BYTES, BLOCK_ROWS, Block, Source

# Enough to tell a file with bad rows from the wrong file.
_LINES_CHECKED = 1000


class JsonLinesSource(Source):
    def __init__(self, path: Path, inputs: Sequence[str]) -> None:
        super().__init__(path, inputs)
        self.rows = sum(1 for _ in self._lines())
        columns: dict[str, None] = {}
        first_fault = ""
        for number, line in itertools.islice(self._lines(), _LINES_CHECKED):
            record = self._record(number, line)
            if isinstance(record, str):
                first_fault = first_fault or record
            else:
                columns.update(dict.fromkeys(record))
            if columns.keys() >= set(inputs):
                return
        if first_fault and not columns:
            raise self.fault(f"is not JSON Lines, with one object on each line. {first_fault[:-1]}")
        if self.rows:
            self.require_inputs(columns)

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self.path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        # Bytes that are not text must spoil their own line alone.
        with self.path.open(encoding=encoding, errors="surrogateescape") as file:
            try:
                for number, line in enumerate(file, 1):
                    # Files that were joined end to end have byte-order marks within.
                    if text := line.lstrip("\ufeff").strip():
                        yield number, text
            except UnicodeDecodeError as error:
                raise self.fault(f"is not valid {encoding}: {error.reason}") from None

    def _record(self, number: int, line: str) -> dict[str, Any] | str:
        where = f"Line {number} of {self.path.name}"
        try:
            record = json.loads(line if line.isascii() else line.encode())
        except UnicodeError:
            return f"{where} is not UTF-8."
        except (ValueError, RecursionError) as error:
            return f"{where} is not valid JSON: {str(error).replace('line 1 ', '')}."
        return record if isinstance(record, dict) else f"{where} is not a JSON object."

    def blocks(self, start: int) -> Iterator[Block]:
        records: list[dict[str, Any] | str] = []
        size = 0
        for number, line in itertools.islice(self._lines(), start, None):
            records.append(self._record(number, line))
            size += len(line)
            # A number takes some ten times as much memory as text.
            if len(records) == BLOCK_ROWS or size > BLOCK_BYTES // 4:
                yield self._block(start, records)
                start, records, size = start + len(records), [], 0
        if records:
            yield self._block(start, records)

    def _block(self, first: int, records: Sequence[dict[str, Any] | str]) -> Block:
        faults = {at: record for at, record in enumerate(records) if isinstance(record, str)}
        rows = [{} if isinstance(record, str) else record for record in records]
        names = dict.fromkeys(name for row in rows for name in row if name not in self.inputs)
        others = {writable(n): python_column([row.get(n) for row in rows]) for n in names}
        cells = [[row.get(name) for row in rows] for name in self.inputs]
        return Block(first, len(rows), cells, others, faults)
