"""Printing a command's result, as text or as JSON."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ortcore.errors import printable
from ortcore.frontend import multiline


def show(arguments: argparse.Namespace, data: Any, lines: Iterable[object]) -> None:
    """Print `data` with --json, and otherwise `lines`, with control characters escaped."""
    print(json.dumps(_finite(data), indent=2, default=str) if arguments.json else multiline(*lines))


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return "inf" if isinstance(value, float) and not math.isfinite(value) else value


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns whose cells all start with a digit are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(cell[:1].isdigit() for cell in column[1:]) for column in columns]
    lines = (
        "  ".join(c.rjust(w) if n else c.ljust(w) for c, w, n in zip(row, widths, numeric)).rstrip()
        for row in cells
    )
    return multiline(*lines)
