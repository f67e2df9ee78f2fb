"""Printing results."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ortcore.report import printable


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns whose cells all start with a digit are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(cell[:1] in "0123456789" for cell in column[1:]) for column in columns]
    for row in cells:
        padded = (c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric))
        print("  ".join(padded).rstrip())
